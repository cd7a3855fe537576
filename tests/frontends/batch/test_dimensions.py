"""With `batch="local"`, the program tells each tensor's batch dimension, or else the user is asked."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardwright as sw
from shardwright.capture import Frame, capture
from shardwright.cluster.group import WORLD
from shardwright.frontends.batch import joining
from shardwright.frontends.batch.containers import Substitutes, named_leaves
from shardwright.frontends.batch.dimensions import infer_batch_dims


def found(function, model, make, given=None, earlier=None):
    """The dimensions for three ranks, of which each passes `make(rank)`, and the number of captures that it took."""
    everyone, captures = [make(rank) for rank in range(3)], {}
    tensors = [{name: x for name, x in named_leaves(own).items() if torch.is_tensor(x)} for own in everyone]
    passed = joining._passed([[(name, x.dtype, tuple(x.shape)) for name, x in own.items()] for own in tensors])
    unequal = [name for name, x in tensors[0].items() if not all(torch.equal(x, own[name]) for own in tensors)]
    maker = joining.BatchJoiner(joining.BatchOptions("local"), "step", (), bool, WORLD)
    batch = joining.Batch({"model": model, **everyone[0]}, {}, Substitutes(), passed)

    def once(frame):
        shapes = tuple(x.shape for x in named_leaves(frame.arguments).values() if torch.is_tensor(x))
        if captures.setdefault(shapes, None) is None:
            captures[shapes] = capture(frame, lambda named: function(**named), all_arguments=True)
        frame.follow(captures[shapes].spec)
        return captures[shapes]

    def trace(dims):
        return maker._traced(batch, lambda named: Frame(function, named), once, dims)

    return infer_batch_dims(passed, unequal, given or {}, earlier or {}, trace), len(captures)


def randoms(**shapes):
    """A shape may depend on the rank. Tensors whose names begin with `y` are labels, and with `same`, equal."""

    def make(name, shape, rank):
        generator = torch.Generator().manual_seed(0 if name.startswith("same") else 7 * rank + len(name))
        shape = shape(rank) if callable(shape) else shape
        return torch.randint(4, shape, generator=generator) if "y" in name else torch.randn(shape, generator=generator)

    return lambda rank: {name: make(name, shape, rank) for name, shape in shapes.items()}


def linear():
    return nn.Linear(8, 4)


def images():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers)


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def mixup(model, x, y):
    logits = model(0.7 * x + 0.3 * x.flip(0))
    return 0.7 * F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(logits, y.flip(0))


def both_ways(model, x, other):
    logits, labels = model(x) @ model(other).T, torch.arange(len(x))
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)


def per_token(model, x, y):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="none").view(y.shape)


def scores(model, x, same):
    return (model(x) @ same.T).logsumexp(1).mean()


def uneven(*shape, dim=0, counts=(2, 0, 5)):
    return lambda rank: (*shape[:dim], counts[rank], *shape[dim:])


FOUND = {
    "images": (classify, images, randoms(x=(4, 1, 6, 6), y=(4,)), {"x": 0, "y": 0}),
    "one image each": (classify, images, randoms(x=(1, 1, 6, 6), y=(1,)), {"x": 0, "y": 0}),
    "unequal counts": (classify, linear, randoms(x=uneven(8), y=uneven()), {"x": 0, "y": 0}),
    "one row in all": (
        classify,
        linear,
        randoms(x=uneven(8, counts=(0, 1, 0)), y=uneven(counts=(0, 1, 0))),
        {"x": 0, "y": 0},
    ),
    "rows that are mixed": (mixup, images, randoms(x=(4, 1, 6, 6), y=(4,)), {"x": 0, "y": 0}),
    "equal labels": (
        lambda model, x, same_y: classify(model, x, same_y),
        linear,
        randoms(x=(4, 8), same_y=(4,)),
        {"x": 0, "same_y": 0},
    ),
    "tokens apart": (lambda **xs: per_token(**xs).mean(), linear, randoms(x=(4, 5, 8), y=(4, 5)), {"x": 0, "y": 0}),
    "flat labels": (
        lambda model, x, y: F.cross_entropy(model(x).cumsum(1).flatten(0, 1), y),
        linear,
        randoms(x=(4, 5, 8), y=(20,)),
        {"x": 0, "y": 0},
    ),
    "pooled": (lambda model, x: model(x.amax(1)), linear, randoms(x=(4, 5, 8)), {"x": 0}),
    "a scan over time": (lambda model, x: model(x).cumsum(0).square().mean(), linear, randoms(x=(5, 2, 8)), {"x": 1}),
    "a recurrence": (
        lambda model, x, y: F.cross_entropy(model(x[:-1])[0][-1], y),
        lambda: nn.GRU(8, 4),
        randoms(x=uneven(6, 8, dim=1), y=uneven()),
        {"x": 1, "y": 0},
    ),
    "attention over time": (
        lambda model, x, same_mask: model(x, same_mask),
        lambda: nn.TransformerEncoderLayer(8, 2, 8, 0.0),
        randoms(x=(5, 3, 8), same_mask=(5, 5)),
        {"x": 1, "same_mask": None},
    ),
    "pooled over time, with labels": (
        lambda model, x, y: classify(model, x.mean(0), y),
        linear,
        randoms(x=(4, 4, 8), y=(4,)),
        {"x": 1, "y": 0},
    ),
    "features first": (lambda model, x: model(x.T), linear, randoms(x=(8, 8)), {"x": 1}),
    "a table": (scores, linear, randoms(x=(4, 8), same=(4, 4)), {"x": 0, "same": None}),
    "a table, beside equal batches": (
        lambda model, same_x, same: scores(model, same_x, same),
        linear,
        randoms(same_x=(4, 8), same=(5, 4)),
        {"same_x": 0, "same": None},
    ),
    "weights of classes and features": (
        lambda model, x, y, same, same_scale: F.cross_entropy(model(x * same_scale), y, same),
        linear,
        randoms(x=(4, 8), y=(4,), same=(4,), same_scale=(1, 8)),
        {"x": 0, "y": 0, "same": None, "same_scale": None},
    ),
    "an embedding": (
        lambda model, y, same: model(same[y]).sum(),
        linear,
        randoms(y=(4,), same=(4, 8)),
        {"y": 0, "same": None},
    ),
    "a pick in each row": (
        lambda model, x, y: model(x)[torch.arange(len(x)), y] + model(x).flatten()[4 * torch.arange(len(x)) + y],
        linear,
        randoms(x=(5, 8), y=(5,)),
        {"x": 0, "y": 0},
    ),
    "sorted rows": (lambda model, x, y: model(x[y.argsort()]), linear, randoms(x=(4, 8), y=(4,)), {"x": 0, "y": 0}),
    "two batches": (
        lambda model, x, other: model(x).sum() + model(other).mean(),
        linear,
        randoms(x=(4, 8), other=(3, 8)),
        {"x": 0, "other": 0},
    ),
    "pairs both ways": (both_ways, linear, randoms(x=(4, 8), other=(4, 8)), {"x": 0, "other": 0}),
    "written": (
        lambda model, x, same: same.copy_(model(x).detach().T),
        linear,
        randoms(x=(4, 8), same=(4, 4)),
        {"x": 0, "same": 1},
    ),
    "unread": (
        lambda model, x, ids, same: model(x).cumsum(0),
        linear,
        randoms(x=(5, 2, 8), ids=(5, 2), same=(7,)),
        {"x": 1, "ids": 1, "same": None},
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_the_program_tells(name):
    function, model, make, expected = FOUND[name]
    assert found(function, model(), make)[0] == expected


SEQUENCES = randoms(x=(4, 5, 8), y=(4, 5))
PARTNERS = randoms(x=(4, 8), y=(4,))
ASKED = {
    "either is returned": (per_token, SEQUENCES, "dimension 0 or 1"),
    "either is counted": (lambda **xs: per_token(**xs).sum() / xs["x"].shape[1], SEQUENCES, "dimension 0 or 1"),
    "either is averaged": (lambda **xs: per_token(**xs).sum(0).mean(), SEQUENCES, "dimension 0 or 1"),
    "the first is numbered": (
        lambda **xs: (per_token(**xs) * torch.arange(len(xs["x"]))[:, None]).sum(),
        SEQUENCES,
        "dimension 0 or 1",
    ),
    "the first is shifted": (lambda model, x: model(x - x.roll(1, 0)).sum(), randoms(x=(4, 5, 8)), "dimension 0 or 1"),
    "the first is pooled": (lambda model, x: model(x.amax(0)).sum(), randoms(x=(4, 5, 8)), "dimension 0 or 1"),
    "one row each, after time": (lambda model, x: model(x.amax(0)).sum(), randoms(x=(4, 1, 8)), "dimension 0 or 1"),
    "one sequence each": (lambda model, x: model(x).cumsum(0), randoms(x=(4, 8)), "no dimension"),
    "features that differ": (lambda model, x, w: model(x * w), randoms(x=(8, 8), w=(8,)), "w differs"),
    "a table that differs": (lambda model, x, n: scores(model, x, n), randoms(x=(4, 8), n=(5, 4)), "a table"),
    "a graph's edges": (lambda model, x, a: model(a @ x), randoms(x=(4, 8), a=(4, 4)), "rows of a could be"),
    "equal rows apart": (
        lambda model, x, same: model(x).sum() + model(same).sum(),
        randoms(x=(4, 8), same=(4, 8)),
        "same is the same on all ranks",
    ),
    "equal rows appended": (
        lambda model, x, same: model(torch.cat([x, same])).sum(),
        randoms(x=(4, 8), same=(4, 8)),
        "same is the same on all ranks",
    ),
    "labels for two views": (
        lambda model, x, other, y: classify(model, torch.cat([x, other]), y),
        randoms(x=(3, 8), other=(3, 8), y=(6,)),
        "in step with",
    ),
    "labels for two batches": (
        lambda model, x, other, y: classify(model, torch.cat([x, other]), y),
        randoms(x=(3, 8), other=(2, 8), y=(5,)),
        "in step with",
    ),
    "unequal lengths": (
        lambda model, x: model(x).cumsum(1),
        randoms(x=uneven(4, 8, dim=1, counts=(3, 3, 4))),
        "Pad all to the same length",
    ),
    "partners": (lambda model, x, y: model(x + x[y]), PARTNERS, "y holds positions among the rows of x"),
    "the same partners": (lambda model, x, same_y: model(x[same_y - 1]), randoms(x=(4, 8), same_y=(2,)), "same_y"),
    "groups": (lambda model, x, y: model(torch.zeros_like(x).index_add(0, y, x)), PARTNERS, "y holds positions"),
    "places": (lambda model, x, y: model(x.scatter(0, y[:, None].expand_as(x), x)), PARTNERS, "y holds positions"),
    "targets among the rows": (lambda model, x, y: F.cross_entropy(model(x) @ model(x).T, y), PARTNERS, "y holds"),
}


@pytest.mark.parametrize("name", ASKED)
def test_the_user_is_asked(name):
    function, make, words = ASKED[name]
    with pytest.raises(sw.Error, match=f"{words}.*batch_dims="):
        found(function, linear(), make)


def test_what_is_given_settles_the_rest():
    assert found(per_token, linear(), SEQUENCES, {"y": 1})[0] == {"x": 1, "y": 1}
    partners = ASKED["partners"][0]
    assert found(partners, linear(), PARTNERS, {"y": 0})[0] == {"x": 0, "y": 0}
    with pytest.raises(sw.Error, match="y holds positions"):
        found(partners, linear(), PARTNERS, {"x": 0})
    with pytest.raises(sw.Error, match="all ranks share y, but it differs"):
        found(partners, linear(), PARTNERS, {"y": None})


def test_an_earlier_answer_spares_the_other_captures():
    function, _, make, expected = FOUND["tokens apart"]
    assert found(function, linear(), make) == (expected, 2)
    assert found(function, linear(), make, earlier=expected) == (expected, 1)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_hugging_face_batch_takes_one_capture(attention):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, attn_implementation=attention, use_cache=False, **sizes)

    def make(rank):
        ids = torch.randint(11, (2, 6))  # The length is that of the whole batch too.
        return {"batch": {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}}

    dims, captures = found(lambda model, batch: model(**batch).logits, transformers.LlamaForCausalLM(config), make)
    assert (dims, captures) == ({"batch.input_ids": 0, "batch.attention_mask": 0, "batch.labels": 0}, 1)

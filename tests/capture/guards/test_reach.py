"""State that a step reaches in roundabout ways is followed, or refused, but never silently frozen or shared."""

import collections
import dataclasses
import functools
import io
import itertools
import operator
import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from tests.capture.guards.test_guards import data, jit, network, programs, train_step
from tests.oracle import assert_same, cluster, state_of


def both(scenario):
    """`scenario` takes a decorator and gives tensors by name, which must not depend on the decorator."""
    assert_same(scenario(jit), scenario(lambda function: function))


def test_the_arguments_of_a_partial_are_followed():
    def scenario(wrap):
        model, x = network(), data()
        optimizer = torch.optim.AdamW(model.parameters())
        step = wrap(functools.partial(train_step, model, optimizer, x))
        for _ in range(3):
            step()
            x += 1
        return state_of(model, optimizer)

    both(scenario)


@pytest.mark.parametrize("method", ["step", "zero_grad"])
def test_an_optimizer_out_of_reach_is_refused(method):
    model = network()
    hidden = np.array([torch.optim.SGD(model.parameters(), lr=0.1)]).item
    with pytest.raises(sw.Error, match=r"test_reach.py:\d+: this uses an optimizer .* Pass it as an argument"):
        jit(lambda model, x: (model(x).sum().backward(), getattr(hidden(), method)()))(model, data())
    assert sys.exc_info() == (None, None, None)


def test_an_optimizer_made_inside_the_step_works():
    def scenario(wrap):
        model = network()
        step = wrap(lambda model, x: train_step(model, torch.optim.SGD(model.parameters(), lr=0.1), x))
        return {"first": step(model, data()), "second": step(model, data())} | state_of(model)

    both(scenario)


@dataclasses.dataclass(slots=True, frozen=True)
class Batch:
    x: torch.Tensor
    weight: float


class Settings:
    __slots__ = ("scale", "total")


def test_slots_are_read_written_and_returned():
    settings = Settings()
    settings.total = torch.zeros(())

    @jit
    def function(batch):
        settings.total = settings.total + batch.x.sum() * settings.scale
        return Batch(batch.x * batch.weight, batch.weight + 1)

    for number, settings.scale in enumerate([1.0, 1.0, 10.0]):
        result = function(Batch(torch.ones(2) + number, 0.5 * number))
        assert result.x.tolist() == [(1 + number) * 0.5 * number] * 2 and result.weight == 0.5 * number + 1
    assert settings.total == 2 + 4 + 60 and programs(function) == 2


def test_a_deque_is_read_and_a_full_one_rolls():
    recent = collections.deque([torch.zeros(()), torch.ones(())], maxlen=2)
    function = jit(lambda x: (recent.append(x * 2), sum(recent))[1])
    assert [function(torch.tensor(x)).item() for x in (1.0, 2.0, 3.0)] == [3, 6, 10]
    recent[1] = torch.tensor(100.0)
    assert function(torch.tensor(1.0)) == 102 and programs(function) == 1
    recent.clear()
    with pytest.raises(sw.Error, match="changes recent on every call"):
        function(torch.tensor(1.0))


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (itertools.count, next),
        (lambda: (number for number in range(9)), next),
        (lambda: iter(torch.utils.data.DataLoader(range(9))), next),
        (lambda: random.Random(0), lambda source: source.random()),
        (lambda: random.Random(0).random, lambda source: source()),
        (lambda: np.random.default_rng(0), lambda source: source.random()),
        (lambda: np.random.RandomState(0), lambda source: source.rand()),
        (lambda: np.zeros(1), lambda source: float(np.add(source, 1, out=source)[0])),
    ],
)
def test_a_source_that_the_step_moves_on_is_refused_and_stays_where_it_was(make, draw):
    source = make()
    assert jit(lambda x, source: x + 1)(torch.ones(()), source) == 2
    with pytest.raises(sw.Error, match="runs only once"):
        jit(lambda x: x * draw(source))(torch.ones(()))
    assert draw(source) == draw(make())


def test_a_file_is_no_iterator():
    log = io.StringIO()
    jit(lambda x: print("captured", file=log))(torch.ones(()))
    assert log.getvalue() == "captured\n"


def test_an_array_is_copied_and_never_written():
    function, first, second = jit(lambda x, array: x + torch.from_numpy(array)), np.ones(2), np.ones(2)
    function(torch.zeros(2), first)
    first += 1
    assert function(torch.zeros(2), second).tolist() == [1, 1] and function(torch.zeros(2), first).tolist() == [2, 2]
    with pytest.raises(sw.Error, match=r"test_reach.py:\d+: .* borrows its memory"):
        jit(lambda x, array: torch.from_numpy(array)[1:].add_(x))(torch.ones(1), second)
    assert jit(lambda x, array: torch.tensor(array).add_(x))(torch.ones(2), second).tolist() == [2, 2]
    assert second.tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["module", "tensor", "optimizer"])
def test_what_a_hook_names_is_guarded(kind):
    def scenario(wrap):
        model, step, factor = network(), wrap(train_step), 1.0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if kind == "module":
            model[2].register_forward_hook(lambda module, args, y: y * factor)
        elif kind == "tensor":
            model[0].weight.register_hook(lambda gradient: gradient * factor)
        else:
            optimizer.register_step_post_hook(lambda *_: model[0].weight.data.mul_(factor))
        for factor in (1.0, 1.0, 0.5):  # noqa: B007
            step(model, optimizer, data())
        return state_of(model)

    both(scenario)


def test_an_attribute_named_by_a_string_is_guarded():
    class Options:
        pass

    options, function = Options(), jit(lambda x, options: x * getattr(options, "gain", 1.0))
    assert function(torch.ones(()), options) == 1
    for options.gain in (2.0, 3.0):
        assert function(torch.ones(()), options) == options.gain


def test_a_global_is_not_taken_for_an_attribute_of_its_name(monkeypatch):
    model, function = network(), jit(train_step)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(3):
        monkeypatch.setitem(train_step.__globals__, "step", number)
        function(model, optimizer, data())
    assert programs(function) == 1


def test_changes_of_requires_grad_last():
    def step(model, optimizer, x):
        x.requires_grad_()
        loss = train_step(model, optimizer, x)
        model[0].requires_grad_(False)
        model[3].bias.requires_grad_(not model[3].bias.requires_grad)
        return loss

    def scenario(wrap):
        model, function, seen = network(), wrap(step), {}
        optimizer = torch.optim.AdamW(model.parameters())
        for number in range(4):
            function(model, optimizer, x := data())
            flags = torch.tensor([tensor.requires_grad for tensor in (x, *model.parameters())])
            seen |= {f"slope {number}": x.grad, f"flags {number}": flags}
        return seen | state_of(model, optimizer)

    both(scenario)


def test_new_data_leaves_old_aliases_alone():
    def halve(model):
        model[0].weight.data = model[0].weight.data * 0.5

    def scenario(wrap):
        model, function, history = network(), wrap(halve), {}
        for number in range(3):
            history[f"before {number}"] = model[0].weight.detach()
            function(model)
        return history | state_of(model)

    both(scenario)
    model = network()
    alias = model[0].weight.detach()
    with pytest.raises(sw.Error, match=r"writes to model\.0\.weight and then replaces its data"):
        jit(lambda model: (model[0].weight.data.add_(1), halve(model)))(model)
    assert torch.equal(alias, network()[0].weight)


def remember(x, model):
    difference = model(x - model.last)
    model.last = x
    return difference.detach()


def keep_batches(parallel):
    torch.manual_seed(0)
    model, batches = nn.Linear(4, 6).double(), [data() * number for number in range(3)]
    model.register_buffer("last", data())
    function = sw.parallelize(remember, cluster=cluster([5, 3, 2]), backend="reference") if parallel else remember
    results = {f"result {number}": function(x, model) for number, x in enumerate(batches)}
    results |= {f"batch {number}": x + 0 for number, x in enumerate(batches)}
    sw.gather(model)
    return results | state_of(model)


def test_a_batch_kept_in_a_buffer_stays_the_callers(ranks):
    for results in ranks(3).run(keep_batches, True):
        assert_same(results, keep_batches(False))


def scale_by_rank():
    function = sw.parallelize(lambda x, rate: x * (rate + dist.get_rank()), cluster=cluster([5, 3, 2]))
    with pytest.raises(sw.Error, match="computes something else on rank 1"):
        function(data(), 0.5)
    function = sw.parallelize(lambda x, rate: x * (rate + 2), cluster=cluster([5, 3, 2]), backend="reference")
    return function(data(), 0.5)


def test_host_arithmetic_may_not_depend_on_the_rank(ranks):
    assert all(torch.equal(result, data() * 2.5) for result in ranks(3).run(scale_by_rank))


class Box:
    def __init__(self, inner):
        self.inner = inner

    def get(self):
        return self.inner


COMPUTED_NAMES = [
    lambda box: getattr(operator.methodcaller("get")(box), "INNER".lower()),
    lambda box: operator.methodcaller("get")(box) and operator.attrgetter("INNER.INNER".lower())(box),
    lambda box: int("{0.INNER.INNER}".lower().format(box)),
]


@pytest.mark.parametrize("read", COMPUTED_NAMES)
def test_an_attribute_whose_name_is_computed_is_followed(read):
    box = Box(Box(1))
    function = jit(lambda x, box: x.roll(read(box)))
    for box.inner.inner in (1, 1, 2):
        assert torch.equal(function(data(), box), data().roll(box.inner.inner))


@pytest.mark.parametrize("through_view", [False, True])
def test_a_scalar_tensor_that_an_optimizer_holds_is_followed_on_any_path(through_view):
    optimizer, table = torch.optim.SGD(network().parameters(), 0.1), {"scale": torch.tensor(2.0)}
    optimizer.param_groups[0]["extra"] = Box(table)
    optimizer.param_groups[0]["extra"].view = types.MappingProxyType(table)

    def scaled(x, optimizer):
        extra = optimizer.param_groups[0]["extra"]
        return x * (extra.view if through_view else extra.inner).get("scale")

    function = jit(scaled)
    for _ in range(3):
        assert torch.equal(function(data(), optimizer), data() * table["scale"])
        table["scale"].add_(1)

"""`sw.register_op`: a right signature gets the op split, and a wrong one is refused."""

import pytest
import torch
from torch import Tensor

import shardwright as sw
from shardwright.ir.program import format_program
from shardwright.ops import custom
from tests.ops.cases import reals
from tests.ops.test_strategies import MESHES, check_strategies
from tests.oracle import cluster


def define(function):
    op = torch.library.custom_op(f"declared::{function.__name__}", function, mutates_args=())
    op.register_fake(function)
    return op


@define
def distances(x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
    return (x[:, None] - y).abs().sum(-1) * scale


@define
def normalize(x: Tensor, dim: int = -1) -> Tensor:
    return x.softmax(dim)


@define
def peaks(x: Tensor, gain: torch.types.Number) -> tuple[Tensor, Tensor]:
    return x.amax(1), x * gain


@define
def scale_heads(x: Tensor, gains: Tensor) -> Tensor:
    return (x.unflatten(-1, (len(gains), -1)) * gains[:, None]).flatten(-2)


@define
def add_position(x: Tensor) -> Tensor:
    return x + torch.arange(len(x))


@torch.library.custom_op("declared::tally", mutates_args=("count",))
def tally(x: Tensor, count: Tensor) -> Tensor:
    count += x.sum()
    return x * 2


tally.register_fake(lambda x, count: torch.empty_like(x))


@torch.library.custom_op("declared::memory", mutates_args=())
def memory(x: Tensor) -> Tensor:
    """Reads its argument as a native kernel would."""
    return x.as_strided([x.numel()], [1]).clone()


memory.register_fake(lambda x: x.new_empty(x.numel()))


@pytest.fixture(autouse=True)
def no_declarations(monkeypatch):
    monkeypatch.setattr(custom, "_declarations", {})


def program_of(function, *args):
    return sw.jit(lambda *args: function(*args)).lower(*args).program


def is_split(function, *args):
    (node,) = program_of(function, *args).nodes
    return bool(node.signature.splittable)


def test_the_planner_splits_a_registered_op():
    x, y = reals(64, 30), reals(20, 30)

    def flops():
        return sw.parallelize(lambda x, y: distances(x, y), cluster=cluster([3, 1])).lower(x, y).plan.flops

    assert not is_split(distances, x, y)
    sw.register_op(distances, "b k, n k -> b n", (reals(3, 4), reals(2, 4)), flops=3)
    fast, slow = flops()
    assert fast + slow == pytest.approx(3 * 64 * 30 * 20)
    assert fast == pytest.approx(3 * slow, rel=0.2)


@pytest.mark.parametrize("mesh", MESHES)
def test_every_strategy_of_a_registered_op_is_right(mesh):
    sw.register_op(torch.ops.declared.peaks, "b k -> b, b k", {"x": reals(3, 4), "gain": 2.0}, reduction="max")
    sw.register_op(scale_heads, "... (h d), h -> ... (h d)", (reals(2, 6), reals(3)))
    x, gains = reals(4, 6), reals(2)
    for program, inputs in [
        (program_of(peaks, x, 0.5), [x, torch.tensor(0.5, dtype=torch.float64)]),
        (program_of(scale_heads, x, gains), [x, gains]),
    ]:
        assert all(node.signature.splittable for node in program.nodes)
        check_strategies(program, inputs, *MESHES[mesh])


def test_a_registered_op_runs():
    sw.register_op(distances, "b k, n k -> b n", (reals(3, 4), reals(2, 4)))
    x, y = reals(5, 3), reals(4, 3)
    torch.testing.assert_close(sw.jit(lambda x, y: distances(x, y, 0.5))(x, y), distances(x, y, 0.5))


def test_a_signature_holds_only_for_the_options_and_ranks_of_its_example():
    sw.register_op(normalize, "b k -> b k", (reals(3, 4),), whole="k")
    assert is_split(lambda x: normalize(x, -1), reals(5, 2))
    assert not is_split(lambda x: normalize(x, 0), reals(5, 2))
    assert not is_split(normalize, reals(5, 2, 2))
    sw.register_op(normalize, "k ... -> k ...", (reals(3, 4), 0), whole="k")
    assert is_split(lambda x: normalize(x, 0), reals(5, 2, 2))
    assert is_split(normalize, reals(5, 2))


def test_the_printed_program_tells_declarations_apart():
    example = reals(3, 4), reals(2, 4)
    texts = [format_program(program_of(distances, *example), origins=False)]
    for options in ({}, {"whole": "k"}, {"flops": 3}):
        sw.register_op(distances, "b k, n k -> b n", example, **options)
        texts.append(format_program(program_of(distances, *example), origins=False))
    assert len(set(texts)) == 4


@pytest.mark.parametrize(
    ("op", "signature", "example", "options", "message"),
    [
        (normalize, "b k -> b k", (reals(3, 4),), {}, "along 'k' into 1 and 3, result 0 has other values.*whole='k'"),
        (normalize, "... -> ...", (reals(3, 4),), {}, r"along '\.\.\.'"),
        (peaks, "b k -> b, b k", (reals(3, 4), 2.0), {}, "along 'k'.*result 0 is not the sum"),
        (distances, "b k, n k -> n b", (reals(3, 4), reals(3, 4)), {}, "along 'b'.*wrong shape"),
        (distances, "b k, n j -> b n", (reals(3, 4), reals(2, 4)), {}, "along 'k'.*raises"),
        (scale_heads, "(d h), h -> (d h)", (reals(6), reals(3)), {}, "is wrong for declared.scale_heads"),
        (add_position, "n -> n", (reals(5),), {}, "along 'n'"),
        (distances, "b k -> b", (reals(3, 4), reals(2, 4)), {}, "does not name 2 tensors"),
        (distances, "b k, n k", (reals(3, 4), reals(2, 4)), {}, "exactly one '->'"),
        (distances, "b k, n k -> b n", (reals(3, 1), reals(2, 1)), {}, "cannot be split along 'k'"),
        (distances, "b k, b k -> b b", (reals(3, 4), reals(3, 4)), {}, "has 'b' twice"),
        (distances, "b k, n k -> b n", (reals(3, 4),), {}, "fails on its example"),
        (normalize, "b k -> b k", (torch.zeros(3, 4),), {}, "constant result"),
        (normalize, "b k -> b k", (torch.zeros(3, 4, device="meta"),), {}, "real values"),
        (normalize, "b k -> b k", reals(3, 4), {}, "as a tuple or by name"),
        (normalize, "b k -> b k", (reals(3, 4),), {"whole": "q"}, "whole names 'q'"),
        (normalize, "b k -> b k", (reals(3, 4),), {"whole": ["k"]}, "are strings"),
        (normalize, "b k -> b k", (reals(3, 4),), {"reduction": "mean"}, "one of sum, max, min"),
        (normalize, "b k -> b k", (reals(3, 4),), {"flops": -1}, "flops is a finite number"),
        (tally, "n, -> n", (reals(3), reals()), {}, "changes or aliases an argument"),
        (torch.ops.aten.exp.default, "n -> n", (reals(3),), {}, "your own op"),
        (torch.exp, "n -> n", (reals(3),), {}, "your own op"),
    ],
)
def test_refusals(op, signature, example, options, message):
    with pytest.raises(sw.Error, match=message):
        sw.register_op(op, signature, example, **options)
    assert not custom._declarations


def test_an_op_finds_its_arguments_laid_out_as_in_eager():
    def layouts(x):
        return memory(x.T.contiguous()), memory(x.T * 2), memory(x.T.contiguous().T), memory(x[:, ::2].clone())

    x = reals(3, 4)
    torch.testing.assert_close(sw.jit(layouts)(x), layouts(x))


def test_an_op_that_overwrites_an_argument_runs_whole():
    x, count = reals(5) + 1, torch.ones(1, dtype=torch.float64)
    result = sw.jit(lambda x, count: tally(tally(x, count), count))(x, count)
    torch.testing.assert_close((result, count), (4 * x, 1 + 3 * x.sum(0, keepdim=True)))

"""The clean-up pass makes programs shorter, and never changes what they compute."""

import math

import pytest
import torch

from shardwright.ir import (
    Origin,
    Phase,
    Program,
    QualifiedName,
    Type,
    Value,
    interpret,
    literal,
    rewrite,
    simplify,
    verify,
)
from shardwright.ops import elementwise as e
from shardwright.ops import library
from shardwright.ops.lowering import aten
from shardwright.ops.views import broadcast, full, permute, reshape, take_slice
from tests.ops.cases import CASES

X = torch.tensor([[1.5, -0.0, math.inf], [math.nan, -2.0, 0.0]])


def simplified(build):
    """The names of the ops that remain. Asserts that every bit of the outputs stays."""
    x = Value(Type((2, 3), torch.float32))
    program = Program.of([x], build(x))
    simpler = simplify(program)
    verify(simpler)
    for new, old in zip(interpret(simpler, [X]), interpret(program, [X]), strict=True):
        torch.testing.assert_close(new, old, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(new.nan_to_num().signbit(), old.nan_to_num().signbit())
    return [node.op.name for node in simpler.nodes]


@pytest.mark.parametrize(
    ("build", "remaining"),
    [
        (lambda x: [e.add(e.exp(x), e.exp(x))], ["exp", "add"]),
        (lambda x: [e.div(e.mul(x, 1), 1)], []),
        (lambda x: [e.add(x, 0), e.mul(x, 0), e.sub(x, x)], ["add", "mul", "sub"]),
        (lambda x: [e.mul(x, 0.0), e.mul(x, -0.0)], ["mul", "mul"]),
        (lambda x: [reshape(reshape(x, (6,)), (2, 3))], []),
        (lambda x: [permute(permute(x, (1, 0)), (1, 0))], []),
        (lambda x: [permute(permute(reshape(x, (1, 2, 3)), (1, 2, 0)), (1, 0, 2))], ["reshape", "permute"]),
        (lambda x: [e.mul(x, e.add(full((2, 3), 1, x.dtype), 2))], ["mul"]),
        (lambda x: [e.exp(broadcast(take_slice(x, 0, 1, 1), (4, 3)))], ["slice", "exp", "broadcast"]),
        (lambda x: [e.cast(e.cast(x, torch.float16), x.dtype)], ["cast", "cast"]),
    ],
)
def test_simplify(build, remaining):
    assert simplified(build) == remaining


def test_an_inexact_function_of_constants_is_left_to_the_back_end():
    assert simplified(lambda x: [e.exp(literal(1.0, x.dtype))]) == ["exp"]


def test_a_recomputed_value_is_not_merged_with_its_original():
    def build(x):
        again = e.exp(x)
        again.node.origin = Origin(phase=Phase.BACKWARD)
        return [e.exp(x), again]

    assert simplified(build) == ["exp", "exp"]


def test_effects_stay_though_nothing_reads_them():
    x = Value(Type((), torch.bool))
    effects = [library.call(aten._assert_async.default, [x], {}, []) for _ in range(2)]
    simpler = simplify(Program.of([x], [], effects=effects))
    assert len(simpler.nodes) == 2
    with pytest.raises(RuntimeError, match="nonzero"):
        interpret(simpler, [torch.tensor(False)])


def test_rewriting_keeps_origins_and_updates():
    x = Value(Type((2,), torch.float32))
    y = e.neg(x)
    y.node.origin = Origin(QualifiedName(["layer"]), "model.py:3")
    new = rewrite(Program.of([x], [y], {0: 0}), lambda node, operands: [e.mul(e.mul(operands[0], -2), 0.5)])
    assert [node.origin for node in new.nodes] == [y.node.origin] * 2
    assert new.updates == {0: 0}


def test_simplifying_keeps_the_meaning_of_every_op():
    for name, (program, inputs) in CASES.items():
        simpler = simplify(program)
        verify(simpler)
        torch.testing.assert_close(interpret(simpler, inputs), interpret(program, inputs), equal_nan=True, msg=name)

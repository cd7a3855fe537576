"""Programs: building, printing, verifying and interpreting them."""

import math

import pytest
import torch

from shardwright.ir import Node, Origin, Phase, Program, QualifiedName, Type, Value, interpret, literal, stamp, verify
from shardwright.ir.op import next_serial
from shardwright.ir.program import format_program
from shardwright.ops import elementwise as e
from shardwright.ops.contractions import Matmul, matmul
from shardwright.ops.reductions import Reduce, reduce_sum
from shardwright.ops.views import Reshape


def matrix(*shape, name="", dtype=torch.float32):
    return Value(Type(shape, dtype), name=name)


@pytest.fixture
def step():
    x, weight = matrix(2, 3, name="x"), matrix(3, 4, name="weight")
    since = next_serial()
    loss = reduce_sum(matmul(x, weight), [0, 1])
    stamp([loss], Origin(QualifiedName(["model", "head"]), "train.py:7"), since)
    since = next_serial()
    decayed = e.mul(weight, 0.5)
    stamp([decayed, loss], Origin(phase=Phase.OPTIMIZER), since)
    e.exp(x)
    return Program.of([x, weight], [loss, decayed], {1: 1})


def test_printing(step):
    assert str(step).splitlines() == [
        "input %0: float32[2,3]  # x",
        "input %1: float32[3,4]  # weight",
        "# forward model.head train.py:7",
        "%2: float32[2,4] = matmul(%0, %1)",
        "%3: float32[1,1] = reduce[reduction=sum, dims=(0, 1)](%2)",
        "# optimizer",
        "%4: float32[3,4] = mul(%1, 0.5)",
        "output %3",
        "update %1 <- %4",
    ]


def test_printing_without_origins_gives_no_names_or_lines(step):
    assert format_program(step, origins=False).splitlines() == [
        line.partition("  #")[0] for line in str(step).splitlines() if not line.startswith("#")
    ]


def test_interpreting_leaves_the_inputs_alone(step):
    x, weight = torch.randn(2, 3), torch.randn(3, 4)
    before = weight.clone()
    verify(step)
    torch.testing.assert_close(interpret(step, [x, weight]), [(x @ before).sum().view(1, 1), before / 2])
    assert torch.equal(weight, before)


def test_interpreting_checks_each_result(step):
    with pytest.raises(TypeError, match=r"matmul gave torch.float32\[5, 4\] in place of float32\[2,4\]"):
        interpret(step, [torch.randn(5, 3), torch.randn(3, 4)])


def test_users_are_listed_once_and_in_order():
    x = matrix(2)
    square = e.mul(x, x)
    result = e.add(square, x)
    assert Program.of([x], [result]).users == {x: [square.node, result.node], square: [result.node], result: []}


def test_literals_are_shared_and_rounded_to_their_dtype():
    assert literal(2, torch.float32) is literal(2, torch.float32)
    assert literal(math.nan, torch.float32) is literal(math.nan, torch.float32)
    assert math.copysign(1, literal(-0.0, torch.float32).number) == -1
    assert literal(0.1, torch.float64).number == 0.1 != literal(0.1, torch.float32).number
    assert literal(-1, torch.uint8).number == 255
    assert literal(2**53 + 1, torch.int64).number == 2**53 + 1


def malformed():
    x, other, double = matrix(2, 3), matrix(2, 3), matrix(2, 3, dtype=torch.float64)
    y = e.neg(x)
    z = e.neg(y)

    def single(op, type_, *operands):
        return Program.of(dict.fromkeys(operands), Node(op, operands, [type_]).results)

    return {
        "must be distinct": Program.of([x, x], [y]),
        "neither results nor literals": Program((y,), (), ()),
        "not defined yet": Program((x,), (z.node, y.node), (z,)),
        "appears twice": Program((x,), (y.node, y.node), (y,)),
        "an output is not defined": Program.of([x], [other]),
        "updated twice": Program.of([x], [y, z], {0: 0, 1: 0}),
        "is updated with": Program.of([x], [reduce_sum(x, [0])], {0: 0}),
        "cannot be reshaped": single(Reshape(), Type((5,), x.dtype), x),
        "changes the dtype": single(Reshape(), Type((6,), torch.int32), x),
        "differ in dtype": single(e.add, x.type, x, double),
        "does not give": single(Reduce("sum", (0,)), Type((2, 1), x.dtype), x),
        "matmul: a dimension of size 2": single(Matmul(), x.type, x, other),
    }


@pytest.mark.parametrize(("message", "program"), malformed().items(), ids=list(malformed()))
def test_the_verifier_refuses(message, program):
    with pytest.raises(ValueError, match=message):
        verify(program)

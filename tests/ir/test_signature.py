"""Reading signatures, and refusing those that the shapes contradict."""

import pytest
import torch

from shardwright.ir import Signature, Type
from shardwright.ops.views import Reshape


def types(*shapes):
    return tuple(Type(shape, torch.float32) for shape in shapes)


def test_a_linear_layer():
    signature = Signature.parse("b s k, n k -> b s n", types((2, 3, 4), (5, 4)), types((2, 3, 5)))
    assert signature.sizes == (2, 3, 4, 5)
    assert signature.operands == (((0,), (1,), (2,)), ((3,), (2,)))
    assert signature.results == (((0,), (1,), (3,)),)
    assert signature.splittable == [0, 1, 2, 3]


def test_the_size_of_an_inner_factor_is_inferred_from_a_later_operand():
    signature = Signature.parse("(h d), h -> d", types((6,), (2,)), types((3,)), whole="d")
    assert [signature.sizes[factor] for factor in signature.operands[0][0]] == [2, 3]
    assert [signature.sizes[factor] for factor in signature.splittable] == [2]


def test_a_shard_may_have_one_head():
    assert Signature.parse("(h d), h -> (h d)", types((6,), (1,)), types((6,))).sizes == (6,)


def test_an_ellipsis_broadcasts_from_the_right():
    signature = Signature.parse("... k, ... k -> ...", types((2, 1, 4), (3, 4)), types((2, 3)))
    assert signature.operands == (((0,), (), (1,)), ((2,), (1,)))
    assert signature.results == (((0,), (2,)),)


def test_a_star_relates_nothing_and_stays_whole():
    signature = Signature.parse("n * -> n *", types((2, 3, 4)), types((2, 5)))
    assert signature.splittable == [0]
    assert Signature.opaque(types((2, 3), ()), types((2, 3))).splittable == []


def test_an_empty_factor_is_not_split():
    assert Signature.parse("a b -> a b", types((0, 3)), types((0, 3))).splittable == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b", "exactly one '->'"),
        ("a -> a", "does not name the 2 dimensions"),
        ("a b, c -> a", "does not name 1 tensors"),
        ("a a -> a", "size 6 cannot be"),
        ("a (b c) -> a", "do not tell the sizes"),
        ("a (a c) -> a", "size 6 cannot be"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        Signature.parse(text, types((4, 6)), types((4,)))


@pytest.mark.parametrize(
    ("old", "new", "splittable"),
    [((12, 64), (12, 8, 8), [8, 8, 12]), ((2, 6), (4, 3), [2, 2, 3]), ((2, 3, 5), (3, 2, 5), [5]), ((0, 3), (0,), [])],
)
def test_a_reshape_splits_the_factors_that_both_shapes_have(old, new, splittable):
    signature = Reshape().signature(types(old), types(new))
    assert sorted(signature.sizes[factor] for factor in signature.splittable) == splittable

"""Symbolic sizes compute what integers do, and claim to know only what holds for every value."""

import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.ir.bindings import Bindings, rehinting
from shardwright.ir.sizes import SizeSymbol, by_hints, common_divisors, hint, is_known_at_most

SYMBOLS = SizeSymbol("a", 8, 2), SizeSymbol("b", 30, 2)
A, B = (symbol.size for symbol in SYMBOLS)

VALUES = st.tuples(st.integers(2, 70), st.integers(2, 70))
LEAVES = st.sampled_from(["a", "b"]) | st.integers(-5, 9)
DIVISORS = st.sampled_from(["a", "b", (operator.mul, "a", 2)]) | st.integers(1, 8)
TREES = st.recursive(
    LEAVES,
    lambda trees: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), trees, trees)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), trees, DIVISORS)
    ),
    max_leaves=8,
)
SEEDED = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def compute(tree, a, b):
    if isinstance(tree, tuple):
        return tree[0](*(compute(part, a, b) for part in tree[1:]))
    return {"a": a, "b": b}.get(tree, tree)


def bound(values):
    return Bindings(dict(zip(SYMBOLS, values, strict=True)))


@SEEDED
@given(TREES, VALUES)
def test_arithmetic_gives_what_integers_give(tree, values):
    size = compute(tree, A, B)
    assert bound(values)(size) == compute(tree, *values)
    assert hint(size) == compute(tree, 8, 30)
    assert hint(rehinting(bound(values))(size)) == compute(tree, *values)
    assert pickle.loads(pickle.dumps(size)) == size


@SEEDED
@given(TREES, TREES, VALUES)
def test_what_is_known_holds_for_every_value(first, second, values):
    is_known = is_known_at_most(compute(first, A, B), compute(second, A, B))
    assert not is_known or compute(first, *values) <= compute(second, *values)


def test_equal_sizes_have_one_form():
    assert (A + 1) * (A - 1) == A * A - 1
    assert A * B * 6 // (B * 2) == 3 * A
    assert (A + 1) // 2 // 2 == (A + 1) // 4
    assert (2 * A + 1) // 4 == A // 2
    assert A - A == 0


def test_common_divisors_run_from_the_largest_down():
    assert list(dict.fromkeys(common_divisors([4 * A * B, 6 * B]))) == [2 * B, B, 2, 1]


def test_a_comparison_that_depends_on_the_call_needs_a_decider():
    assert A * B > A
    with pytest.raises(ArithmeticError, match="depends on the call"):
        _ = A < B
    with pytest.raises(ArithmeticError, match="depends on the call"):
        range(A)
    with by_hints():
        assert A < B and len(range(A)) == 8

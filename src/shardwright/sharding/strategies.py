"""Strategies: the ways to run one op on a mesh, all derived from its signature.

A strategy is a placement of the op's loops. On each axis it repeats the whole op (`None`), deals out one factor
(a `Split`, whose `dim` numbers the factor), or feeds partial sums through operands in which the op is `Linear`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardwright.ir import Kind, Node, Signature
from shardwright.ir.signature import Dims
from shardwright.sharding.factors import Factorization
from shardwright.sharding.placement import ONE_DEVICE, AxisPlacement, Partial, Placement, Shares, Split, is_valid


class Linear(NamedTuple):
    operands: frozenset[int]


AxisStrategy = Split | Linear | None
Strategy = tuple[AxisStrategy, ...]


def _locate(split: Split, dims: Dims, sizes: Sequence[int]) -> Split | None:
    """The split of a tensor with `dims` that goes with a split of a factor, if the tensor has that factor."""
    if split.dim == ONE_DEVICE:
        return split
    for dim, factors in enumerate(dims):
        if split.dim in factors:
            before = math.prod(sizes[factor] for factor in factors[: factors.index(split.dim)])
            return Split(dim, before * split.outer, split.size, split.shares)
    return None


@functools.lru_cache(maxsize=1 << 17)
def placements(signature: Signature, strategy: Strategy) -> tuple[tuple[Placement, ...], tuple[Placement, ...]]:
    """What the strategy needs of each operand, and what it gives for each result."""

    def operand(choice: AxisStrategy, position: int) -> AxisPlacement:
        if isinstance(choice, Split):
            return _locate(choice, signature.operands[position], signature.sizes)
        return Partial() if choice and position in choice.operands else None

    def result(choice: AxisStrategy, dims: Dims) -> AxisPlacement:
        if isinstance(choice, Split):
            return _locate(choice, dims, signature.sizes) or Partial(signature.reduction)
        return choice and Partial()

    return (
        tuple(tuple(operand(choice, position) for choice in strategy) for position in range(len(signature.operands))),
        tuple(tuple(result(choice, dims) for choice in strategy) for dims in signature.results),
    )


def linear_choices(node: Node) -> tuple[Linear, ...]:
    """A partial sum may be scaled only by a finite constant other than zero.

    Any other factor could be infinite, and turn parts of mixed sign, or an empty shard's zero, into NaN.
    """
    return tuple(
        Linear(operands)
        for operands in node.signature.linear
        if all(
            position in operands or not x.dtype.is_floating_point or (x.number and math.isfinite(x.number))
            for position, x in enumerate(node.operands)
        )
    )


def can_run_on_one_device(node: Node) -> bool:
    """Whether it is worth trying the node on a single device: it cannot be split, and others need not see it run."""
    op = node.op
    return op.kind is Kind.LIBRARY and not (node.signature.splittable or op.effectful or op.passes_through)


@functools.lru_cache(maxsize=1 << 8)
def on_one_device(speeds: Shares, place: int = 0) -> Split:
    """The choice that runs a node on the fastest member of an axis, or the one in a later `place`."""
    members = sorted(range(len(speeds.fractions)), key=lambda member: -speeds.fractions[member])
    return Split(ONE_DEVICE, 1, 1, Shares.only(members[place], len(members)))


@functools.lru_cache(maxsize=1 << 14)
def enumerate_strategies(
    pieces: tuple[Factorization, ...], menus: tuple[tuple[Shares, ...], ...], extras: tuple[tuple[Any, ...], ...]
) -> tuple[tuple[Any, ...], ...]:
    """On each axis: nothing, any of the `extras`, or any factor by any shares on that axis's menu.

    Given a tensor's factors in place of an op's, this lists the tensor's placements.
    """
    per_axis = [
        [None, *extra]
        + [Split(dim, outer, size, shares) for dim, own in enumerate(pieces) for outer, size in own for shares in menu]
        for menu, extra in zip(menus, extras, strict=True)
    ]
    return tuple(strategy for strategy in itertools.product(*per_axis) if is_valid(strategy))


@functools.lru_cache(maxsize=1 << 17)
def strategy_giving(signature: Signature, wanted: Placement) -> Strategy:
    """The strategy whose one result is placed as `wanted`, or replicated on the axes where none is."""

    def choose(entry: AxisPlacement) -> AxisStrategy:
        if isinstance(entry, Partial):
            moves_elements = len(signature.operands) == 1 and signature.linear and entry.reduction == "sum"
            return Linear(signature.linear[0]) if moves_elements else None
        if entry is None or entry.dim == ONE_DEVICE:
            return entry
        before = 1
        for factor in signature.results[0][entry.dim]:
            after = before * signature.sizes[factor]
            if entry.outer % before == 0 and after % (entry.outer * entry.size) == 0 and factor not in signature.whole:
                return Split(factor, entry.outer // before, entry.size, entry.shares)
            before = after
        return None

    return tuple(map(choose, wanted))

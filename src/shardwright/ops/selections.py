"""Selecting by a mask. One primitive finds where the mask is true, and gathers do the rest."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shardwright.ir import Op, Signature, Type, Value
from shardwright.ir.counts import maximum, minimum
from shardwright.ir.sizes import SizeSymbol, floor_divide, remainder, terms_of
from shardwright.ops import elementwise as e
from shardwright.ops import library
from shardwright.ops.checks import Assert, Assume
from shardwright.ops.indexing import gather, scatter_sum
from shardwright.ops.lowering import aten, lowers
from shardwright.ops.reductions import reduce_sum
from shardwright.ops.views import along, broadcast, reshape


@dataclass(frozen=True)
class Nonzero(Op):
    """Gives the flat positions at which a mask is true, and for each position its rank among those, or -1.

    If it `finds` the count, that is a symbol of its own. Otherwise the positions are cut or padded to that many.
    """

    exact = True
    count: int
    finds: bool = True

    @property
    def found_size(self) -> SizeSymbol | None:
        return next(iter(terms_of(self.count)))[0] if self.finds else None

    @property
    def effectful(self) -> bool:
        """Other nodes may need the count, and none of its results."""
        return self.finds

    @property
    def is_barrier(self) -> bool:
        return self.finds

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return Signature.opaque(operands, results)

    def find_size(self, operands: Sequence[torch.Tensor]) -> int:
        return int(operands[0].count_nonzero())

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device
    ) -> list[torch.Tensor]:
        mask, count = operands[0].reshape(-1), types[0].shape[0]
        totals = mask.cumsum(0)
        positions = torch.nonzero_static(mask, size=count, fill_value=0).view(-1)
        return [positions, torch.where(mask & (totals <= count), totals - 1, -1)]

    def types(self, mask: Value) -> tuple[Type, Type]:
        return Type((self.count,), torch.int64), Type((mask.type.numel,), torch.int64)


_RELATIONS = {"eq": (operator.eq, e.eq), "ne": (operator.ne, e.ne), "ge": (operator.ge, e.ge)}


@dataclass(frozen=True)
class CheckSize(Op):
    """Raises the error of `check` unless a size with a count in it stands in a relation to zero.

    The host knows the count, so it never waits for a GPU, and nothing runs on a size that has failed.
    """

    exact = True
    effectful = True
    may_raise = True
    is_barrier = True
    size: int
    relation: str
    check: Assert | Assume

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return Signature((), (), ())

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device
    ) -> list[torch.Tensor]:
        self.evaluate_into(operands, [])
        return []

    def evaluate_into(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        if not _RELATIONS[self.relation][0](self.size, 0):
            raise self.check.error(0)

    def holds(self, size: Value) -> Value:
        """The same test, of the size as a number on the device."""
        return _RELATIONS[self.relation][1](size, 0)


@dataclass(frozen=True)
class Selection:
    """A mask, with the results of its `Nonzero`."""

    mask: Value
    positions: Value
    ranks: Value

    @property
    def count(self) -> int:
        return self.positions.shape[0]

    def take(self, x: Value, dim: int) -> Value:
        """The selected slices, along a dimension that is as long as the mask."""
        return gather(x, dim, along(self.positions, dim, x.rank))

    def spread(self, rows: Value, dim: int) -> Value:
        """The transpose of `take`: each slice goes back to its position, and the others are zero."""
        if self.count == 0:
            shape = (*rows.shape[:dim], *self.ranks.shape, *rows.shape[dim + 1 :])
            return broadcast(e.cast(0, rows.dtype), shape)
        return gather(rows, dim, along(self.ranks, dim, rows.rank))

    def put(self, x: Value, dim: int, rows: Value, accumulate: bool = False) -> Value:
        spread = self.spread(rows, dim)
        if accumulate:
            spread = e.bitwise_or(x, spread) if x.dtype == torch.bool else e.add(e.widen(x), e.widen(spread))
        return e.where(along(self.mask, dim, x.rank), e.cast(spread, x.dtype), x)


def true_elements(mask: Value) -> Value:
    """How many there are."""
    return reshape(reduce_sum(e.cast(mask, torch.int64), range(mask.rank)), ())


def ranks_of(mask: Value) -> Value:
    """The second result of `Nonzero`, which needs no count."""
    flat = reshape(mask, (mask.type.numel,))
    ones = e.cast(flat, torch.int64)
    return e.where(flat, e.sub(library.call(aten.cumsum.default, [ones, 0], {}, [ones.type]).result, 1), -1)


def _floor_divide(x: Value, y: Value) -> Value:
    """The divisor is not negative."""
    quotient = e.quotient(x, y)
    return e.sub(quotient, e.cast(e.gt(e.mul(quotient, y), x), torch.int64))


SIZE_FUNCTIONS: dict[Callable[..., int], Callable[[Value, Value], Value]] = {
    minimum: e.minimum,
    maximum: e.maximum,
    floor_divide: _floor_divide,
    remainder: lambda x, y: e.sub(x, e.mul(_floor_divide(x, y), y)),
}
"""What a derived size is, of integers on the device."""


@lowers(aten.masked_scatter_backward)
def _masked_scatter_backward(out: Type, gradient: Value, mask: Value, sizes: object) -> Value:
    ranks = ranks_of(broadcast(mask, gradient.shape))
    return reshape(scatter_sum(reshape(gradient, ranks.shape), 0, ranks, out.numel), out.shape)

"""Traces the ATen ops whose results' sizes depend on values, and those that treat a count of 0 or 1 specially."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.capture.dispatch.fake_propagation import fake_of
from shardwright.capture.dispatch.functionalization import Functionalizer
from shardwright.capture.dispatch.schemas import tensors_in
from shardwright.capture.dynamic.counts import Comparison
from shardwright.capture.dynamic.size_env import SizeEnv, sizes_of
from shardwright.capture.introspection.functorch import untransformed, unwrap_all
from shardwright.ir import Shape, Value
from shardwright.ir.counts import counts_in
from shardwright.ir.index import dense_strides
from shardwright.ir.program import NATIVE_DTYPES
from shardwright.ops import elementwise as e
from shardwright.ops.lowering import aten
from shardwright.ops.selections import Selection
from shardwright.ops.views import along, broadcast, concatenate, full, reshape
from shardwright.torch_internals import OpOverload

Indices = Sequence[Tensor | None]
_EXTREMES = {aten.max, aten.min, aten.amax, aten.amin, aten.aminmax, aten.argmax, aten.argmin}
_PUTS = {aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


class ValueDependentOps:
    def __init__(self, memory: Functionalizer, sizes: SizeEnv) -> None:
        self._memory, self._sizes, self._counts = memory, sizes, sizes.counts

    def trace(self, op: OpOverload, args: Any, kwargs: Any, retrace: Callable[..., Any]) -> Any:
        """The op's results, or `NotImplemented` if it is to be traced as any other is."""
        if op is aten.nonzero.default:
            return self._nonzero(*args)
        if op is aten.masked_select.default:
            return self._masked_select(*args)
        if op is aten.index.Tensor and any(map(_is_mask, args[1])):
            return self._index(args[0], args[1], retrace)
        if op is aten._unique2.default:
            return retrace(_unique, args, kwargs)
        if op is aten.unique_consecutive.default:
            return retrace(_unique_consecutive, args, kwargs)
        if not (self._counts and any(counts_in(sizes_of(x.shape)) for x in tensors_in(args))):
            return NotImplemented
        if op in _PUTS and any(map(_is_mask, args[1])):
            return self._index_put(op, *args[:4], retrace=retrace)
        if op.overloadpacket in (aten.masked_scatter, aten.masked_scatter_) and not kwargs:
            return self._masked_scatter(op, *args)
        self._settle_special_cases(op, args, kwargs)
        return NotImplemented

    def _settle_special_cases(self, op: OpOverload, args: Any, kwargs: Any) -> None:
        """For these, PyTorch's general path is not what eager code does."""
        packet = op.overloadpacket
        if packet is aten.native_batch_norm:  # An empty batch leaves the running statistics alone.
            self._counts.decide(Comparison(math.prod(sizes_of(args[0].shape)), operator.eq))
        elif packet in (aten.squeeze, aten.squeeze_):
            for size in _sizes_along(args[0], args[1] if len(args) > 1 else None):
                self._counts.decide(Comparison(size - 1, operator.eq))
        elif packet in _EXTREMES and len(tensors_in(args)) == 1:
            for size in _sizes_along(args[0], args[1] if len(args) > 1 else kwargs.get("dim")):
                problem = f"{packet.__name__}() of a selection that has no elements"
                self._counts.expect(Comparison(size - 1, operator.ge), problem)
        elif op is aten.select.int and type(position := args[2]) is int:
            for size in _sizes_along(args[0], args[1]):
                least = position + 1 if position >= 0 else -position
                self._counts.expect(Comparison(size - least, operator.ge), "an index is out of range for a selection")

    def mask_of(self, x: Tensor, dim: int) -> Tensor | None:
        """The flat mask whose count is the size of a dimension, if there is one."""
        selection = self._counts.selection_of(size) if counts_in(size := sizes_of(x.shape)[dim]) else None
        with untransformed():
            return self._tensor(reshape(selection.mask, selection.ranks.shape), unwrap_all(x)) if selection else None

    def _select(self, mask: Value) -> Selection:
        return self._counts.select(mask if mask.dtype == torch.bool else e.ne(mask, 0), self._sizes.solved)

    def _tensor(self, value: Value, like: Tensor) -> Tensor:
        shape, strides = ([*map(self._sizes.symint, x)] for x in (value.shape, dense_strides(value.shape)))
        fake = fake_of(like, shape, strides, value.dtype, like.device)
        fake.fake_mode.cache_enabled = False  # Its keys would need PyTorch's own symbolic sizes.
        self._memory.bind(fake, value)
        return fake

    def _coordinates(self, mask: Tensor) -> list[Value]:
        """The positions of the true elements along each dimension."""
        shape, rest, coordinates = sizes_of(mask.shape), self._select(self._memory.read(mask)).positions, []
        for size in reversed(shape[1:]):
            quotient = e.quotient(rest, size)
            coordinates.append(e.sub(rest, e.mul(quotient, size)))
            rest = quotient
        return [rest, *reversed(coordinates)]

    def _nonzero(self, x: Tensor) -> Tensor:
        columns = [along(column, 0, 2) for column in self._coordinates(x)]
        return self._tensor(concatenate(columns, 1) if x.dim() else full((columns[0].shape[0], 0), 0, torch.int64), x)

    def _masked_select(self, x: Tensor, mask: Tensor) -> Tensor:
        if mask.dtype != torch.bool:
            raise RuntimeError("masked_select: expected BoolTensor for mask")
        value, flags = self._broadcast(x, mask)
        return self._tensor(self._select(flags).take(reshape(value, (value.type.numel,)), 0), x)

    def _masked_scatter(self, op: OpOverload, x: Tensor, mask: Tensor, source: Tensor) -> Any:
        """Only a source of just as many elements is known to be used up, as in the derivative of `masked_select`."""
        (value, flags), rows = self._broadcast(x, mask), self._memory.read(source)
        selection = self._counts.selection_by(flags)
        if selection is None or selection.count != rows.type.numel or rows.dtype != value.dtype:
            return NotImplemented
        result = selection.put(reshape(value, (value.type.numel,)), 0, reshape(rows, (selection.count,)))
        return self._result(op, x, reshape(result, value.shape))

    def _index(self, x: Tensor, indices: Indices, retrace: Callable[..., Any]) -> Any:
        if (found := self._by_one_mask(x, indices)) is None:
            return retrace(aten.index.Tensor, [x, self._without_masks(x, indices)], {})
        selection, table, dim = found
        return self._tensor(selection.take(table, dim), x)

    def _index_put(
        self,
        op: OpOverload,
        x: Tensor,
        indices: Indices,
        source: Tensor,
        accumulate: bool = False,
        *,
        retrace: Callable[..., Any],
    ) -> Any:
        if source.dim() == 0 and len(indices) == 1 and not accumulate:
            return NotImplemented  # It is a `where`.
        if x.dtype != source.dtype or (found := self._by_one_mask(x, indices)) is None:
            return retrace(op, [x, self._without_masks(x, indices), source, accumulate], {})
        selection, table, dim = found
        shape, rows = (*table.shape[:dim], selection.count, *table.shape[dim + 1 :]), self._memory.read(source)
        while rows.rank > len(shape) and rows.shape[0] == 1:
            rows = reshape(rows, rows.shape[1:])
        if self._common_shape(shape, rows.shape) != shape:
            raise RuntimeError(f"shape mismatch: a value of shape {rows.shape} cannot be broadcast to {shape}")
        result = selection.put(table, dim, broadcast(rows, shape), accumulate)
        return self._result(op, x, reshape(result, sizes_of(x.shape)))

    def _result(self, op: OpOverload, x: Tensor, value: Value) -> Tensor:
        if not op._schema.is_mutable:
            return self._tensor(value, x)
        self._memory.write(x, value)
        return x

    def _by_one_mask(self, x: Tensor, indices: Indices) -> tuple[Selection, Value, int] | None:
        """If a mask is the only index: its selection, `x` with the masked dimensions as one, and that dimension."""
        (dim, mask), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
        if others or x.dtype not in NATIVE_DTYPES:
            return None
        self._require_fit(x, dim, mask)
        table, flags = self._memory.read(x), self._memory.read(mask)
        shape = (*table.shape[:dim], flags.type.numel, *table.shape[dim + mask.dim() :])
        return self._select(flags), reshape(table, shape), dim

    def _without_masks(self, x: Tensor, indices: Indices) -> list[Tensor | None]:
        plain: list[Tensor | None] = []
        for index in indices:
            if index is not None and _is_mask(index):
                self._require_fit(x, len(plain), index)
                plain += [self._tensor(coordinate, x) for coordinate in self._coordinates(index)]
            else:
                plain.append(index)
        return plain

    def _require_fit(self, x: Tensor, dim: int, mask: Tensor) -> None:
        ours, theirs = sizes_of(mask.shape), sizes_of(x.shape)
        if len(ours) + dim > len(theirs) or not all(map(self._sizes.equate, ours, theirs[dim:])):
            raise IndexError(f"The shape of the mask {list(ours)} does not match the tensor's, {list(theirs)}")

    def _broadcast(self, *tensors: Tensor) -> list[Value]:
        shape = self._common_shape(*(sizes_of(x.shape) for x in tensors))
        return [broadcast(self._memory.read(x), shape) for x in tensors]

    def _common_shape(self, first: Shape, second: Shape) -> Shape:
        rank = max(len(first), len(second))
        pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in (first, second)), strict=True))
        if not all(1 in pair or self._sizes.equate(*pair) for pair in pairs):
            raise RuntimeError(f"The shapes {list(first)} and {list(second)} cannot be broadcast together")
        return tuple(b if a == 1 else a for a, b in pairs)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _sizes_along(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """Those with counts, of some dimensions or of all."""
    shape = sizes_of(x.shape)
    chosen = [dims] if isinstance(dims, int) else dims or range(len(shape))
    return [shape[dim] for dim in chosen if counts_in(shape[dim])]


def _unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    values, order = x.reshape(-1).sort()
    distinct, runs, counts = _runs(values)
    return distinct, torch.empty_like(runs).scatter(0, order, runs).view(x.shape), counts


def _unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    if dim is not None:
        return NotImplemented
    distinct, runs, counts = _runs(x.reshape(-1))
    return distinct, runs.view(x.shape), counts


def _runs(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal elements, each element's run, and the length of each run."""
    positions = torch.arange(values.shape[0], device=values.device)
    starts = (positions == 0) | (values != values.index_select(0, (positions - 1).clamp(min=0)))
    distinct, runs = values[starts], starts.cumsum(0) - 1
    return distinct, runs, runs.new_zeros(distinct.shape).index_add(0, runs, torch.ones_like(runs))

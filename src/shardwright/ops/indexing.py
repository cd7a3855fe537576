"""Gathering and scattering by index.

Both are contractions with a one-hot matrix, so the table can be split too: each shard looks up the positions
that it holds, and gives zero for the others.
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from shardwright.ir import Body, Index, Kind, Node, Number, Op, Signature, Type, Value, literal
from shardwright.ir.index import Lookup, dense_strides
from shardwright.ops import elementwise as e
from shardwright.ops import library
from shardwright.ops.checks import check_indices
from shardwright.ops.creation import Iota, iota
from shardwright.ops.elementwise import cast, widen
from shardwright.ops.lowering import FALLBACK, Lowered, Operand, aten, lowers
from shardwright.ops.views import Reshape, along, broadcast, full, permute, reshape, take_slice


def _names(type_: Type, dim: int, name: str) -> tuple[Type, list[Hashable]]:
    return type_, [name if other == dim else other for other in range(len(type_.shape))]


@dataclass(frozen=True)
class Gather(Op):
    """`result[i, j] = table[i, indices[i, j]]` for `dim` 1. The other dimensions broadcast."""

    kind = Kind.ELEMENT
    exact = True
    dim: int

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        named = [_names(operands[0], self.dim, "table"), _names(operands[1], self.dim, "picks")]
        return Signature.of(named, [_names(results[0], self.dim, "picks")], lookup=(1, "table"), linear=[{0}])

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        table, indices = operands
        return torch.take_along_dim(table, indices.clamp(min=0), self.dim).masked_fill(indices < 0, 0)

    def element(self, node: Node, index: Sequence[Index], body: Body) -> Hashable:
        table, indices = node.operands
        position = body.read(indices, self.operand_indices(node, index)[1])
        found = body.read(table, self.operand_indices(node, index, Lookup(position, table.shape[self.dim]))[0])
        present = body.apply(e.ge, [position, body.read(literal(0, torch.int64), [])], torch.bool)
        return body.apply(e.where, [present, found, body.read(literal(0, table.dtype), [])], table.dtype)


@dataclass(frozen=True)
class ScatterSum(Op):
    """The transpose of `Gather`: adds each element of the source to the place in a table of zeros that it names."""

    is_asynchronous = True
    dim: int

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        named = [_names(operand, self.dim, "picks") for operand in operands]
        return Signature.of(named, [_names(results[0], self.dim, "table")], lookup=(1, "table"), linear=[{0}])

    def flops(self, node: Node) -> float:
        return node.operands[0].type.numel

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        table = torch.empty(types[0].shape, dtype=types[0].dtype, device=device)
        self.evaluate_into(operands, [table])
        return table

    def evaluate_into(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        (source, indices), table = operands, results[0].zero_()
        source, indices = source.masked_fill(indices < 0, 0), indices.clamp(min=0)
        if indices.numel() == indices.shape[self.dim] == source.shape[self.dim]:
            table.index_add_(self.dim, indices.flatten(), source)
        else:
            table.scatter_add_(self.dim, indices.expand(source.shape), source)


def gather(table: Value, dim: int, indices: Value) -> Value:
    sizes = enumerate(zip(table.shape, indices.shape, strict=True))
    shape = tuple(picks if other == dim or size == 1 else size for other, (size, picks) in sizes)
    return Gather(dim)(Type(shape, table.dtype), table, cast(indices, torch.int64))


def scatter_sum(source: Value, dim: int, indices: Value, size: int) -> Value:
    shape = (*source.shape[:dim], size, *source.shape[dim + 1 :])
    return ScatterSum(dim)(Type(shape, source.dtype), source, cast(indices, torch.int64))


def _cropped(x: Value, shape: Sequence[int], except_dim: int | None = None) -> Value:
    for dim, size in enumerate(shape):
        x = x if dim == except_dim else take_slice(x, dim, 0, size)
    return x


@lowers(aten.embedding)
def _embedding(out: Type, weight: Value, indices: Value, *_: object) -> Value:
    return reshape(gather(weight, 0, along(check_indices(indices, weight.shape[0]), 0, weight.rank)), out.shape)


@lowers(aten.embedding_dense_backward)
def _embedding_backward(
    out: Type, gradient: Value, indices: Value, size: int, padding: int, by_frequency: bool
) -> Lowered:
    if by_frequency:
        return FALLBACK
    indices = along(check_indices(indices, size), 0, 2)
    indices = e.where(e.eq(indices, padding), -1, indices) if padding >= 0 else indices
    return scatter_sum(reshape(widen(gradient), (indices.type.numel, out.shape[1])), 0, indices, size)


@lowers(aten.index_select.default)
def _index_select(out: Type, x: Value, dim: int, indices: Value) -> Lowered:
    if x.rank == 0:
        return FALLBACK
    return gather(x, dim % x.rank, along(check_indices(indices, x.shape[dim]), dim % x.rank, x.rank))


@lowers(aten.gather.default)
def _gather(out: Type, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Lowered:
    if x.rank == 0 or indices.rank == 0:
        return FALLBACK
    return gather(_cropped(x, indices.shape, dim % x.rank), dim % x.rank, check_indices(indices, x.shape[dim]))


@lowers(aten.scatter_add.default)
def _scatter_add(out: Type, x: Value, dim: int, indices: Value, source: Value) -> Lowered:
    if not x.rank == indices.rank == source.rank > 0 or x.dtype == torch.bool:
        return FALLBACK
    size = x.shape[dim]
    added = scatter_sum(_cropped(widen(source), indices.shape), dim % x.rank, check_indices(indices, size), size)
    return e.add(widen(x), added) if added.shape == x.shape else FALLBACK


def _scatter(overload: object, out: Type, x: Value, dim: int, indices: Value, *args: object, **kwargs: object) -> Value:
    """Runs PyTorch's kernel. That sees only a shard, so the indices are checked first, on every rank."""
    indices = check_indices(indices, x.shape[dim] if x.rank else 1)
    return library.call(overload, [x, dim, indices, *args], kwargs, [out]).result


for _overload in (aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce):
    lowers(_overload)(functools.partial(_scatter, _overload))
lowers(aten.scatter_reduce.two)(functools.partial(_scatter, aten.scatter_reduce.two))


@lowers(aten.index_add.default)
def _index_add(out: Type, x: Value, dim: int, indices: Value, source: Value, alpha: Operand = 1) -> Lowered:
    if x.rank == 0 or source.rank == 0 or x.dtype == torch.bool:
        return FALLBACK
    dim, source = dim % x.rank, widen(source)
    indices = along(check_indices(indices, x.shape[dim]), dim, x.rank)
    return e.add(widen(x), scatter_sum(e.mul(source, cast(alpha, source.dtype)), dim, indices, x.shape[dim]))


def _scatter_last_wins(x: Value, dim: int, indices: Value, source: Value) -> Value:
    """`x` with the source's slices at `indices`. If a place is named twice, the last one counts.

    Only the indices are scattered. Each place then gathers its slice, which can be split and fused.
    """
    count, no_writer = indices.type.numel, full((x.shape[dim],), -1, torch.int64)
    arguments = [no_writer, 0, reshape(cast(indices, torch.int64), (count,)), iota(count), "amax"]
    writers = along(library.call(aten.scatter_reduce.two, arguments, {}, [no_writer.type]).result, dim, x.rank)
    source = cast(source, x.dtype)
    return e.where(e.ge(writers, 0), gather(source, dim, writers) if source.rank else source, x)


@lowers(aten.index_copy.default, aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_copy(out: Type, x: Value, dim: int, indices: Value, source: Operand) -> Lowered:
    source = cast(source, x.dtype)
    if x.rank == 0 or indices.type.numel == 0:
        return FALLBACK
    size, dim = x.shape[dim], dim % x.rank
    indices = check_indices(indices, size, negative=source.rank == 0)  # Only a fill counts from the end.
    return _scatter_last_wins(x, dim, e.where(e.lt(indices, 0), e.add(indices, size), indices), source)


def _adjacent_indices(indices: Sequence[Value | None]) -> dict[int, Value] | None:
    """The indices by their dimensions, if those are adjacent and none is a mask."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in given.values())
    return None if has_mask or max(given) - min(given) + 1 != len(given) else given


def _merge_indexed(x: Value, given: Mapping[int, Value]) -> tuple[Value, int, Value]:
    """Turns indexing of adjacent dimensions into that of one. Returns the table, the dimension and the indices."""
    first, last = min(given), max(given)
    sizes = x.shape[first : last + 1]
    flat = literal(0, torch.int64)
    for index, size, stride in zip(given.values(), sizes, dense_strides(sizes), strict=True):
        index = cast(check_indices(index, size, negative=True), torch.int64)
        flat = e.add(flat, e.mul(e.where(e.lt(index, 0), e.add(index, size), index), stride))
    return reshape(x, (*x.shape[:first], math.prod(sizes), *x.shape[last + 1 :])), first, flat


def _is_arange(x: Value) -> bool:
    """Whether the elements are 0, 1, 2 and so on."""
    node = x.node
    if node is None or isinstance(node.op, Iota):
        return node is not None
    if isinstance(node.op, Reshape):
        return _is_arange(node.operands[0])
    return (
        node.op in (e.add, e.mul) and _number(node.operands[1]) == (node.op == e.mul) and _is_arange(node.operands[0])
    )


def _number(x: Value) -> Number | None:
    """What a literal is, or a product of literals, as PyTorch's `add` scales its second operand."""
    if x.node is None or x.node.op != e.mul:
        return x.number
    left, right = map(_number, x.node.operands)
    return None if left is None or right is None else left * right


def _index_along_arange(x: Value, given: Mapping[int, Value]) -> Value | None:
    """In `logits[arange(n), labels]`, the rows are not looked up: they are the result's own, and can stay split."""
    first, last, rank = min(given), max(given), max(index.rank for index in given.values())
    shapes = {dim: (1,) * (rank - index.rank) + index.shape for dim, index in given.items()}
    own: dict[int, int] = {}  # For a dimension of the indices, the dimension of `x` that it runs through.
    for dim, index in given.items():
        if index.type.numel == x.shape[dim] not in (0, 1) and x.shape[dim] in shapes[dim] and _is_arange(index):
            own.setdefault(shapes[dim].index(x.shape[dim]), dim)
    if not own:
        return None
    others = [dim for dim in given if dim not in own.values()]
    order = [*range(first), *(own[axis] for axis in sorted(own)), *others, *range(last + 1, x.rank)]
    spread = [x.shape[own[axis]] if axis in own else 1 for axis in range(rank)]
    table = reshape(permute(x, order), (*x.shape[:first], *spread, *(x.shape[d] for d in others), *x.shape[last + 1 :]))
    if not others:
        return table
    table, dim, flat = _merge_indexed(table, {first + rank + n: given[other] for n, other in enumerate(others)})
    return gather(table, dim, reshape(flat, (1,) * (dim - flat.rank) + flat.shape + (1,) * (table.rank - dim)))


@lowers(aten.index.Tensor)
def _index(out: Type, x: Value, indices: Sequence[Value | None]) -> Lowered:
    given = _adjacent_indices(indices)
    if given is None:
        return FALLBACK
    if (along_arange := _index_along_arange(x, given)) is not None:
        return reshape(along_arange, out.shape)
    table, dim, flat = _merge_indexed(x, given)
    return reshape(gather(table, dim, along(flat, dim, table.rank)), out.shape)


@lowers(aten.index_put, aten._index_put_impl)
def _index_put(
    out: Type, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool = False, unsafe: bool = False
) -> Lowered:
    mask = indices[0]
    if mask and len(indices) == 1 and mask.dtype == torch.bool and source.type.numel == 1 and not accumulate:
        mask = reshape(mask, mask.shape + (1,) * (x.rank - mask.rank))
        return e.where(mask, reshape(cast(source, x.dtype), ()), x)
    given = None if accumulate and x.dtype == torch.bool else _adjacent_indices(indices)
    if given is None:
        return FALLBACK
    table, dim, flat = _merge_indexed(x, given)
    before, after = table.shape[:dim], table.shape[dim + 1 :]
    if source.rank > len(before + flat.shape + after) or flat.type.numel == 0:
        return FALLBACK
    source = reshape(broadcast(widen(source), before + flat.shape + after), (*before, flat.type.numel, *after))
    if not accumulate:
        return reshape(_scatter_last_wins(table, dim, flat, source), x.shape)
    added = scatter_sum(source, dim, along(flat, dim, table.rank), table.shape[dim])
    return e.add(widen(x), reshape(added, x.shape))

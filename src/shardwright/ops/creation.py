"""Factories (constants and ranges), and the lowerings of concatenation, padding and triangular masks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from shardwright.ir import Body, Index, Kind, Node, Op, Signature, Type, Value
from shardwright.ir.sizes import is_known_at_most
from shardwright.ops import elementwise as e
from shardwright.ops.elementwise import cast
from shardwright.ops.lowering import FALLBACK, Lowered, Operand, aten, lowers
from shardwright.ops.views import along, broadcast, concatenate, full, reshape, take_slice


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on. It is never split, only sliced, so a shard of it holds global positions."""

    kind = Kind.ELEMENT
    exact = True

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return Signature.opaque(operands, results)

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        return torch.arange(types[0].numel, device=device)

    def element(self, node: Node, index: Sequence[Index], body: Body) -> Hashable:
        return body.position(index[0])


def iota(size: int) -> Value:
    return Iota()(Type((size,), torch.int64))


def positions(shape: Sequence[int], dim: int) -> Value:
    """Each element's position along `dim`, ready to broadcast to `shape`."""
    return along(iota(shape[dim]), dim % len(shape), len(shape))


def _cropped(width: int) -> int:
    return -width if is_known_at_most(width, 0) or width < 0 else 0


def pad(x: Value, dim: int, before: int, after: int, filler: Operand = 0) -> Value:
    """Pads one dimension with `filler`. A negative amount crops."""
    start, end = map(_cropped, (before, after))
    x = take_slice(x, dim, start, x.shape[dim] - start - end)
    margins = [
        broadcast(cast(filler, x.dtype), (*x.shape[:dim], width, *x.shape[dim + 1 :]))
        for width in (before + start, after + end)
    ]
    return concatenate([margins[0], x, margins[1]], dim)


@lowers(
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor),
    *(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten.empty_permuted),
)
def _zeros(out: Type, *_: object, **__: object) -> Value:
    return full(out.shape, 0, out.dtype)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def _ones(out: Type, *_: object, **__: object) -> Value:
    return full(out.shape, 1, out.dtype)


@lowers(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
def _full(out: Type, *args: Operand, **_: object) -> Value:
    return broadcast(cast(args[-1], out.dtype), out.shape)


@lowers(aten.arange)
def _arange(out: Type, *bounds: Operand, **_: object) -> Value:
    dtype = torch.float64 if out.dtype.is_floating_point else torch.int64
    steps = e.mul(cast(iota(out.numel), dtype), cast(bounds[2] if len(bounds) > 2 else 1, dtype))
    return e.add(steps, cast(bounds[0], dtype)) if len(bounds) > 1 and bounds[0] != 0 else steps


@lowers(aten.cat.default)
def _cat(out: Type, parts: Sequence[Value], dim: int = 0) -> Value:
    return concatenate([cast(part, out.dtype) for part in parts if part.type.numel], dim % len(out.shape))


@lowers(aten.stack.default)
def _stack(out: Type, parts: Sequence[Value], dim: int = 0) -> Value:
    dim %= len(out.shape)
    return _cat(out, [reshape(part, (*part.shape[:dim], 1, *part.shape[dim:])) for part in parts], dim)


@lowers(aten.constant_pad_nd)
def _constant_pad(out: Type, x: Value, widths: Sequence[int], filler: Operand = 0) -> Lowered:
    pairs = {x.rank - 1 - pair: widths[2 * pair : 2 * pair + 2] for pair in range(len(widths) // 2)}
    if any(sum(map(_cropped, pair)) > x.shape[dim] for dim, pair in pairs.items()):
        return FALLBACK
    for dim, (before, after) in pairs.items():
        x = pad(x, dim, before, after, filler)
    return x


@lowers(aten.tril)
def _tril(out: Type, x: Value, diagonal: int = 0) -> Value:
    return e.where(e.le(e.sub(positions(x.shape, -1), positions(x.shape, -2)), diagonal), x, 0)


@lowers(aten.triu)
def _triu(out: Type, x: Value, diagonal: int = 0) -> Value:
    return e.where(e.ge(e.sub(positions(x.shape, -1), positions(x.shape, -2)), diagonal), x, 0)

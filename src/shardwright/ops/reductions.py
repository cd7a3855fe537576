"""Reductions: the one primitive, and the sums, extremes, variances and norms that are made of it."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.ir import Kind, Node, Op, Signature, Type, Value
from shardwright.ops import elementwise as e
from shardwright.ops.checks import CheckTrue
from shardwright.ops.creation import positions
from shardwright.ops.elementwise import cast, opmath_dtype, widen
from shardwright.ops.lowering import FALLBACK, Fallback, Lowered, Operand, aten, lowers
from shardwright.ops.pointwise import raise_to
from shardwright.ops.views import full, reshape

Dims = int | Sequence[int] | None
Pair = tuple[Value, Value] | Fallback


@dataclass(frozen=True)
class Reduce(Op):
    """Reduced dimensions stay, with size one."""

    kind = Kind.REDUCTION
    reduction: str
    dims: tuple[int, ...]

    @property
    def exact(self) -> bool:
        return self.reduction != "sum"

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        if results[0].shape != tuple(1 if dim in self.dims else size for dim, size in enumerate(operands[0].shape)):
            raise ValueError(f"reducing {operands[0]} does not give {results[0]}")
        names = range(len(operands[0].shape))
        linear = [{0}] if self.reduction == "sum" else []
        return Signature.of([(operands[0], names)], [(results[0], names)], reduction=self.reduction, linear=linear)

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        if self.reduction == "sum":
            return operands[0].sum(self.dims, keepdim=True, dtype=types[0].dtype)
        return (torch.amax if self.reduction == "max" else torch.amin)(operands[0], self.dims, keepdim=True)

    def flops(self, node: Node) -> float:
        return node.operands[0].type.numel

    def simplify(self, operands: Sequence[Value], types: Sequence[Type]) -> Value | None:
        return operands[0] if operands[0].type == types[0] else None


def reduce(reduction: str, x: Value, dims: Iterable[int]) -> Value:
    dims = tuple(sorted(dim % x.rank for dim in dims if x.rank and x.shape[dim] != 1))
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    if x.type.numel == 0:
        return full(shape, e.identity(reduction, x.dtype), x.dtype)
    return Reduce(reduction, dims)(Type(shape, x.dtype), x) if dims else x


def reduce_sum(x: Value, dims: Iterable[int]) -> Value:
    return reduce("sum", x, dims)


def _checked(x: Value, valid: Value, message: str) -> Value:
    """`x`, once all of `valid` is seen to hold. Only that one boolean is checked unsplit, so `x` may stay split."""
    all_valid = reshape(reduce("min", valid, range(valid.rank)), ())
    return e.where(CheckTrue(message)(all_valid.type, all_valid), x, 0)


def checked_probabilities(x: Value, message: str) -> Value:
    return _checked(x, e.bitwise_and(e.ge(x, 0), e.le(x, 1)), message)


def count(x: Value, dims: Iterable[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims) if x.rank else 1


def reduce_mean(x: Value, dims: Sequence[int]) -> Value:
    return e.div(reduce_sum(x, dims), count(x, dims))


def moments(x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """The mean, and the sum of squared deviations from it. Two passes, so that a large mean costs no precision."""
    mean = reduce_mean(x, dims)
    return mean, reduce_sum(e.square(e.sub(x, mean)), dims)


def _dims(x: Value, dims: Dims) -> Sequence[int]:
    return [dims] if isinstance(dims, int) else dims or range(x.rank)


def _accumulable(x: Value, dtype: torch.dtype) -> Value:
    return cast(cast(x, dtype), torch.int64 if dtype == torch.bool else opmath_dtype(dtype))


@lowers(aten.sum)
def _sum(out: Type, x: Value, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    return reshape(reduce_sum(_accumulable(x, out.dtype), _dims(x, dims)), out.shape)


@lowers(aten.count_nonzero.dim_IntList, aten.count_nonzero.default)
def _count_nonzero(out: Type, x: Value, dims: Dims = None) -> Value:
    return _sum(out, cast(x, torch.bool), dims)


@lowers(aten.mean)
def _mean(out: Type, x: Value, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    return reshape(reduce_mean(_accumulable(x, out.dtype), _dims(x, dims)), out.shape)


def _register_extreme(reduction: str, logical: object) -> None:
    @lowers(getattr(aten, f"a{reduction}"), getattr(aten, reduction).default)
    def extreme(out: Type, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        return reshape(reduce(reduction, widen(x), _dims(x, dims)), out.shape)

    @lowers(getattr(aten, reduction).dim)
    def with_position(out: Sequence[Type], x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
        x = widen(x) if x.rank else reshape(widen(x), (1,))
        best = reduce(reduction, x, [dim])
        candidates = e.where(e.bitwise_or(e.eq(x, best), e.isnan(x)), positions(x.shape, dim), x.shape[dim])
        return reshape(best, out[0].shape), reshape(reduce("min", candidates, [dim]), out[0].shape)

    @lowers(getattr(aten, f"arg{reduction}"))
    def position(out: Type, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        return with_position([out], x if dim is not None else reshape(x, (x.type.numel,)), dim or 0)[1]

    @lowers(logical)
    def truth(out: Type, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        chosen = _dims(x, dims) if dims != [] else []
        return reshape(reduce(reduction, cast(x, torch.bool), chosen), out.shape)


_register_extreme("max", aten.any)
_register_extreme("min", aten.all)


@lowers(aten.logsumexp.default)
def _logsumexp(out: Type, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    x, dims = _accumulable(x, out.dtype), _dims(x, dims)
    largest = reduce("max", x, dims)
    shift = e.where(e.eq(e.absolute(largest), math.inf), 0, largest)
    return reshape(e.add(e.log(reduce_sum(e.exp(e.sub(x, shift)), dims)), shift), out.shape)


@lowers(aten.var_mean.correction)
def _var_mean(
    out: Sequence[Type], x: Value, dims: Dims = None, correction: Operand | None = None, keepdim: bool = False
) -> Pair:
    if isinstance(correction, Value):
        return FALLBACK
    dims = _dims(x, dims)
    mean, squares = moments(widen(x), dims)
    degrees_of_freedom = e.maximum(
        e.sub(cast(count(x, dims), squares.dtype), 1 if correction is None else correction), 0
    )
    return reshape(e.div(squares, degrees_of_freedom), out[0].shape), reshape(mean, out[0].shape)


@lowers(aten.std_mean.correction)
def _std_mean(out: Sequence[Type], *args: Any, **kwargs: Any) -> Pair:
    both = _var_mean(out, *args, **kwargs)
    return both if both is FALLBACK else (e.sqrt(both[0]), both[1])


def _without_mean(lowering: Callable[..., Pair], out: Type, *args: object, **kwargs: object) -> Lowered:
    both = lowering([out], *args, **kwargs)
    return both if both is FALLBACK else both[0]


lowers(aten.var.correction)(functools.partial(_without_mean, _var_mean))
lowers(aten.std.correction)(functools.partial(_without_mean, _std_mean))


@lowers(aten.linalg_vector_norm)
def _norm(
    out: Type, x: Value, order: Operand = 2, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Lowered:
    if isinstance(order, Value) or x.type.numel == 0:
        return FALLBACK
    x, dims = _accumulable(x, out.dtype), _dims(x, dims)
    if math.isinf(order):
        norm = reduce("max" if order > 0 else "min", e.absolute(x), dims)
    elif order == 0:
        norm = reduce_sum(cast(e.ne(x, 0), x.dtype), dims)
    else:
        powers = raise_to(x if order == 2 else e.absolute(x), cast(order, x.dtype))
        norm = raise_to(reduce_sum(powers, dims), cast(1 / order, x.dtype))
    return reshape(norm, out.shape)

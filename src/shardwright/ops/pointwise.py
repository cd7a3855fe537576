"""Lowerings of PyTorch's pointwise arithmetic, with its rules of type promotion."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwright.ir import Type, Value
from shardwright.ops import elementwise as e
from shardwright.ops.checks import check_divisor
from shardwright.ops.elementwise import cast, where, working
from shardwright.ops.lowering import F, Operand, aten, lowers
from shardwright.ops.views import broadcast


def pointwise(*ops: Any) -> Callable[[F], F]:
    """Registers a formula whose operands, numbers included, are first cast to the result's working dtype."""

    def register(formula: F) -> F:
        def lowering(out: Type, *args: Any, **kwargs: Any) -> Any:
            def prepare(argument: Any) -> Any:
                # A scalar is not narrowed on the way: a loss scale of 65536 would overflow float16.
                if isinstance(argument, Value) and argument.rank:
                    argument = cast(argument, out.dtype)
                return cast(argument, working(out.dtype)) if isinstance(argument, Operand) else argument

            result = formula(*map(prepare, args), **{name: prepare(value) for name, value in kwargs.items()})
            return result if result is NotImplemented else broadcast(result, out.shape)

        lowers(*ops)(lowering)
        return formula

    return register


def promoted(x: Operand, y: Operand) -> torch.dtype:
    def category(operand: Operand) -> tuple[torch.dtype, int] | type:
        if not isinstance(operand, Value):
            return type(operand)
        if operand.weak:
            return float if operand.dtype.is_floating_point else int
        return operand.dtype, min(operand.rank, 1)

    return _result_type(category(x), category(y), torch.get_default_dtype())


@functools.cache
def _result_type(x: Any, y: Any, default: torch.dtype) -> torch.dtype:
    samples = [kind(1) if isinstance(kind, type) else torch.ones((1,) * kind[1], dtype=kind[0]) for kind in (x, y)]
    return torch.result_type(*samples)


def _compare(comparison: e.Elementwise, out: Type, x: Operand, y: Operand) -> Value:
    dtype = promoted(x, y)
    return comparison(e.widen(cast(x, dtype)), e.widen(cast(y, dtype)))


def _logical(operation: e.Elementwise, out: Type, x: Value, y: Operand = True) -> Value:
    return operation(cast(x, torch.bool), cast(y, torch.bool))


def _round_with(rounding: e.Elementwise, x: Value) -> Value:
    return rounding(x) if x.dtype.is_floating_point else x


for _op in (
    *(e.neg, e.absolute, e.sqrt, e.exp, e.exp2, e.expm1, e.log, e.log2, e.log10, e.log1p, e.sin, e.cos, e.tan),
    *(e.asin, e.acos, e.atan, e.atan2, e.sinh, e.cosh, e.tanh, e.asinh, e.acosh, e.atanh, e.sigmoid, e.erf, e.erfc),
    *(e.lgamma, e.mul, e.maximum, e.minimum),
):
    pointwise(getattr(aten, _op.name))(_op)
for _op in (e.eq, e.ne, e.lt, e.le, e.gt, e.ge):
    lowers(getattr(aten, _op.name))(functools.partial(_compare, _op))
for _op in (e.bitwise_and, e.bitwise_or, e.bitwise_xor):
    pointwise(getattr(aten, f"bitwise_{_op.name}"))(_op)
    lowers(getattr(aten, f"logical_{_op.name}"))(functools.partial(_logical, _op))
for _op in (e.floor, e.ceil, e.trunc, e.nearest):
    pointwise(getattr(aten, _op.name).default)(functools.partial(_round_with, _op))
lowers(aten.logical_not)(functools.partial(_logical, e.bitwise_xor))
pointwise(aten.bitwise_left_shift, aten.__lshift__)(e.shift_left)
pointwise(aten.bitwise_right_shift, aten.__rshift__)(e.shift_right)
pointwise(aten.rsqrt)(e.rsqrt)
pointwise(aten.clamp_min)(e.maximum)
pointwise(aten.clamp_max)(e.minimum)


def _scaled(x: Value, factor: Value | None) -> Value:
    return x if factor is None else e.mul(x, factor)


@pointwise(aten.add)
def _add(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return e.add(x, _scaled(y, alpha))


@pointwise(aten.sub)
def _sub(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return e.sub(x, _scaled(y, alpha))


@pointwise(aten.rsub)
def _rsub(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return e.sub(y, _scaled(x, alpha))


@pointwise(aten.addcmul)
def _addcmul(x: Value, y: Value, z: Value, value: Value | None = None) -> Value:
    return e.add(x, e.mul(_scaled(y, value), z))


@pointwise(aten.addcdiv)
def _addcdiv(x: Value, y: Value, z: Value, value: Value | None = None) -> Value:
    return e.add(x, e.div(_scaled(y, value), z))


@pointwise(aten.lerp)
def _lerp(start: Value, end: Value, weight: Value) -> Value:
    """Steps from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    near = e.lt(e.absolute(weight), 0.5)
    return e.add(where(near, start, end), e.mul(where(near, weight, e.sub(weight, 1)), e.sub(end, start)))


@pointwise(aten.reciprocal)
def _reciprocal(x: Value) -> Value:
    return e.div(1, x)


@pointwise(aten.fmod)
def _fmod(x: Value, y: Value) -> Value:
    return e.fmod(x, y) if x.dtype.is_floating_point else e.sub(x, e.mul(e.quotient(x, check_divisor(y)), y))


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Whether truncating division, which left `rest`, ended above the floor."""
    return e.bitwise_and(e.ne(rest, 0), e.ne(e.lt(rest, 0), e.lt(divisor, 0)))


@pointwise(aten.remainder)
def _remainder(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    return where(_overshoots(rest, y), e.add(rest, y), rest)


@pointwise(aten.div)
def _div(x: Value, y: Value, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return e.div(x, y)
    if x.dtype.is_floating_point:
        return NotImplemented
    truncated = e.quotient(x, check_divisor(y))
    return truncated if rounding_mode == "trunc" else e.sub(truncated, cast(_overshoots(_fmod(x, y), y), x.dtype))


@pointwise(aten.floor_divide)
def _floor_divide(x: Value, y: Value) -> Any:
    return _div(x, y, "floor")


@pointwise(aten.pow)
def raise_to(x: Value, exponent: Value) -> Any:
    products: dict[Any, Callable[[], Value]] = {
        1: lambda: x,
        2: lambda: e.square(x),
        3: lambda: e.mul(e.square(x), x),
    }
    if x.dtype.is_floating_point:
        products |= {0.5: lambda: e.sqrt(x), -0.5: lambda: e.rsqrt(x), -1: lambda: e.div(1, x)}
        products[-2] = lambda: e.div(1, e.square(x))
    if exponent.number in products:
        return products[exponent.number]()
    return e.power(x, exponent) if x.dtype.is_floating_point else NotImplemented


@pointwise(aten.clamp)
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else e.maximum(x, min)
    return x if max is None else e.minimum(x, max)


@pointwise(aten.sign, aten.sgn)
def _sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else e.sub(cast(e.gt(x, 0), x.dtype), cast(e.lt(x, 0), x.dtype))


@pointwise(aten.bitwise_not)
def _bitwise_not(x: Value) -> Value:
    return e.bitwise_xor(x, -1)


@lowers(aten.isnan)
def _isnan(out: Type, x: Value) -> Value:
    return e.isnan(e.widen(x))


@lowers(aten.isinf)
def _isinf(out: Type, x: Value) -> Value:
    return e.eq(e.absolute(e.widen(x)), math.inf) if x.dtype.is_floating_point else e.isnan(x)


@lowers(aten.where.self)
def _where(out: Type, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return where(cast(condition, torch.bool), cast(chosen, out.dtype), cast(otherwise, out.dtype))


@lowers(aten.masked_fill)
def _masked_fill(out: Type, x: Value, mask: Value, number: Operand) -> Value:
    return _where(out, mask, number, x)


@lowers(aten._to_copy)
def _to_copy(out: Type, x: Value, **_: Any) -> Value:
    return cast(x, out.dtype)


@lowers(aten.copy, aten.fill)
def _copy(out: Type, target: Value, source: Operand, non_blocking: bool = False) -> Value:
    return broadcast(cast(source, out.dtype), out.shape)


def scaled_sum(terms: Sequence[tuple[Value, Operand]]) -> Value:
    """The sum of each value times its weight. A weight of zero leaves its value out, NaNs and all."""
    scaled = [e.mul(e.widen(x), cast(weight, working(x.dtype))) for x, weight in terms if weight != 0]
    return functools.reduce(e.add, scaled) if scaled else cast(0, terms[0][0].dtype)

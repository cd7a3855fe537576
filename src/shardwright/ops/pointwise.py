"""Lowerings of PyTorch's pointwise arithmetic and activation functions, with its rules of type promotion."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwright.ir import Type, Value
from shardwright.ops import elementwise as e
from shardwright.ops.checks import check_divisor
from shardwright.ops.elementwise import add, cast, mul, opmath_dtype, square, sub, where
from shardwright.ops.lowering import FALLBACK, F, Lowered, Operand, aten, lowers
from shardwright.ops.views import broadcast

_GELU_CUBIC = 0.044715
_GELU_SLOPE = math.sqrt(2 / math.pi)


def pointwise(*ops: Any) -> Callable[[F], F]:
    """Registers a formula whose operands, numbers included, are first cast to the result's working dtype."""

    def register(formula: F) -> F:
        def lowering(out: Type, *args: object, **kwargs: object) -> Lowered:
            def prepare(argument: object) -> object:
                # A scalar is not narrowed on the way: a loss scale of 65536 would overflow float16.
                if isinstance(argument, Value) and argument.rank:
                    argument = cast(argument, out.dtype)
                return cast(argument, opmath_dtype(out.dtype)) if isinstance(argument, Operand) else argument

            result = formula(*map(prepare, args), **{name: prepare(value) for name, value in kwargs.items()})
            return result if result is FALLBACK else broadcast(result, out.shape)

        lowers(*ops)(lowering)
        return formula

    return register


_Category = tuple[torch.dtype, int] | type
"""All that type promotion looks at: a tensor's dtype and whether it has dimensions, or a number's type."""


def _promoted_dtype(x: Operand, y: Operand) -> torch.dtype:
    def category(operand: Operand) -> _Category:
        if not isinstance(operand, Value):
            return type(operand)
        if operand.weak:
            return float if operand.dtype.is_floating_point else int
        return operand.dtype, min(operand.rank, 1)

    return _result_type(category(x), category(y), torch.get_default_dtype())


@functools.cache
def _result_type(x: _Category, y: _Category, default: torch.dtype) -> torch.dtype:
    samples = [kind(1) if isinstance(kind, type) else torch.ones((1,) * kind[1], dtype=kind[0]) for kind in (x, y)]
    return torch.result_type(*samples)


def _compare(comparison: e.Elementwise, out: Type, x: Operand, y: Operand) -> Value:
    dtype = _promoted_dtype(x, y)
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
    return x if factor is None else mul(x, factor)


@pointwise(aten.add)
def _add(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return add(x, _scaled(y, alpha))


@pointwise(aten.sub)
def _sub(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return sub(x, _scaled(y, alpha))


@pointwise(aten.rsub)
def _rsub(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return sub(y, _scaled(x, alpha))


@pointwise(aten.addcmul)
def _addcmul(x: Value, y: Value, z: Value, value: Value | None = None) -> Value:
    return add(x, mul(_scaled(y, value), z))


@pointwise(aten.addcdiv)
def _addcdiv(x: Value, y: Value, z: Value, value: Value | None = None) -> Value:
    return add(x, e.div(_scaled(y, value), z))


@pointwise(aten.lerp)
def _lerp(start: Value, end: Value, weight: Value) -> Value:
    """Steps from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    near = e.lt(e.absolute(weight), 0.5)
    return add(where(near, start, end), mul(where(near, weight, sub(weight, 1)), sub(end, start)))


@pointwise(aten.reciprocal)
def _reciprocal(x: Value) -> Value:
    return e.div(1, x)


@pointwise(aten.fmod)
def _fmod(x: Value, y: Value) -> Value:
    return e.fmod(x, y) if x.dtype.is_floating_point else sub(x, mul(e.quotient(x, check_divisor(y)), y))


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Whether truncating division, which left `rest`, ended above the floor."""
    return e.bitwise_and(e.ne(rest, 0), e.ne(e.lt(rest, 0), e.lt(divisor, 0)))


@pointwise(aten.remainder)
def _remainder(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    return where(_overshoots(rest, y), add(rest, y), rest)


@pointwise(aten.div)
def _div(x: Value, y: Value, rounding_mode: str | None = None) -> Lowered:
    if rounding_mode is None:
        return e.div(x, y)
    if x.dtype.is_floating_point:
        return FALLBACK
    truncated = e.quotient(x, check_divisor(y))
    return truncated if rounding_mode == "trunc" else sub(truncated, cast(_overshoots(_fmod(x, y), y), x.dtype))


@pointwise(aten.floor_divide)
def _floor_divide(x: Value, y: Value) -> Lowered:
    return _div(x, y, "floor")


@pointwise(aten.pow)
def _pow(x: Value, exponent: Value) -> Lowered:
    return raise_to(x, exponent) if x.dtype.is_floating_point or exponent.number in (1, 2, 3) else FALLBACK


def raise_to(x: Value, exponent: Value) -> Value:
    """A common constant exponent becomes products, a square root or a reciprocal."""
    special: dict[float | None, Callable[[], Value]] = {
        1: lambda: x,
        2: lambda: square(x),
        3: lambda: mul(square(x), x),
        0.5: lambda: e.sqrt(x),
        -0.5: lambda: e.rsqrt(x),
        -1: lambda: e.div(1, x),
        -2: lambda: e.div(1, square(x)),
    }
    return special[exponent.number]() if exponent.number in special else e.power(x, exponent)


@pointwise(aten.clamp)
def _clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else e.maximum(x, min)
    return x if max is None else e.minimum(x, max)


@pointwise(aten.sign, aten.sgn)
def _sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else sub(cast(e.gt(x, 0), x.dtype), cast(e.lt(x, 0), x.dtype))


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
def _to_copy(out: Type, x: Value, **_: object) -> Value:
    return cast(x, out.dtype)


@lowers(aten.copy, aten.fill)
def _copy(out: Type, target: Value, source: Operand, non_blocking: bool = False) -> Value:
    return broadcast(cast(source, out.dtype), out.shape)


def scaled_sum(terms: Sequence[tuple[Value, Operand]]) -> Value:
    """The sum of each value times its weight. A weight of zero leaves its value out, NaNs and all."""
    scaled = [mul(e.widen(x), cast(weight, opmath_dtype(x.dtype))) for x, weight in terms if weight != 0]
    return functools.reduce(e.add, scaled) if scaled else cast(0, terms[0][0].dtype)


@pointwise(aten.relu)
def _relu(x: Value) -> Value:
    return e.maximum(x, 0)


@pointwise(aten.threshold_backward)
def _threshold_backward(gradient: Value, x: Value, threshold: Value) -> Value:
    return where(e.le(x, threshold), 0, gradient)


@pointwise(aten.leaky_relu)
def _leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return where(e.gt(x, 0), x, mul(x, slope))


@pointwise(aten.hardtanh)
def _hardtanh(x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return _clamp(x, low, high)


@pointwise(aten.elu)
def _elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return mul(where(e.gt(x, 0), x, mul(e.expm1(mul(x, input_scale)), alpha)), scale)


@pointwise(aten.hardsigmoid_backward)
def _hardsigmoid_backward(gradient: Value, x: Value) -> Value:
    """PyTorch's slope is rounded to float32, whatever the dtype."""
    return where(e.lt(e.absolute(x), 3), mul(gradient, cast(cast(1 / 6, torch.float32), x.dtype)), 0)


@lowers(aten.hardshrink_backward)
def _hardshrink_backward(out: Type, gradient: Value, x: Value, threshold: Operand) -> Value:
    """Both shrinks round the threshold to the input's dtype. A NaN gets its gradient in this one only."""
    return where(e.le(e.absolute(e.widen(x)), e.widen(cast(threshold, x.dtype))), 0, e.widen(gradient))


@lowers(aten.softshrink_backward)
def _softshrink_backward(out: Type, gradient: Value, x: Value, threshold: Operand) -> Value:
    return where(e.gt(e.absolute(e.widen(x)), e.widen(cast(threshold, x.dtype))), e.widen(gradient), 0)


@pointwise(aten.tanh_backward)
def _tanh_backward(gradient: Value, y: Value) -> Value:
    return mul(gradient, sub(1, square(y)))


@pointwise(aten.sigmoid_backward)
def _sigmoid_backward(gradient: Value, y: Value) -> Value:
    return mul(mul(gradient, sub(1, y)), y)


@pointwise(aten.silu)
def _silu(x: Value) -> Value:
    return mul(x, e.sigmoid(x))


@pointwise(aten.silu_backward)
def _silu_backward(gradient: Value, x: Value) -> Value:
    gate = e.sigmoid(x)
    return mul(mul(gradient, gate), add(1, mul(x, sub(1, gate))))


def _gelu_gate(x: Value, approximate: str) -> Value:
    """Twice the normal distribution function, less one."""
    if approximate == "tanh":
        return e.tanh(mul(add(x, mul(mul(square(x), x), _GELU_CUBIC)), _GELU_SLOPE))
    return e.erf(mul(x, math.sqrt(0.5)))


@pointwise(aten.gelu)
def _gelu(x: Value, approximate: str = "none") -> Value:
    return mul(mul(x, 0.5), add(_gelu_gate(x, approximate), 1))


@pointwise(aten.gelu_backward)
def _gelu_backward(gradient: Value, x: Value, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        density = mul(mul(sub(1, square(gate)), add(mul(square(x), 3 * _GELU_CUBIC), 1)), _GELU_SLOPE / 2)
    else:
        density = mul(e.exp(mul(square(x), -0.5)), _GELU_SLOPE / 2)
    return mul(gradient, add(mul(add(gate, 1), 0.5), mul(x, density)))

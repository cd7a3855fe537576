"""Lowerings of the common activation functions and their derivatives."""

import math

import torch

from shardwright.ir import Type, Value
from shardwright.ops import elementwise as e
from shardwright.ops.elementwise import add, mul, square, sub, where
from shardwright.ops.lowering import Operand, aten, lowers
from shardwright.ops.pointwise import clamp, pointwise

_CUBIC = 0.044715
_SLOPE = math.sqrt(2 / math.pi)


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
    return clamp(x, low, high)


@pointwise(aten.elu)
def _elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return mul(where(e.gt(x, 0), x, mul(e.expm1(mul(x, input_scale)), alpha)), scale)


@pointwise(aten.hardsigmoid_backward)
def _hardsigmoid_backward(gradient: Value, x: Value) -> Value:
    """PyTorch's slope is rounded to float32, whatever the dtype."""
    return where(e.lt(e.absolute(x), 3), mul(gradient, e.cast(e.cast(1 / 6, torch.float32), x.dtype)), 0)


@lowers(aten.hardshrink_backward)
def _hardshrink_backward(out: Type, gradient: Value, x: Value, threshold: Operand) -> Value:
    """Both shrinks round the threshold to the input's dtype. A NaN gets its gradient in this one only."""
    return where(e.le(e.absolute(e.widen(x)), e.widen(e.cast(threshold, x.dtype))), 0, e.widen(gradient))


@lowers(aten.softshrink_backward)
def _softshrink_backward(out: Type, gradient: Value, x: Value, threshold: Operand) -> Value:
    return where(e.gt(e.absolute(e.widen(x)), e.widen(e.cast(threshold, x.dtype))), e.widen(gradient), 0)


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
        return e.tanh(mul(add(x, mul(mul(square(x), x), _CUBIC)), _SLOPE))
    return e.erf(mul(x, math.sqrt(0.5)))


@pointwise(aten.gelu)
def _gelu(x: Value, approximate: str = "none") -> Value:
    return mul(mul(x, 0.5), add(_gelu_gate(x, approximate), 1))


@pointwise(aten.gelu_backward)
def _gelu_backward(gradient: Value, x: Value, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        density = mul(mul(sub(1, square(gate)), add(mul(square(x), 3 * _CUBIC), 1)), _SLOPE / 2)
    else:
        density = mul(e.exp(mul(square(x), -0.5)), _SLOPE / 2)
    return mul(gradient, add(mul(add(gate, 1), 0.5), mul(x, density)))

"""Softmax and the layer, RMS, batch and group norms, forward and backward, as reductions and arithmetic.

Since their statistics are ordinary reductions, they come out global however the tensor is split.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardwright.ir import Type, Value
from shardwright.ops import elementwise as e
from shardwright.ops.elementwise import add, cast, mul, sub, widen
from shardwright.ops.lowering import Updating, aten, lowers
from shardwright.ops.reductions import count, mean, moments, reduce, total
from shardwright.ops.views import along, full, reshape

Types = Sequence[Any]
"""The type of each result, or None for a gradient that was not asked for."""


def softmax_parts(x: Value, dim: int, masked: bool = False) -> tuple[Value, Value, Value]:
    """The peak, the exponentials relative to it, and their sum. With `masked`, a row of -inf has zeros and sum one."""
    peak = reduce("max", x, [dim])
    if not masked:
        weights = e.exp(sub(x, peak))
        return peak, weights, total(weights, [dim])
    empty = e.eq(peak, -math.inf)
    peak = e.where(empty, 0, peak)
    weights = e.exp(sub(x, peak))
    return peak, weights, e.where(empty, 1, total(weights, [dim]))


@lowers(aten._softmax)
def _softmax(out: Type, x: Value, dim: int, half_to_float: bool = False, masked: bool = False) -> Value:
    _, weights, weight = softmax_parts(widen(cast(x, out.dtype)), dim, masked)
    return mul(weights, e.div(1, weight))


@lowers(aten._safe_softmax)
def _safe_softmax(out: Type, x: Value, dim: int, dtype: Any = None) -> Value:
    return _softmax(out, x, dim, masked=True)


@lowers(aten._log_softmax)
def _log_softmax(out: Type, x: Value, dim: int, half_to_float: bool) -> Value:
    peak, _, weight = softmax_parts(widen(x), dim)
    return sub(sub(widen(x), peak), e.log(weight))


@lowers(aten._softmax_backward_data)
def _softmax_backward(out: Type, gradient: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    gradient, y = widen(gradient), widen(y)
    return mul(y, sub(gradient, total(mul(gradient, y), [dim])))


@lowers(aten._log_softmax_backward_data)
def _log_softmax_backward(out: Type, gradient: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    gradient = widen(gradient)
    return sub(gradient, mul(e.exp(widen(y)), total(gradient, [dim])))


def _statistics(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """The mean, the sum of squared deviations, and the reciprocal of the standard deviation."""
    centre, squares = moments(x, dims)
    return centre, squares, e.rsqrt(add(e.div(squares, count(x, dims)), eps))


def _affine(x: Value, weight: Value | None, bias: Value | None, shape: Sequence[int]) -> Value:
    x = x if weight is None else mul(x, reshape(cast(weight, x.dtype), shape))
    return x if bias is None else add(x, reshape(cast(bias, x.dtype), shape))


def _shaped(out: Types, results: Sequence[Value]) -> list[Value | None]:
    return [type_ and reshape(result, type_.shape) for type_, result in zip(out, results, strict=True)]


def _backward(
    out: Types, gradient: Value, normal: Value, scale: Value, weight: Value | None, dims: Sequence[int], shape: Any
) -> list[Value | None]:
    """The gradients of `normal * weight + bias`, where `normal` was standardized over `dims` with `scale`.

    `shape` is that of the weight, with a dimension for each of the input's.
    """
    shared = [dim for dim, size in enumerate(shape) if size == 1]
    weighted = _affine(gradient, weight, None, shape)
    centred = sub(sub(weighted, mean(weighted, dims)), mul(normal, mean(mul(weighted, normal), dims)))
    return _shaped(out, [mul(centred, scale), total(mul(gradient, normal), shared), total(gradient, shared)])


def _trailing(x: Value, shape: Sequence[int]) -> tuple[range, tuple[int, ...]]:
    """The last dimensions of `x`, which have `shape`, and that shape with a dimension for each of those of `x`."""
    return range(x.rank - len(shape), x.rank), (1,) * (x.rank - len(shape)) + tuple(shape)


@lowers(aten.native_layer_norm)
def _layer_norm(out: Types, x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    x, (dims, shape) = widen(x), _trailing(x, shape)
    centre, _, scale = _statistics(x, dims, eps)
    return _affine(mul(sub(x, centre), scale), weight, bias, shape), centre, scale


@lowers(aten.native_layer_norm_backward)
def _layer_norm_backward(
    out: Types, gradient: Value, x: Value, shape: Sequence[int], centre: Value, scale: Value, weight: Any, *_: Any
) -> Any:
    x, (dims, shape) = widen(x), _trailing(x, shape)
    scale = cast(scale, x.dtype)
    return _backward(out, widen(gradient), mul(sub(x, cast(centre, x.dtype)), scale), scale, weight, dims, shape)


@lowers(aten._fused_rms_norm)
def _rms_norm(out: Types, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> Any:
    x, (dims, shape) = widen(x), _trailing(x, shape)
    scale = e.rsqrt(add(mean(e.square(x), dims), torch.finfo(x.dtype).eps if eps is None else eps))
    return _affine(mul(x, scale), weight, None, shape), scale


@lowers(aten.native_batch_norm, aten._native_batch_norm_legit.default, aten.cudnn_batch_norm, aten.miopen_batch_norm)
def _batch_norm(
    out: Types,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Updating:
    x, dims = widen(x), [0, *range(2, x.rank)]
    running = [along(cast(value, x.dtype), 1, x.rank) for value in (running_mean, running_variance) if value]
    updates = {}
    if training:
        centre, squares, scale = _statistics(x, dims, eps)
        observed = centre, e.div(squares, count(x, dims) - 1)
        for position, old, new in zip((3, 4), running, observed, strict=False):
            updates[position] = reshape(add(mul(new, momentum), mul(old, 1 - momentum)), x.shape[1:2])
    else:
        centre, scale = running[0], e.rsqrt(add(running[1], eps))
    y = _affine(mul(sub(x, centre), scale), weight, bias, centre.shape)
    workspace = [full(type_.shape, 0, type_.dtype) for type_ in out[3:]]
    return Updating([y, reshape(centre, x.shape[1:2]), reshape(scale, x.shape[1:2]), *workspace], updates)


@lowers(aten.native_batch_norm_backward)
def _batch_norm_backward(
    out: Types,
    gradient: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_variance: Value,
    centre: Value,
    scale: Value,
    training: bool,
    eps: float,
    wanted: Any,
) -> Any:
    x, gradient, dims = widen(x), widen(gradient), [0, *range(2, x.rank)]
    if not training:
        centre, scale = running_mean, e.rsqrt(add(cast(running_variance, x.dtype), eps))
    centre, scale = (along(cast(value, x.dtype), 1, x.rank) for value in (centre, scale))
    normal = mul(sub(x, centre), scale)
    # The weight is constant over the reduced dimensions, so two sums serve all three gradients.
    for_weight, for_bias = total(mul(gradient, normal), dims), total(gradient, dims)
    if training:
        size = count(x, dims)
        gradient = sub(sub(gradient, e.div(for_bias, size)), mul(normal, e.div(for_weight, size)))
    return _shaped(out, [mul(gradient, _affine(scale, weight, None, scale.shape)), for_weight, for_bias])


@lowers(aten.cudnn_batch_norm_backward, aten.miopen_batch_norm_backward)
def _library_batch_norm_backward(out: Types, x: Value, gradient: Value, *args: Any) -> Any:
    """The GPU libraries' own backward pass, which PyTorch uses only in training."""
    weight, running_mean, running_variance, centre, scale, eps = args[:6]
    return _batch_norm_backward(out, gradient, x, weight, running_mean, running_variance, centre, scale, True, eps, ())


def _grouped(x: Value, batch: int, channels: int, area: int, groups: int) -> Value:
    return reshape(widen(x), (batch, groups, channels // groups, area))


@lowers(aten.native_group_norm)
def _group_norm(out: Types, x: Value, weight: Value | None, bias: Value | None, *sizes_and_eps: Any) -> Any:
    x = _grouped(x, *sizes_and_eps[:4])
    centre, _, scale = _statistics(x, [2, 3], sizes_and_eps[4])
    return _shaped(out, [_affine(mul(sub(x, centre), scale), weight, bias, (1, *x.shape[1:3], 1)), centre, scale])


@lowers(aten.native_group_norm_backward)
def _group_norm_backward(
    out: Types, gradient: Value, x: Value, centre: Value, scale: Value, weight: Value | None, *sizes: Any
) -> Any:
    x, gradient = _grouped(x, *sizes[:4]), _grouped(gradient, *sizes[:4])
    centre, scale = (reshape(cast(value, x.dtype), (*x.shape[:2], 1, 1)) for value in (centre, scale))
    normal, shape, size = mul(sub(x, centre), scale), (1, *x.shape[1:3], 1), count(x, [2, 3])
    # The weight is constant over each channel's area, so two sums over the area serve all three gradients.
    sums = total(mul(gradient, normal), [3]), total(gradient, [3])
    slope, shift = (e.div(total(_affine(part, weight, None, shape), [2]), size) for part in sums)
    centred = sub(sub(_affine(gradient, weight, None, shape), shift), mul(normal, slope))
    return _shaped(out, [mul(centred, scale), *(total(part, [0]) for part in sums)])

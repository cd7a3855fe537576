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
from shardwright.ops.lowering import LoweredTuple, WithMutations, aten, lowers
from shardwright.ops.reductions import count, moments, reduce, reduce_mean, reduce_sum
from shardwright.ops.views import along, full, reshape

Types = Sequence[Type | None]
"""The type of each result, or None for a gradient that was not asked for."""


def softmax_parts(x: Value, dim: int, masked: bool = False) -> tuple[Value, Value, Value]:
    """The maximum, the exponentials relative to it, and their sum. If `masked`, a row of -inf has zeros and sum one."""
    row_max = reduce("max", x, [dim])
    if not masked:
        exponentials = e.exp(sub(x, row_max))
        return row_max, exponentials, reduce_sum(exponentials, [dim])
    empty = e.eq(row_max, -math.inf)
    row_max = e.where(empty, 0, row_max)
    exponentials = e.exp(sub(x, row_max))
    return row_max, exponentials, e.where(empty, 1, reduce_sum(exponentials, [dim]))


@lowers(aten._softmax)
def _softmax(out: Type, x: Value, dim: int, half_to_float: bool = False, masked: bool = False) -> Value:
    _, exponentials, row_sum = softmax_parts(widen(cast(x, out.dtype)), dim, masked)
    return mul(exponentials, e.div(1, row_sum))


@lowers(aten._safe_softmax)
def _safe_softmax(out: Type, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    return _softmax(out, x, dim, masked=True)


@lowers(aten._log_softmax)
def _log_softmax(out: Type, x: Value, dim: int, half_to_float: bool) -> Value:
    row_max, _, row_sum = softmax_parts(widen(x), dim)
    return sub(sub(widen(x), row_max), e.log(row_sum))


@lowers(aten._softmax_backward_data)
def _softmax_backward(out: Type, gradient: Value, y: Value, dim: int, input_dtype: torch.dtype) -> Value:
    gradient, y = widen(gradient), widen(y)
    return mul(y, sub(gradient, reduce_sum(mul(gradient, y), [dim])))


@lowers(aten._log_softmax_backward_data)
def _log_softmax_backward(out: Type, gradient: Value, y: Value, dim: int, input_dtype: torch.dtype) -> Value:
    gradient = widen(gradient)
    return sub(gradient, mul(e.exp(widen(y)), reduce_sum(gradient, [dim])))


def _statistics(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """The mean, the sum of squared deviations, and the reciprocal of the standard deviation."""
    mean, squares = moments(x, dims)
    return mean, squares, e.rsqrt(add(e.div(squares, count(x, dims)), eps))


def _affine(x: Value, weight: Value | None, bias: Value | None, shape: Sequence[int]) -> Value:
    x = x if weight is None else mul(x, reshape(cast(weight, x.dtype), shape))
    return x if bias is None else add(x, reshape(cast(bias, x.dtype), shape))


def _shaped(out: Types, results: Sequence[Value]) -> list[Value | None]:
    return [reshape(result, type_.shape) if type_ else None for type_, result in zip(out, results, strict=True)]


def _backward(
    out: Types,
    gradient: Value,
    normalized: Value,
    rstd: Value,
    weight: Value | None,
    dims: Sequence[int],
    shape: Sequence[int],
) -> list[Value | None]:
    """The gradients of `normalized * weight + bias`, where `normalized` was standardized over `dims` with `rstd`.

    `shape` is that of the weight, with a dimension for each of the input's.
    """
    shared = [dim for dim, size in enumerate(shape) if size == 1]
    weighted = _affine(gradient, weight, None, shape)
    centred = sub(
        sub(weighted, reduce_mean(weighted, dims)), mul(normalized, reduce_mean(mul(weighted, normalized), dims))
    )
    return _shaped(
        out, [mul(centred, rstd), reduce_sum(mul(gradient, normalized), shared), reduce_sum(gradient, shared)]
    )


def _trailing(x: Value, shape: Sequence[int]) -> tuple[range, tuple[int, ...]]:
    """The last dimensions of `x`, which have `shape`, and that shape with a dimension for each of those of `x`."""
    return range(x.rank - len(shape), x.rank), (1,) * (x.rank - len(shape)) + tuple(shape)


@lowers(aten.native_layer_norm)
def _layer_norm(
    out: Types, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> LoweredTuple:
    x, (dims, shape) = widen(x), _trailing(x, shape)
    mean, _, rstd = _statistics(x, dims, eps)
    return _affine(mul(sub(x, mean), rstd), weight, bias, shape), mean, rstd


@lowers(aten.native_layer_norm_backward)
def _layer_norm_backward(
    out: Types,
    gradient: Value,
    x: Value,
    shape: Sequence[int],
    mean: Value,
    rstd: Value,
    weight: Value | None,
    *_: object,
) -> LoweredTuple:
    x, (dims, shape) = widen(x), _trailing(x, shape)
    rstd = cast(rstd, x.dtype)
    return _backward(out, widen(gradient), mul(sub(x, cast(mean, x.dtype)), rstd), rstd, weight, dims, shape)


@lowers(aten._fused_rms_norm)
def _rms_norm(out: Types, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> LoweredTuple:
    x, (dims, shape) = widen(x), _trailing(x, shape)
    rstd = e.rsqrt(add(reduce_mean(e.square(x), dims), torch.finfo(x.dtype).eps if eps is None else eps))
    return _affine(mul(x, rstd), weight, None, shape), rstd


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
) -> WithMutations:
    x, dims = widen(x), [0, *range(2, x.rank)]
    running = [along(cast(value, x.dtype), 1, x.rank) for value in (running_mean, running_variance) if value]
    updates = {}
    if training:
        mean, squares, rstd = _statistics(x, dims, eps)
        observed = mean, e.div(squares, count(x, dims) - 1)
        for position, old, new in zip((3, 4), running, observed, strict=False):
            updates[position] = reshape(add(mul(new, momentum), mul(old, 1 - momentum)), x.shape[1:2])
    else:
        mean, rstd = running[0], e.rsqrt(add(running[1], eps))
    y = _affine(mul(sub(x, mean), rstd), weight, bias, mean.shape)
    workspace = [full(type_.shape, 0, type_.dtype) for type_ in out[3:] if type_]
    return WithMutations([y, reshape(mean, x.shape[1:2]), reshape(rstd, x.shape[1:2]), *workspace], updates)


@lowers(aten.native_batch_norm_backward)
def _batch_norm_backward(
    out: Types,
    gradient: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_variance: Value,
    mean: Value,
    rstd: Value,
    training: bool,
    eps: float,
    wanted: object,
) -> LoweredTuple:
    x, gradient, dims = widen(x), widen(gradient), [0, *range(2, x.rank)]
    if not training:
        mean, rstd = running_mean, e.rsqrt(add(cast(running_variance, x.dtype), eps))
    mean, rstd = (along(cast(value, x.dtype), 1, x.rank) for value in (mean, rstd))
    normalized = mul(sub(x, mean), rstd)
    # The weight is constant over the reduced dimensions, so two sums serve all three gradients.
    weight_gradient, bias_gradient = reduce_sum(mul(gradient, normalized), dims), reduce_sum(gradient, dims)
    if training:
        size = count(x, dims)
        gradient = sub(sub(gradient, e.div(bias_gradient, size)), mul(normalized, e.div(weight_gradient, size)))
    return _shaped(out, [mul(gradient, _affine(rstd, weight, None, rstd.shape)), weight_gradient, bias_gradient])


@lowers(aten.cudnn_batch_norm_backward, aten.miopen_batch_norm_backward)
def _library_batch_norm_backward(out: Types, x: Value, gradient: Value, *args: Any) -> LoweredTuple:
    """The GPU libraries' own backward pass, which PyTorch uses only in training."""
    weight, running_mean, running_variance, mean, rstd, eps = args[:6]
    return _batch_norm_backward(out, gradient, x, weight, running_mean, running_variance, mean, rstd, True, eps, ())


def _grouped(x: Value, batch: int, channels: int, area: int, groups: int) -> Value:
    return reshape(widen(x), (batch, groups, channels // groups, area))


@lowers(aten.native_group_norm)
def _group_norm(out: Types, x: Value, weight: Value | None, bias: Value | None, *sizes_and_eps: Any) -> LoweredTuple:
    x = _grouped(x, *sizes_and_eps[:4])
    mean, _, rstd = _statistics(x, [2, 3], sizes_and_eps[4])
    return _shaped(out, [_affine(mul(sub(x, mean), rstd), weight, bias, (1, *x.shape[1:3], 1)), mean, rstd])


@lowers(aten.native_group_norm_backward)
def _group_norm_backward(
    out: Types, gradient: Value, x: Value, mean: Value, rstd: Value, weight: Value | None, *sizes: int
) -> LoweredTuple:
    x, gradient = _grouped(x, *sizes[:4]), _grouped(gradient, *sizes[:4])
    mean, rstd = (reshape(cast(value, x.dtype), (*x.shape[:2], 1, 1)) for value in (mean, rstd))
    normalized, shape, size = mul(sub(x, mean), rstd), (1, *x.shape[1:3], 1), count(x, [2, 3])
    # The weight is constant over each channel's area, so two sums over the area serve all three gradients.
    sums = reduce_sum(mul(gradient, normalized), [3]), reduce_sum(gradient, [3])
    slope, shift = (e.div(reduce_sum(_affine(part, weight, None, shape), [2]), size) for part in sums)
    centred = sub(sub(_affine(gradient, weight, None, shape), shift), mul(normalized, slope))
    return _shaped(out, [mul(centred, rstd), *(reduce_sum(part, [0]) for part in sums)])

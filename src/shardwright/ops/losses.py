"""Log-likelihood losses. The numerator and the denominator of a mean are separate sums, so both come out global."""

from collections.abc import Sequence

import torch

from shardwright.ir import Type, Value
from shardwright.ir.sizes import is_known_at_most
from shardwright.ops import elementwise as e
from shardwright.ops.checks import check_indices
from shardwright.ops.creation import positions
from shardwright.ops.elementwise import cast, widen
from shardwright.ops.indexing import gather
from shardwright.ops.lowering import FALLBACK, LoweredTuple, aten, lowers
from shardwright.ops.reductions import checked_probabilities, reduce_mean, reduce_sum
from shardwright.ops.views import along, broadcast, reshape

_NONE, _MEAN = 0, 1


def _labels(x: Value, target: Value, weight: Value | None, ignored: int) -> tuple[int, Value, Value]:
    """The dimension of classes, each row's class (-1 if ignored) and each row's weight, ready to broadcast to `x`."""
    dim = min(1, x.rank - 1)
    target = check_indices(target, x.shape[dim], ignored=ignored)
    target = reshape(cast(target, torch.int64), (*x.shape[:dim], 1, *x.shape[dim + 1 :]))
    target = e.where(e.eq(target, ignored), -1, target)
    if weight is None:
        return dim, target, cast(e.ge(target, 0), x.dtype)
    return dim, target, gather(along(cast(weight, x.dtype), dim, x.rank), dim, target)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(
    out: Sequence[Type], x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> LoweredTuple:
    if x.type.numel == 0:
        return FALLBACK
    x, dims = widen(x), range(x.rank)
    dim, target, weights = _labels(x, target, weight, ignored)
    losses = e.neg(gather(x, dim, target))
    losses = losses if weight is None else e.mul(losses, weights)
    if reduction == _NONE and x.rank > 1:
        return reshape(losses, out[0].shape), cast(0, x.dtype)
    loss, denominator = reshape(reduce_sum(losses, dims), ()), reshape(reduce_sum(weights, dims), ())
    return e.div(loss, denominator) if reduction == _MEAN else loss, denominator


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_loss_backward(
    out: Type,
    gradient: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    denominator: Value,
) -> Value:
    dim, target, weights = _labels(widen(x), target, weight, ignored)
    gradient = reshape(widen(gradient), target.shape if reduction == _NONE else ())
    gradient = e.div(gradient, widen(denominator)) if reduction == _MEAN else gradient
    gradient = e.neg(gradient if weight is None else e.mul(gradient, weights))
    narrow = (
        torch.int32 if is_known_at_most(x.shape[dim], 2**31 - 1) else torch.int64
    )  # As many to a vector as there are floats.
    chosen = e.eq(cast(positions(x.shape, dim), narrow), cast(target, narrow))
    return broadcast(e.where(chosen, gradient, 0), x.shape)


@lowers(aten.binary_cross_entropy)
def _binary_cross_entropy(
    out: Type, x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    x = checked_probabilities(widen(x), "all elements of input should be between 0 and 1")
    target = checked_probabilities(reshape(widen(target), x.shape), "all elements of target should be between 0 and 1")
    yes, no = (e.maximum(logarithm, -100) for logarithm in (e.log(x), e.log1p(e.neg(x))))
    losses = e.sub(e.mul(e.sub(target, 1), no), e.mul(target, yes))
    losses = losses if weight is None else e.mul(losses, cast(weight, x.dtype))
    if reduction == _NONE:
        return losses
    return reshape((reduce_mean if reduction == _MEAN else reduce_sum)(losses, range(x.rank)), ())

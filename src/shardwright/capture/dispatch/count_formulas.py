"""Stand-ins for the functions of PyTorch's that would ask about a count, though one formula is right for all counts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.capture.dispatch.value_dependent import ValueDependentOps
from shardwright.capture.dynamic.host_scalars import Symbol, proxy, symbol_of
from shardwright.capture.dynamic.size_env import sizes_of
from shardwright.ir.counts import counts_in
from shardwright.ir.index import dense_strides


def _has_count(x: object) -> bool:
    return isinstance(x, Tensor) and x._has_symbolic_sizes_strides and bool(counts_in(sizes_of(x.shape)))


def _larger(original: Callable[..., Any], *numbers: Any) -> Any:
    """Only inside PyTorch's own kernels does `sym_max(count, 1)` make a stride, which can do without the 1."""
    symbols = [*map(symbol_of, numbers)]
    varying = next((x for x in symbols if isinstance(x, Symbol) and x.depends_on_values), None)
    return original(*numbers) if varying is None else proxy(varying.tape.apply(max, *symbols))


def _contiguous(original: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
    """A transposed selection is contiguous only if it has at most one row."""
    if not _has_count(x) or options.get("memory_format", torch.contiguous_format) != torch.contiguous_format:
        return original(x, **options)
    shape = sizes_of(x.shape)
    steps = zip(shape, sizes_of(x.stride()), dense_strides(shape), strict=True)
    is_dense = all(size == 1 or step == dense for size, step, dense in steps)
    return x if is_dense else x.clone(memory_format=torch.contiguous_format)


def _spread(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The derivative of a variance branches on the degrees of freedom."""
    if not (args and _has_count(args[0]) and args[0].is_floating_point()) or "out" in options:
        return original(*args, **options)
    names = ("unbiased",) if len(args) > 1 and isinstance(args[1], bool) else ("dim", "unbiased", "keepdim")
    given, x = dict(zip(names, args[1:], strict=False)) | options, args[0]
    dims = given.get("dim", given.get("axis"))
    dims = [dims] if isinstance(dims, int) else list(dims or range(x.dim()))
    correction = int(given.get("unbiased", True)) if given.get("correction") is None else given["correction"]
    wide, keeps = x.to(torch.promote_types(x.dtype, torch.float32)), given.get("keepdim", False)
    mean = wide.mean(dims, keepdim=True)
    length = torch.full((), math.prod(x.shape[dim] for dim in dims), dtype=wide.dtype, device=x.device)
    freedom = (length - correction).clamp(min=0)
    if original.__name__.startswith("var"):
        spread = (wide - mean).square().sum(dims, keeps) / freedom
    else:  # The norm's derivative is zero, and not NaN, where all elements are equal.
        spread = torch.linalg.vector_norm(wide - mean, dim=dims, keepdim=keeps) / freedom.sqrt()
    return (spread.to(x.dtype), mean.view_as(spread).to(x.dtype)) if "mean" in original.__name__ else spread.to(x.dtype)


def _cross_entropy(original: Callable[..., Tensor], scores: Tensor, target: Tensor, **options: Any) -> Tensor:
    """With probabilities for targets, the mean treats an empty batch specially, and gives the same NaN."""
    is_mean = options.get("reduction") == "mean" and options.get("size_average") is options.get("reduce") is None
    if is_mean and _has_count(scores) and target.is_floating_point():
        return original(scores, target, **options | {"reduction": "none"}).mean()
    return original(scores, target, **options)


def _product(ops: ValueDependentOps, original: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """The derivative slices by the count, so the rows go back to their places first, with ones between them."""
    if not (args and _has_count(args[0])):
        return original(*args, **options)
    x, along = args[0], args[1] if len(args) > 1 else options.get("dim")
    for dim in range(x.dim()) if along is None else [along % x.dim()]:
        if (mask := ops.mask_of(x, dim)) is not None:
            ones = x.new_ones(*x.shape[:dim], *mask.shape, *x.shape[dim + 1 :])
            x = torch.ops.aten.index_put.default(ones, [*[None] * dim, mask], x)
    return original(x, *args[1:], **options)


def count_formulas(ops: ValueDependentOps) -> dict[Any, Callable[..., Any]]:
    """Each gets the original function first."""
    return {
        torch.sym_max: _larger,
        Tensor.contiguous: _contiguous,
        torch.nn.functional.cross_entropy: _cross_entropy,
        **dict.fromkeys((torch.var, torch.std, torch.var_mean, torch.std_mean, Tensor.var, Tensor.std), _spread),
        **dict.fromkeys((torch.prod, Tensor.prod), functools.partial(_product, ops)),
    }

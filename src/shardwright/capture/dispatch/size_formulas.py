"""Stand-ins for the functions of PyTorch's whose C++ would fix a symbolic size, though another spelling does not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.capture.dynamic.host_scalars import symbol_of
from shardwright.capture.dynamic.size_env import SizeNode


def _is_size(index: object) -> bool:
    return type(symbol_of(index)) is SizeNode


def _dims_taken(index: object) -> int | None:
    """None if that is not plain to see."""
    if isinstance(index, Tensor):
        return index.dim() if index.dtype in (torch.bool, torch.uint8) else 1
    if index is None or index is ... or type(index) is bool:
        return 0
    return 1 if isinstance(index, int | slice) else None


def _indexed(original: Callable[..., Any], x: Tensor, index: Any, *value: object) -> Any:
    """`x[:, length - 1]` selects first, as PyTorch does for any integer."""
    items: list[Any] = list(index) if type(index) is tuple else [index]
    if not any(map(_is_size, items)) or None in (taken := [*map(_dims_taken, items)]):
        return original(x, index, *value)
    skipped = x.dim() - sum(filter(None, taken))
    if skipped < 0:
        return original(x, index, *value)
    dim, rest = 0, []
    for item, count in zip(items, taken, strict=True):
        if _is_size(item):
            x = x.select(dim, item)
        else:
            dim += skipped if item is ... else count or 0
            rest.append(item)
    return original(x, tuple(rest), *value)


def _max_pool1d(original: Callable[..., Any], x: Tensor, kernel_size: Any, **options: Any) -> Any:
    if not x._has_symbolic_sizes_strides or x.dim() not in (2, 3) or options.get("return_indices"):
        return original(x, kernel_size, **options)

    def planar(sizes: Any, first: int) -> list[int]:
        return [first, *([sizes] if isinstance(sizes, int) else sizes)]

    stride, padding, dilation = options.get("stride") or kernel_size, options["padding"], options["dilation"]
    window = planar(kernel_size, 1), planar(stride, 1), planar(padding, 0), planar(dilation, 1)
    return torch.max_pool2d(x.unsqueeze(-2), *window, options["ceil_mode"]).squeeze(-2)


SIZE_FORMULAS: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _indexed,
    Tensor.__setitem__: _indexed,
    torch.nn.functional.max_pool1d: _max_pool1d,
}
"""Each gets the original function first."""

"""Our kernels for the ATen ops that `table.KernelOverride` lists. They run above autograd, on fake tensors."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardwright.capture.introspection.functorch import needs_higher_order, unwrap_all
from shardwright.capture.patches.table import KernelOverride
from shardwright.torch_internals import FakeTensor, OpOverload, disable_dispatch_modes, scoped_library, zero_tensor

aten = torch.ops.aten


def _dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not train or p == 0:
        return x
    # The mask stays boolean, so that the backward pass keeps one byte for each element.
    kept = torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0)


def _dropout_in_place(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return x.copy_(_dropout(x, p, train)) if train and p else x


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if not query.dtype == key.dtype == value.dtype or min(query.dim(), key.dim(), value.dim()) < 2:
        raise RuntimeError("attention needs a query, a key and a value of one dtype and at least two dimensions")
    if is_causal and attn_mask is not None:
        raise RuntimeError("attention takes either attn_mask or is_causal=True, not both")
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
    tensors = [query, key, value] + ([] if mask is None else [mask])
    # The fused op has one reverse derivative. Turning flash attention off is how eager code asks for more.
    regular = (
        torch.backends.cuda.flash_sdp_enabled()
        and not needs_higher_order()
        and query.dim() == key.dim() == value.dim() <= 4
        and all(tensor.numel() for tensor in tensors)
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[-1] == key.shape[-1]
        and query.shape[:-3] == key.shape[:-3]
        and (query.shape[:-2] == key.shape[:-2] or (enable_gqa and query.shape[-3] % key.shape[-3] == 0))
        and (mask is None or (mask.dim() <= query.dim() and mask.dtype == query.dtype))
    )
    if not regular:
        return _plain_attention(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)
    shape = (*query.shape[:-1], value.shape[-1])
    query, key, value, *masks = (tensor[(None,) * (4 - tensor.dim())] for tensor in tensors)
    draw = torch.ops.shardwright.draw(query.device) if dropout_p else None
    arguments = query, key, value, masks[0] if masks else None, draw, is_causal, scale, dropout_p
    output: torch.Tensor = torch.ops.shardwright.attention(*arguments)[0]
    return output.view(shape)


def _plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float,
    grouped: bool,
) -> torch.Tensor:
    """Attention as products and a softmax: for operands that broadcast, and under any transformation."""
    dtype = query.dtype
    query, key, value = (x if dtype == torch.float64 else x.float() for x in (query, key, value))
    if grouped:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * scale
    if causal:
        allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.masked_fill(~allowed, -math.inf)
    weights = aten._safe_softmax(scores if mask is None else scores + mask, -1)
    return (_dropout(weights, dropout, True) @ value).to(dtype)


def _recurrent(op: OpOverload, x: torch.Tensor, initial: Any, weights: Sequence[torch.Tensor], *options: Any) -> Any:
    if needs_higher_order():
        return op.decompose(x, initial, weights, *options)
    cell = op.overloadpacket.__name__
    biased, layers, dropout, training, bidirectional, batch_first = options
    states, kind = initial if cell == "lstm" else [initial], x.device.type
    if torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        narrow = torch.get_autocast_dtype(kind)
        x, states, weights = x.to(narrow), [z.to(narrow) for z in states], [z.to(narrow) for z in weights]
    if any(tensor.dtype != x.dtype for tensor in (*states, *weights)):
        raise RuntimeError(f"{cell} needs an input, states and weights of one dtype")
    x, count, finals = x.transpose(0, 1) if batch_first else x, len(weights) // layers, []
    for layer in range(layers):
        own = [*(state.chunk(layers)[layer] for state in states), *weights[layer * count : (layer + 1) * count]]
        x = _dropout(x, dropout, training and layer > 0)
        x, *final = torch.ops.shardwright.recurrence([x, *own], cell, biased, bidirectional)
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _one_hot(labels: torch.Tensor, num_classes: int = -1) -> Any:
    """Written with a gather, which raises for a label that is out of range."""
    if num_classes < 1 or labels.dtype != torch.int64:
        return aten.one_hot.default.decompose(labels, num_classes)
    classes = torch.arange(num_classes, device=labels.device)
    return (classes.gather(0, labels.flatten()).view(*labels.shape, 1) == classes).long()


def _upsample(op: OpOverload, x: torch.Tensor, size: Sequence[int] | None, *options: Any) -> Any:
    *corners, scales = options
    if (size is None) == (scales is None) or len(size or scales) != x.dim() - 2:
        return op.decompose(x, size, *options)  # It raises.
    if size is None:
        pairs = zip(x.shape[2:], scales, strict=True)
        size = [n * int(scale) if scale.is_integer() else _scaled(n, scale) for n, scale in pairs]
    return op.overloadpacket.default(x, size, *corners, *(scales or ()))


def _scaled(size: int, scale: float) -> int:
    """Only a power of two divides exactly as it multiplies."""
    return size // int(1 / scale) if scale < 1 and math.frexp(scale)[0] == 0.5 else int(int(size) * scale)


def _view_of_zeros(op: OpOverload, zeros: torch.Tensor, *args: object) -> Any:
    with disable_dispatch_modes():
        shape = op(torch.empty_strided(zeros.shape, zeros.stride(), device="meta"), *args).shape
    return zero_tensor(shape, dtype=zeros.dtype, device=zeros.device)


def _kernel(op: OpOverload, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """An override is process-wide, so real tensors, as in a data loader's thread, keep PyTorch's own version."""
    if replacement in (_view_of_zeros, _recurrent, _upsample):
        replacement = functools.partial(replacement, op)

    def kernel(*args: object, **kwargs: object) -> Any:
        traced = any(isinstance(unwrap_all(x), FakeTensor) for x in args if isinstance(x, torch.Tensor))
        return (replacement if traced else op.decompose)(*args, **kwargs)

    return replacement if op in KernelOverride.VIEW_OF_ZEROS.ops else kernel


@contextlib.contextmanager
def overridden_kernels() -> Iterator[None]:
    replacements: dict[KernelOverride, Callable[..., Any]] = {
        KernelOverride.DROPOUT: _dropout,
        KernelOverride.DROPOUT_IN_PLACE: _dropout_in_place,
        KernelOverride.ATTENTION: _attention,
        KernelOverride.RECURRENCE: _recurrent,
        KernelOverride.ONE_HOT: _one_hot,
        KernelOverride.UPSAMPLE: _upsample,
        KernelOverride.VIEW_OF_ZEROS: _view_of_zeros,
    }
    with scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for override, replacement in replacements.items():
                for op, key in itertools.product(override.ops, override.keys):
                    library.impl(op, _kernel(op, replacement), key)
        yield

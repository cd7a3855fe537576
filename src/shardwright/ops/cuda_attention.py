"""Attention through PyTorch's fused CUDA kernels: flash attention, or else the memory-efficient kernel.

PyTorch says which of them a card and a build have. Their ATen ops take for granted all that
`scaled_dot_product_attention` arranges for them, so that is done here. Both save the natural logarithm of each row's
sum, so a backward pass need not use the kernel that its forward pass did.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from shardwright.ops.lowering import aten

Tensors = Sequence[torch.Tensor]

ALIGNMENT = 8
"""Of head sizes, strides and addresses, in elements."""
_MASK_ALIGNMENT = 16
_SUMS_ALIGNMENT = 32
"""The memory-efficient kernel reads a head's saved sums in whole blocks of this many, except on ROCm."""
_MOST_BLOCKS = 65535
"""Along the axes of a launch's grid that the kernels give to samples and to heads."""
_WITHOUT_FLASH_BACKWARD = range(193, 225)
"""Head sizes that consumer cards have no backward kernel for. PyTorch says so only of tensors that require grad."""


@dataclass(frozen=True)
class FusedAttention:
    """A choice of kernel, and of the dtype that it computes in."""

    flash: bool
    dtype: torch.dtype
    causal: bool
    scale: float

    def forward(self, tensors: Tensors, mask: torch.Tensor | None) -> Tensors:
        """From query, key and value to the output and the sums."""
        output, sums = _by_samples(self._forward, tensors, mask)
        query, _, value = tensors
        return output[..., : value.shape[3]].to(query.dtype), sums[..., : query.shape[2]]

    def backward(self, tensors: Tensors, mask: torch.Tensor | None) -> Tensors:
        """From query, key, value, output, sums and the output's gradient to the gradients of the first three."""
        gradients = _by_samples(self._backward, tensors, mask)
        return [
            _sum_groups(gradient[..., : x.shape[3]], x.shape[1]).to(x.dtype)
            for gradient, x in zip(gradients, tensors[:3], strict=True)
        ]

    def _forward(self, tensors: Tensors, mask: torch.Tensor | None) -> Tensors:
        inputs = self._inputs(tensors)
        if self.flash:
            results = aten._scaled_dot_product_flash_attention(*inputs, 0.0, self.causal, scale=self.scale)
        else:
            results = aten._scaled_dot_product_efficient_attention(
                *inputs, self._bias(mask, inputs), True, 0.0, self.causal, scale=self.scale
            )
        return tuple(results[:2])

    def _backward(self, tensors: Tensors, mask: torch.Tensor | None) -> Tensors:
        inputs, sums = self._inputs(tensors), tensors[4]
        # The memory-efficient kernel does not look at the stride of the output's rows, but takes it to be this one.
        output, gradient = (self._aligned(tensors[position], packed=True) for position in (3, 5))
        unused = sums.new_empty((), dtype=torch.int64)  # The generator's state, which only dropout reads.
        if self.flash:
            lengths = None, None, inputs[0].shape[2], inputs[1].shape[2]
            state = (unused, unused) if torch.version.hip else (unused.new_empty(2, dtype=torch.uint64), unused)
            results = aten._scaled_dot_product_flash_attention_backward(
                gradient, *inputs, output, sums.contiguous(), *lengths, 0.0, self.causal, *state, scale=self.scale
            )
        else:
            padded = _padded(sums, 1 if torch.version.hip else _SUMS_ALIGNMENT, math.inf)
            saved = self._bias(mask, inputs), output, padded, unused, unused
            results = aten._scaled_dot_product_efficient_attention_backward(
                gradient, *inputs, *saved, 0.0, [True, True, True, False], self.causal, scale=self.scale
            )
        return tuple(results[:3])

    def _inputs(self, tensors: Tensors) -> Tensors:
        """Only flash attention shares a key head among query heads."""
        return [self._aligned(x, heads=None if self.flash else tensors[0].shape[1]) for x in tensors[:3]]

    def _aligned(self, x: torch.Tensor, heads: int | None = None, packed: bool = False) -> torch.Tensor:
        """`x` itself if the kernels can read it, or else a copy, with each head repeated and padded with zeros.

        If `packed`, the heads of each position have to be adjacent in memory, as they are in a copy.
        """
        samples, own, length, size = x.shape
        heads, padded = heads or own, round_up(size, ALIGNMENT)
        is_laid_out = _is_aligned(x) and all(x.stride()) and (not packed or x.transpose(1, 2).is_contiguous())
        if is_laid_out and (x.dtype, own, size) == (self.dtype, heads, padded):
            return x
        allocate = x.new_empty if size == padded else x.new_zeros
        copy = allocate((samples, length, heads, padded), dtype=self.dtype).transpose(1, 2)
        copy.unflatten(1, (own, -1))[..., :size].copy_(x.unsqueeze(2))
        return copy

    def _bias(self, mask: torch.Tensor | None, inputs: Tensors) -> torch.Tensor | None:
        """The mask as a view with the scores' shape. Only along the keys may it not be broadcast."""
        if mask is None:
            return None
        keys = inputs[1].shape[2]
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())].to(self.dtype)
        mask = mask.expand(-1, -1, -1, keys)
        if not _is_aligned(mask):
            mask = _padded(mask, _MASK_ALIGNMENT, 0)[..., :keys]
        return mask.expand(*inputs[0].shape[:3], keys)

    def is_available(self, tensors: Tensors) -> bool:
        """Asks PyTorch about one sample with one head, of the sizes that the kernel would get."""
        shapes = [(1, 1, x.shape[2], round_up(x.shape[3], ALIGNMENT)) for x in tensors[:3]]
        row = tensors[0].new_empty(max(shape[3] for shape in shapes), dtype=self.dtype)
        query, key, value = (row[: shape[3]].expand(shape) for shape in shapes)
        question = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, self.causal, False)
        if self.flash:
            return shapes[0][3] not in _WITHOUT_FLASH_BACKWARD and torch.backends.cuda.can_use_flash_attention(question)
        return torch.backends.cuda.can_use_efficient_attention(question)


def fused_attention(tensors: Tensors, masked: bool, causal: bool, scale: float) -> FusedAttention | None:
    """The best kernel for tensors that begin with query, key and value. A card without bfloat16 gets float32."""
    query = tensors[0]
    # The kernels scale a score after they have masked it with -inf, which only a positive scale leaves as it is.
    if scale <= 0 or query.shape[1] > _MOST_BLOCKS:
        return None
    efficient = FusedAttention(False, query.dtype, causal, scale)
    choices = [efficient] if masked else [replace(efficient, flash=True), efficient]
    choices += [replace(efficient, dtype=torch.float32)] * (query.dtype == torch.bfloat16)
    with torch.cuda.device(query.device):
        return next((choice for choice in choices if choice.is_available(tensors)), None)


def _by_samples(
    call: Callable[[Tensors, torch.Tensor | None], Tensors], tensors: Tensors, mask: torch.Tensor | None
) -> Tensors:
    """Divides a batch that is too large for one launch."""
    samples = len(tensors[0])
    if samples <= _MOST_BLOCKS:
        return call(tensors, mask)
    parts = [
        call([x[part] for x in tensors], mask if mask is None or len(mask) == 1 else mask[part])
        for part in (slice(start, start + _MOST_BLOCKS) for start in range(0, samples, _MOST_BLOCKS))
    ]
    return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]


def _is_aligned(x: torch.Tensor) -> bool:
    *outer, inner = x.stride()
    return inner == 1 and not any(n % ALIGNMENT for n in (*outer, x.data_ptr() // x.element_size()))


def _padded(x: torch.Tensor, multiple: int, filler: float) -> torch.Tensor:
    """A contiguous copy, whose last dimension is filled up to a multiple."""
    copy = x.new_full((*x.shape[:-1], round_up(x.shape[-1], multiple)), filler)
    copy[..., : x.shape[-1]].copy_(x)
    return copy


def _sum_groups(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x if x.shape[1] == heads else x.unflatten(1, (heads, -1)).sum(2)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple

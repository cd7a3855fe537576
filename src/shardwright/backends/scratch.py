"""Buffers with synthetic contents, on which kernels are timed without touching the user's tensors."""

from collections.abc import Callable

import numpy as np
import torch

from shardwright.fuse import Buffer, Step, StridedView
from shardwright.ir.bindings import TYPICAL, Bindings, substitute

_PATTERN = 4099
"""The period of the synthetic numbers. They come from no random generator, since its state is the user's."""
_FLUSH_BYTES = 2 << 20


def synthetic_tensor(buffer: Buffer, device: torch.device, sizes: Bindings = TYPICAL) -> torch.Tensor:
    """Small positive floats, on which no arithmetic is unusually slow, or else zeros, which are valid indices."""
    size = sizes(buffer.size)
    if not buffer.dtype.is_floating_point:
        return torch.zeros(size, dtype=buffer.dtype, device=device)
    pattern = (torch.arange(min(size, _PATTERN), device=device) * 1009 % _PATTERN + 1) / (32 * _PATTERN)
    return pattern.to(buffer.dtype).repeat(-(-size // _PATTERN))[:size]


class ScratchBuffers:
    """A `BufferTable` for one kernel or call."""

    sizes = TYPICAL

    def __init__(self, step: Step, device: torch.device) -> None:
        self._tensors = {buffer: synthetic_tensor(buffer, device) for buffer in dict.fromkeys(step.reads + step.writes)}
        self._filler = torch.ones(_FLUSH_BYTES // 4, dtype=torch.float32, device=device)
        self._table = np.array([tensor.data_ptr() for tensor in self._tensors.values()], dtype=np.uint64)

    def flush_cache(self) -> None:
        """Fills the nearest caches with something else, as the launches before this one do in a real step."""
        self._filler.sum()

    def flat(self, buffer: Buffer) -> Callable[[], torch.Tensor]:
        return lambda: self._tensors[buffer]

    def view(self, window: StridedView) -> torch.Tensor:
        return self._tensors[window.buffer].as_strided(
            *substitute((window.shape, window.strides, window.offset), TYPICAL)
        )

    @property
    def table(self) -> int:
        return self._table.ctypes.data

    def slot(self, buffer: Buffer) -> int:
        return list(self._tensors).index(buffer)

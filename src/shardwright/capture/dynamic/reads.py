"""Reads of a tensor's value that break nothing, since Python only computes with the number or passes it on.

`item()` gives a proxy whose arithmetic goes into the program. Where the step returns, stores or logs one, that is an
output. Whatever needs the value itself, as a branch does, raises `GraphBreak`.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.capture.dispatch.functionalization import Functionalizer
from shardwright.capture.dynamic.device_scalars import DeviceScalar
from shardwright.capture.dynamic.host_scalars import proxy
from shardwright.capture.dynamic.size_env import SizeEnv
from shardwright.capture.introspection.functorch import may_be_transformed
from shardwright.errors import GraphBreak
from shardwright.ir import Value
from shardwright.torch_internals import FakeTensor

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MOST_READS = 64
"""Of one tensor. `tolist()` reads every element, and each becomes an output."""


class ValueReads:
    def __init__(self, memory: Functionalizer, sizes: SizeEnv) -> None:
        self._memory, self._sizes = memory, sizes
        self.count = 0
        self._per_storage: Counter[Value] = Counter()

    def item(self, original: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        if not self._is_late(tensor):
            return original(tensor)
        self._begin()
        self.count += 1
        self._per_storage[self._memory.base(tensor)] += 1
        is_float = tensor.is_floating_point()
        wide = tensor.detach().reshape(()).to(torch.float64 if is_float else torch.int64)
        return proxy(DeviceScalar(self._sizes, self._memory.read(wide), 1.0 if is_float else 1, is_read=True))

    def convert(self, original: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        """`float()` and `int()` have to give plain numbers, so the trace starts again with stand-ins for those."""
        if self._is_late(tensor):
            self._begin()
        return original(tensor)

    def snapshot(self, tensor: Tensor) -> Tensor:
        """The tensor's present values, for a log."""
        self.count += 1
        return tensor.detach().clone()

    def note_break(self, error: GraphBreak) -> None:
        self._sizes.counts.broken_by = str(error)

    def require_no_break(self) -> None:
        """After the trace. The step may have caught a break, and gone on in a way that eager code would not."""
        if (reason := self._sizes.counts.broken_by) is not None:
            raise GraphBreak(reason)

    def _begin(self) -> None:
        counts = self._sizes.counts
        if not counts.notes.reads_values:
            counts.notes.reads_values = counts.notes.reaches_python = True
            counts.restart()

    def _is_late(self, tensor: Tensor) -> bool:
        """Whether it holds one number, which only the program will know."""
        if not isinstance(tensor, FakeTensor) or may_be_transformed() or tensor._has_symbolic_sizes_strides:
            return False
        storage, is_number = self._memory.storage(tensor), tensor.is_floating_point() or tensor.dtype in _INTEGERS
        if storage is None or storage.host is not None or self._per_storage[storage.base] >= _MOST_READS:
            return False
        return is_number and tensor.numel() == 1

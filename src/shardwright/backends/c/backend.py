"""Builds kernels with the system's C compiler, and launches them on PyTorch's threads."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shardwright.backends.backend import Launcher, Memory, Settings
from shardwright.backends.c import space
from shardwright.backends.c.source import source_of
from shardwright.backends.c.toolchain import KernelFunction, Toolchain
from shardwright.fuse import Kernel

_ITERATIONS_PER_THREAD = 1 << 15


@dataclass(frozen=True)
class CBackend:
    toolchain: Toolchain
    workers = 4

    @property
    def identity(self) -> str:
        return self.toolchain.identity

    def candidates(self, kernel: Kernel) -> Sequence[Settings]:
        return space.candidates(kernel)

    def source(self, kernel: Kernel, settings: Settings) -> str:
        return source_of(kernel, settings)

    def build(self, variants: Sequence[tuple[Kernel, Settings]]) -> list[Launcher]:
        functions = self.toolchain.build([self.source(*variant) for variant in variants])
        return [functools.partial(_bind, f, kernel) for f, (kernel, _) in zip(functions, variants, strict=True)]


def _bind(function: KernelFunction, kernel: Kernel, memory: Memory) -> Callable[[], None]:
    """The number of rows and the buffers' slots are arguments, so one function serves every layer and batch size."""
    slots = np.array([kernel.row.size, *map(memory.slot, kernel.arguments)], dtype=np.int64).ctypes
    table, most = memory.table, max(1, min(kernel.row.size, kernel.iterations // _ITERATIONS_PER_THREAD))
    return lambda: function(table, slots, min(most, torch.get_num_threads()))

"""Picks the back end for a device, and builds kernels with it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shardwright.backends.c.source import arguments_of, source_of
from shardwright.backends.c.toolchain import Toolchain, find_toolchain
from shardwright.fuse import Buffer, Kernel

_ITERATIONS_PER_THREAD = 1 << 15


@dataclass(frozen=True)
class Launcher:
    """`function(table, slots, threads)` finds the address of each of `buffers` in a table, at the slots that follow
    the number of rows. So one compiled function serves every layer, and any number of rows."""

    function: Callable[[int, int, int], None]
    buffers: Sequence[Buffer]
    most_threads: int


@dataclass(frozen=True)
class Backend:
    toolchain: Toolchain

    @property
    def identity(self) -> str:
        return self.toolchain.identity

    def source(self, kernel: Kernel) -> str:
        return source_of(kernel)

    def build(self, kernels: Sequence[Kernel]) -> list[Launcher]:
        functions = self.toolchain.build([source_of(kernel) for kernel in kernels])
        return [
            Launcher(function, arguments_of(k), max(1, min(k.row.size, k.iterations // _ITERATIONS_PER_THREAD)))
            for function, k in zip(functions, kernels, strict=True)
        ]


def backend_for(device: torch.device) -> Backend | None:
    """None means that every op runs through PyTorch."""
    if device.type != "cpu":
        return None
    toolchain = find_toolchain()
    if toolchain is None:
        _warn_of_no_compiler()
    return toolchain and Backend(toolchain)


@functools.cache
def _warn_of_no_compiler() -> None:
    warnings.warn(
        "Shardwright found no working C compiler, so ops run one by one through PyTorch, which is slower. "
        "Install gcc or clang, or name one in CC.",
        stacklevel=2,
    )

"""Builds kernels with Triton, and launches them on the current CUDA stream, or on a CPU in Triton's interpreter."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton

from shardwright import cache
from shardwright.backends.backend import Launcher, Memory, Settings
from shardwright.backends.triton import compiler, maths, space
from shardwright.backends.triton.interpreter import interpreted
from shardwright.backends.triton.source import parameters_of, source_of
from shardwright.backends.triton.tiling import Tiling, tile
from shardwright.errors import Error
from shardwright.fuse import Buffer, Call, Kernel
from shardwright.ir import Op


@dataclass(frozen=True)
class TritonBackend:
    """Only `identity` and `build` need the device to exist."""

    device: torch.device
    workers = 128
    """About the number of multiprocessors in a large GPU."""

    def __post_init__(self) -> None:
        if self.device.type not in ("cpu", "cuda") or (self.device.type == "cuda" and torch.version.hip):
            raise Error(
                f"The Triton back end runs on NVIDIA GPUs, and on the CPU for testing, but {self.device} is neither. "
                'Pass backend="reference".'
            )

    @property
    def identity(self) -> str:
        machine = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "interpreter"
        return cache.digest("triton", triton.__version__, machine, inspect.getsource(maths))

    def candidates(self, kernel: Kernel) -> Sequence[Settings]:
        """Timing the interpreter would say nothing, so it gets no choice."""
        return space.candidates(kernel)[: None if self.device.type == "cuda" else 1]

    def routes(self, call: Call) -> Sequence[Op]:
        return []

    def source(self, kernel: Kernel, settings: Settings) -> str:
        return source_of(tile(kernel, settings))

    def build(self, variants: Sequence[tuple[Kernel, Settings]]) -> list[Launcher]:
        tilings = [tile(kernel, settings) for kernel, settings in variants]
        if self.device.type == "cpu":
            runs = [interpreted(compiler.load(source_of(tiling))) for tiling in tilings]
        else:
            with torch.cuda.device(self.device):
                triton.runtime.driver.active.get_current_target()  # Triton keeps its driver module in its own cache.
                with compiler.through_our_cache():
                    runs = [self._compile(t, settings) for t, (_, settings) in zip(tilings, variants, strict=True)]
        return [functools.partial(self._bind, run, tiling) for run, tiling in zip(runs, tilings, strict=True)]

    def _compile(self, tiling: Tiling, settings: Settings) -> Callable[..., None]:
        """Compiles now, for aligned buffers, so that a failure comes before the step has changed any state. Triton
        compiles another variant if it is ever given a tensor that is not aligned."""
        function, options = compiler.load(source_of(tiling)), compiler.EXACT | {"num_warps": settings["warps"]}
        dtypes = [buffer.dtype for buffer in parameters_of(tiling)]
        function.warmup(*dtypes, tiling.kernel.row.size, grid=tiling.grid, **options)

        def run(grid: tuple[int, ...], *arguments: object) -> None:
            with torch.cuda.device(self.device):
                function[grid](*arguments, **options)

        return run

    def _bind(self, run: Callable[..., None], tiling: Tiling, memory: Memory) -> Callable[[], None]:
        def source_for(buffer: Buffer) -> Callable[[], torch.Tensor]:
            if buffer not in tiling.workspace:
                return memory.flat(buffer)
            # PyTorch's allocator hands the same memory from one launch to the next.
            return functools.partial(torch.empty, tiling.workspace_size(buffer), dtype=buffer.dtype, device=self.device)

        sources, grid, rows = [*map(source_for, parameters_of(tiling))], tiling.grid, tiling.kernel.row.size
        return lambda: run(grid, *[source() for source in sources], rows)

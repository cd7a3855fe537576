"""The back end of `torch.compile(model, backend="shardwright")`, which PyTorch finds by its entry point."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from shardwright.capture.graphs import Run, differentiated
from shardwright.compile.compiler import MOST_PROGRAMS
from shardwright.compile.function import Function
from shardwright.compile.options import KernelArguments, KernelOptions, check_names, kernel_options
from shardwright.errors import Error


def backend(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` are `backend`, `unfused` and `tune`, as for `sw.jit`."""
    if mode not in (None, "default"):
        raise Error(
            f"The shardwright back end has no mode {mode!r}. To time more kernels, pass options={{'tune': 30}}."
        )
    check_names("The shardwright back end", options or {}, KernelArguments)
    kernels = kernel_options(options or {})
    return differentiated(graph, examples, lambda stretch: _BySize(stretch, kernels))


class _BySize:
    """Kernels are made for fixed sizes. Once a stretch has met many, PyTorch runs it for the further ones."""

    def __init__(self, stretch: Run, options: KernelOptions) -> None:
        self._stretch, self._compiled = stretch, Function(stretch, (), None, None, options)
        self._sizes: set[Hashable] = set()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        sizes = tuple((x.shape, x.stride()) for x in arguments if isinstance(x, torch.Tensor))
        if sizes not in self._sizes and len(self._sizes) >= MOST_PROGRAMS:
            warnings.warn(
                f"Shardwright has compiled a graph for {MOST_PROGRAMS} sizes, and runs further ones through PyTorch. "
                "Pad the inputs to a few sizes.",
                stacklevel=2,
            )
            return self._stretch(*arguments)
        self._sizes.add(sizes)
        return self._compiled(*arguments)

"""One program of a function under some transformations, as a function of tensors that changes nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from shardwright.capture import Captured, levels
from shardwright.capture.steps import Results
from shardwright.ir import Number

Run = Callable[[list[Tensor], Sequence[Any], int], list[Tensor]]
"""Takes a program's tensors and constants, the numbers on its tape and a seed. Gives its new tensors."""
Build = Callable[[Captured], Run]
Seed = int | Tensor


def draw_seed() -> Seed:
    """A call's one draw from PyTorch's generator, which is how `torch.manual_seed` decides its randomness."""
    with levels.outside_torch_func():
        seed = torch.randint(1 << 62, (), device="cpu")
    return seed if levels.is_recorded() else int(seed)


class Variant:
    def __init__(self, captured: Captured, present: Sequence[bool], build: Build) -> None:
        """The program's outputs are the results that are `present`. It is built when it first runs."""
        self.captured, self.present, self.build = captured, present, build
        program, reaches = captured.program, iter(captured.graph.reaches)
        self.reaches = [next(reaches, frozenset()) if exists else frozenset() for exists in present]
        """For each result, the operands that its gradient flows to."""
        self.edges = sorted(frozenset[int]().union(*self.reaches))
        inputs = zip(captured.tensors, program.inputs, strict=False)
        returned = set(program.outputs)
        self.reads = [position for position, value in inputs if program.users[value] or value in returned]
        self.halves: tuple[Variant, Variant] | None = None
        """The two programs of the last plain backward pass. The first can run in place of this one."""

    @functools.cached_property
    def _run(self) -> Run:
        return self.build(self.captured)

    def serves(self, numbers: Sequence[Number]) -> bool:
        return self.captured.tape.replay(numbers) is not None

    def __call__(
        self, operands: Sequence[Tensor], numbers: Sequence[Number], seed: Seed | None, run: Run | None = None
    ) -> Results:
        if not any(self.present):
            return [None] * len(self.present)
        captured, written = self.captured, self.captured.program.updates.values()
        seed = draw_seed() if seed is None and captured.random else seed
        tensors = [operands[position] for position in captured.tensors]
        for position in written:
            tensors[position] = _laid_out(tensors[position], captured.layouts[position][0])
        replayed = cast(list[Any], captured.tape.replay(numbers))
        outputs = (run or self._run)([*tensors, *captured.constants], replayed, 0 if seed is None else int(seed))
        made = iter(outputs + [tensors[position] for position in written])
        return [next(made) if exists else None for exists in self.present]


def _laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy, for any strides: where elements share their memory, they are equal."""
    copy = tensor.new_empty_strided(tensor.shape, strides)
    first = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[first].copy_(tensor.detach()[first])
    return copy

"""A captured function: its program, and the Python work around it that each call repeats."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.capture.frame import Frame, Role
from shardwright.capture.host import Tape
from shardwright.ir import Boundary, Program, Strides


@dataclass(frozen=True)
class Output:
    """How eager PyTorch would hand over a tensor that the program makes."""

    role: Role
    strides: Strides
    device: torch.device
    requires_grad: bool


@dataclass(frozen=True)
class Call:
    """All that a recipe can draw on. `outputs` has the program's outputs that are not updates."""

    frame: Frame
    numbers: Sequence[Any]
    outputs: Sequence[torch.Tensor]


Recipe = Callable[[Call], Any]
"""Builds, for one call, a Python value that the function built while it was traced."""


@dataclass(frozen=True)
class Assignment:
    """Sets a key in one of the frame's scopes, or with no `value`, removes it."""

    scope: int
    key: Recipe
    value: Recipe | None


@dataclass(frozen=True, eq=False)
class Captured:
    """The program's inputs are the frame's `tensors`, the `constants`, the `numbers` and, if `random`, a seed.

    Its first outputs are described by `outputs`, and the rest are updates.
    """

    key: Hashable
    program: Program
    boundary: Boundary
    tape: Tape
    tensors: tuple[int, ...]
    constants: tuple[torch.Tensor, ...]
    layouts: tuple[tuple[Strides, torch.device], ...]
    """Of the tensors and the constants."""
    numbers: tuple[int, ...]
    random: bool
    outputs: tuple[Output, ...]
    host_updates: tuple[tuple[int, Recipe], ...]
    assignments: tuple[Assignment, ...]
    result: Recipe
    steady: Captured | None = None
    """What later calls will run, if this one creates state, as an optimizer's first step does."""

    def finish(self, call: Call) -> Any:
        """Repeats the function's changes to Python state, and builds what it returns."""
        result = self.result(call)
        for position, recipe in self.host_updates:
            call.frame.tensors[position].fill_(recipe(call))
        changed: dict[int, dict[Hashable, Any]] = {}
        for assignment in self.assignments:
            if assignment.scope not in changed:
                changed[assignment.scope] = call.frame.scopes[assignment.scope][0].read()
            if assignment.value is None:
                changed[assignment.scope].pop(assignment.key(call), None)
            else:
                changed[assignment.scope][assignment.key(call)] = assignment.value(call)
        for position, contents in changed.items():
            call.frame.scopes[position][0].write(contents)
        return result

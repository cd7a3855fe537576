"""The programs that stem from one capture of a function, each compiled when a transformation first needs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from shardwright.capture import Captured, Frame, levels
from shardwright.capture.derivation import Derived, Original
from shardwright.capture.modes import settings
from shardwright.capture.snapshots import Snapshot
from shardwright.capture.steps import Step, Vjp
from shardwright.capture.trace import Invoke
from shardwright.errors import Error
from shardwright.ir import Number
from shardwright.transform import residuals
from shardwright.transform.variants import Build, Run, Seed, Variant

_MOST_VARIANTS = 64


class Family:
    def __init__(self, captured: Captured, frame: Frame, invoke: Invoke, build: Build) -> None:
        self.original, self._build = Original(captured, frame, invoke), build
        self.plain = Variant(captured, [True] * len(captured.program.outputs), build)
        self._variants: dict[Hashable, list[tuple[Variant, Derived]]] = {}

    def variant(self, task: Task, operands: Sequence[Tensor]) -> Variant:
        layouts = tuple([(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in operands])
        key = task.steps, layouts, *settings()
        for variant, derived in self._variants.get(key, ()):
            if variant.serves(task.numbers) and derived.holds_for(task.snapshot):
                self.original.require_as_called(derived, task.snapshot)
                return variant
        derived = self.original.derive(task.snapshot, task.steps, operands, task.numbers)
        self.original.require_as_called(derived, task.snapshot)
        variant = Variant(derived.captured, derived.present, self._build)
        self._variants[key] = [(variant, derived), *self._variants.pop(key, ())][:_MOST_VARIANTS]
        if len(self._variants) > _MOST_VARIANTS:
            del self._variants[next(iter(self._variants))]
        return variant

    def halves(self, task: Task, step: Vjp, operands: Sequence[Tensor]) -> tuple[Variant, Variant]:
        """The forward and the backward pass of `task`. The `operands` end with the cotangents."""
        joint = self.variant(task.then(dataclasses.replace(step, keeps_results=True)), operands)
        if joint.halves is None:
            results, gradients = joint.present[: -len(step.wanted)], joint.present[-len(step.wanted) :]
            first, second = residuals.halves(joint.captured, len(operands) - len(step.given), sum(results))
            saved = [True] * (len(first.outputs) - sum(results))
            joint.halves = Variant(first, [*results, *saved], self._build), Variant(second, gradients, self._build)
        return joint.halves


@dataclass(frozen=True)
class Task:
    """One call of the function, under the transformations that have been met so far."""

    family: Family
    snapshot: Snapshot
    numbers: Sequence[Number]
    seed: Seed | None
    depth: int
    """The levels up to this one were in force during the call. Any other came later, around a backward pass."""
    run: Run | None
    """What runs the plain program, as long as there is no transformation."""
    adapts: bool
    """Whether the forward pass may be one that saves residuals."""
    steps: tuple[Step, ...] = ()
    versions: tuple[int, ...] = ()
    """Of the program's constants and then of the operands, as they were when a backward pass was first promised."""

    def then(self, step: Step) -> Task:
        return dataclasses.replace(self, steps=(*self.steps, step), run=None)

    def below(self, level: int) -> Task:
        return dataclasses.replace(self, depth=min(self.depth, level - 1)) if 0 < level <= self.depth else self

    def promised(self, operands: Sequence[Tensor]) -> Task:
        tensors = [*self.family.original.captured.constants, *operands][len(self.versions) :]
        return dataclasses.replace(self, versions=self.versions + tuple(map(levels.version_of, tensors)))

    def require_unchanged(self, variant: Variant, operands: Sequence[Tensor]) -> None:
        original, constants = self.family.original, self.family.original.captured.constants
        watched = [*range(-len(constants), 0), *variant.reads] if self.versions else []
        for position in (position for position in watched if position + len(constants) < len(self.versions)):
            tensor = constants[position] if position < 0 else operands[position]
            if levels.version_of(tensor) != self.versions[position + len(constants)]:
                name = original.names[position] if 0 <= position < len(original.names) else "a tensor"
                raise Error(
                    f"The backward pass of {original.title} needs {name}, which has been overwritten since the call. "
                    "Pass a clone, or run the backward pass first."
                )

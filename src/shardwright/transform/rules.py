"""Takes a call down through the transformations that are in force, innermost first, and runs the one program left.

Each level strips its own wrappers from the operands, adds its step to the task, and wraps what comes back. Reverse
mode instead leaves a node in the graph, whose backward pass is a task with one more step, and starts at the top again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from shardwright.capture import Frame
from shardwright.capture.introspection import functorch
from shardwright.capture.introspection.functorch import GradLevel, VmapLevel
from shardwright.errors import Error
from shardwright.ops.checks import AssumptionFailed
from shardwright.transform.programs import Run, Seed, TransformCache, TransformedCall, TransformedProgram
from shardwright.transform.retracing import is_variable
from shardwright.transform.transforms import Jvp, Results, Vjp, Vmap

Evaluate = Callable[[TransformedCall, list[Tensor]], Results]


def evaluate(task: TransformedCall, operands: list[Tensor]) -> Results:
    operands, level = [functorch.unwrap_dead(x) for x in operands], functorch.innermost_level()
    if isinstance(level, VmapLevel):
        return _batched(level, task, operands, evaluate)
    tangents = functorch.tangents_of(operands)
    if not tangents:
        return _undifferentiated(level, task, operands)
    # The operands keep their tangents, which a backward pass within the same dual level has to see.
    results = _undifferentiated(level, task.then(Jvp(tuple(tangents))), [*operands, *tangents.values()])
    return [y if y is None or dy is None else forward_ad.make_dual(y, dy) for y, dy in _paired(results)]


def _paired(results: Results) -> list[tuple[Tensor | None, Tensor | None]]:
    return list(zip(results[: len(results) // 2], results[len(results) // 2 :], strict=True))


def _batched(level: VmapLevel, task: TransformedCall, operands: list[Tensor], proceed: Evaluate) -> Results:
    pairs = [level.unwrap(x) for x in operands]
    inner, dims = [x for x, _ in pairs], tuple(dim for _, dim in pairs)
    # A batch of backward passes, as in `jacrev`, has to see the random numbers of the one forward pass.
    randomness = level.randomness if 0 < level.number <= task.depth else "same"
    with level.lowered():
        if all(dim is None for dim in dims) and (randomness == "same" or task.seed is None):
            return proceed(task.below(level.number), inner)
        results = proceed(task.then(Vmap(dims, level.size, randomness)).below(level.number), inner)
    return [shared if varying is None else level.wrap(varying) for varying, shared in _paired(results)]


def _undifferentiated(level: GradLevel, task: TransformedCall, operands: list[Tensor]) -> Results:
    """Once forward mode has been seen to."""
    if not level.number:
        older = functorch.legacy_vmap_level(operands)
        return _batched(older, task, operands, run_plain) if older else run_plain(task, operands)
    task, inner = task.below(level.number), [level.unwrap(x) for x in operands]
    with level.lowered():
        results = evaluate(task, inner)
    results = [None if y is None else level.wrap(y) for y in results]
    edges = [n for n, x in enumerate(operands) if x is not inner[n] and x.requires_grad and torch.is_grad_enabled()]
    ends = [n for n, y in enumerate(results) if y is not None and (y.is_floating_point() or y.is_complex())]
    return _Backward(task.promised(operands), operands, edges, ends).after(results) if edges else results


def run_plain(task: TransformedCall, operands: list[Tensor]) -> Results:
    """Where only plain reverse mode is left."""
    if task.run is None:
        operands = [functorch.materialize(x) for x in operands]
    variant = task.family.plain if task.run else task.family.variant(task, operands)
    if not (variant.edges and torch.is_grad_enabled()):
        return _compute(task, variant, operands)
    halves = (
        variant.halves if task.adapts and not (functorch.has_saved_tensors_hooks() or functorch.in_make_fx()) else None
    )
    halves = halves if halves and halves[0].serves(task.numbers) else None
    results, count = _compute(task, halves[0] if halves else variant, operands), len(variant.present)
    # A tensor that no gradient reaches, such as a module's last output, must not keep its own graph alive.
    edges = set(variant.edges) | functorch.tangents_of(operands).keys()
    kept = [x if n in edges or x.is_leaf else x.detach() for n, x in enumerate(operands)]
    ends = [number for number, reached in enumerate(variant.reaches) if reached]
    backward = _Backward(task.promised(operands), kept, variant.edges, ends, variant, halves, results[count:])
    return backward.after(results[:count])


def _compute(task: TransformedCall, variant: TransformedProgram, operands: Sequence[Tensor]) -> Results:
    task.require_unchanged(variant, operands)
    if functorch.in_make_fx():
        return _recorded(task, variant, operands)
    return variant(operands, task.numbers, task.seed, task.run if variant is task.family.plain else None)


def _recorded(task: TransformedCall, variant: TransformedProgram, operands: Sequence[Tensor]) -> Results:
    """The traced graph gets the whole task as one call, so it can be transformed like any other graph."""
    steps = tuple(replace(step, creates_graph=True) if isinstance(step, Vjp) else step for step in task.steps)
    again = replace(task, steps=steps, depth=0, versions=())

    def compiled(tensors: list[Tensor], seed: Seed | None) -> Results:
        return evaluate(replace(again, seed=seed), list(tensors))

    return functorch.record_call(
        compiled,
        ([functorch.without_tangent(x) for x in operands], task.seed),
        lambda: variant(operands, task.numbers, task.seed),
    )


@dataclass(frozen=True)
class _Backward:
    """Takes the gradients of the results at `ends` to the operands at `edges`."""

    task: TransformedCall
    operands: list[Tensor]
    edges: Sequence[int]
    ends: Sequence[int]
    variant: TransformedProgram | None = None
    """What ran, under plain autograd."""
    halves: tuple[TransformedProgram, TransformedProgram] | None = None
    residuals: Sequence[Tensor | None] = ()

    def after(self, results: Results) -> Results:
        sources = [functorch.without_tangent(self.operands[edge]) for edge in self.edges]
        functorch.with_backward([y for end in self.ends if (y := results[end]) is not None], sources, self)
        return results

    def __call__(self, gradients: Sequence[Tensor | None], needed: Sequence[bool]) -> Results:
        given = {end: x for end, x in zip(self.ends, gradients, strict=True) if x is not None}
        reached = set[int]().union(*(self.variant.reaches[end] if self.variant else self.edges for end in given))
        wanted = tuple(edge for edge, need in zip(self.edges, needed, strict=True) if need and edge in reached)
        try:
            found = dict(zip(wanted, self._gradients(wanted, given), strict=True)) if wanted else {}
        except AssumptionFailed:
            raise Error(
                f"The backward pass of {self.task.family.original.title} branches on a value that is not finite. "
                "Call backward() inside the compiled function."
            ) from None
        return [found.get(edge) for edge in self.edges]

    def _gradients(self, wanted: tuple[int, ...], given: dict[int, Tensor]) -> Results:
        task, step = self.task, Vjp(wanted, tuple(given), torch.is_grad_enabled())
        cotangents = [functorch.unwrap_dead(x) for x in given.values()]
        operands = [*self.operands, *cotangents]
        if (
            step.creates_graph
            or not self.variant
            or functorch.is_transformed(operands)
            or functorch.legacy_vmap_level(operands)
        ):
            return evaluate(task.then(step), operands)
        operands = [*self.operands, *map(functorch.materialize, cotangents)]
        forward, backward = halves = self.variant.halves = task.family.halves(task, step, operands)
        ready = halves is self.halves
        residuals = self.residuals if ready else _compute(task, forward, operands)[len(self.variant.present) :]
        return _compute(task, backward, [*operands, *(x for x in residuals if x is not None)])


def call(family: TransformCache, frame: Frame, seed: Seed | None, run: Run | None = None, adapts: bool = True) -> Any:
    """The programs work on copies of what the function overwrites, and only this writes the new contents back.

    `run` runs the plain program, where no transformation is in force. Only if the call `adapts` may another, which
    saves residuals, run in its place.
    """
    original, tensors, numbers = family.original, frame.tensors, frame.host_inputs()
    captured, differentiating = original.captured, torch.is_grad_enabled() or bool(family.plain.edges)
    task = TransformedCall(
        family, original.snapshot(frame), numbers, seed, functorch.innermost_level().number, run, adapts
    )
    for position in family.plain.edges:
        if not tensors[position].requires_grad:  # The function itself makes it a variable.
            tensors[position].requires_grad_()
    with torch.set_grad_enabled(differentiating):
        operands = list(tensors)
        for position in original.written:
            operands[position] = tensors[position].clone()
        results = cast(list[Tensor], (run_plain if run else evaluate)(task, operands))
    outputs = results[: len(captured.outputs)]
    for position, contents in zip(original.written, results[len(outputs) :], strict=True):
        with torch.set_grad_enabled(differentiating and not is_variable(tensors[position])):
            tensors[position].copy_(contents)
    flat = captured.flatten(frame)
    assert flat is not None
    return captured.unflatten(flat, outputs)

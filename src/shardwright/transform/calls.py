"""A call whose results have a graph, or that is made under a transformation."""

from typing import Any, cast

import torch
from torch import Tensor

from shardwright.capture import Frame, levels
from shardwright.capture.captured import Call
from shardwright.capture.derivation import is_variable
from shardwright.transform import rules
from shardwright.transform.family import Family, Task
from shardwright.transform.variants import Run, Seed


def call(family: Family, frame: Frame, seed: Seed | None, run: Run | None = None, adapts: bool = True) -> Any:
    """The programs work on copies of what the function overwrites, and only this writes the new contents back.

    `run` runs the plain program, where no transformation is in force. Only if the call `adapts` may another, which
    saves residuals, run in its place.
    """
    original, tensors, numbers = family.original, frame.tensors, frame.host_inputs()
    captured, differentiating = original.captured, torch.is_grad_enabled() or bool(family.plain.edges)
    task = Task(family, original.snapshot(frame), numbers, seed, levels.innermost().number, run, adapts)
    for position in family.plain.edges:
        if not tensors[position].requires_grad:  # The function itself makes it a variable.
            tensors[position].requires_grad_()
    with torch.set_grad_enabled(differentiating):
        operands = list(tensors)
        for position in original.written:
            operands[position] = tensors[position].clone()
        results = cast(list[Tensor], (rules.run if run else rules.evaluate)(task, operands))
    outputs = results[: len(captured.outputs)]
    for position, contents in zip(original.written, results[len(outputs) :], strict=True):
        with torch.set_grad_enabled(differentiating and not is_variable(tensors[position])):
            tensors[position].copy_(contents)
    return captured.finish(Call(frame, cast(list[Any], captured.tape.replay(numbers)), outputs))

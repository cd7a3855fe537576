"""Marks the inputs of which each rank passes its own rows, and finds those rows again in the outputs."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from shardwright.capture import Captured, Frame
from shardwright.capture.reconstruction import value_at
from shardwright.ir.bindings import HINTS, with_sizes
from shardwright.ir.structure import Rows
from shardwright.plan.passes.checks import shard_checks
from shardwright.plan.passes.masking import mask_selections
from shardwright.runtime.rows import local_rows
from shardwright.sharding.batch import row_ranges
from shardwright.sharding.dimensions import DimensionTracer

_ROWS_OF_OUTPUTS: MutableMapping[Captured, dict[int, tuple[int, int]]] = weakref.WeakKeyDictionary()


def with_row_inputs(captured: Captured, frame: Frame) -> Captured:
    """The capture, with the frame's proxies as inputs that arrive split."""
    given = local_rows([frame.tensors[position] for position in captured.tensors])
    rows = {captured.program.inputs[position].name: own.rows for position, own in given.items()}
    return _with_rows(captured, rows) if rows else captured


def _with_rows(captured: Captured, named: Mapping[str, Rows]) -> Captured:
    inputs = enumerate(captured.program.inputs[: len(captured.tensors)])
    rows = {position: named[value.name] for position, value in inputs if value.name in named}
    return dataclasses.replace(
        captured,
        program=shard_checks(captured.program, rows),
        boundary=dataclasses.replace(captured.boundary, rows=rows),
        steady=captured.steady and _with_rows(captured.steady, named),
    )


def local_outputs(captured: Captured, frame: Frame, result: object, rank: int) -> dict[int, Callable[[], torch.Tensor]]:
    """After a call, a function that copies out this rank's rows for each output that has the batch's, by its `id`."""
    if captured not in _ROWS_OF_OUTPUTS:
        _ROWS_OF_OUTPUTS[captured] = _rows_of_outputs(captured)
    given = local_rows([frame.tensors[position] for position in captured.tensors])
    parts: dict[int, Callable[[], torch.Tensor]] = {}
    for position, (dim, source) in _ROWS_OF_OUTPUTS[captured].items():
        root, _ = address = captured.outputs[position].address
        contents: Any = root and {root[0]: frame.scope(root[0]).read()}
        whole = value_at(address, result, contents)
        parts[id(whole)] = functools.partial(_local_part, whole, dim, given[source].rows.counts, rank)
    return parts


def _local_part(whole: torch.Tensor, dim: int, counts: Sequence[int], rank: int) -> torch.Tensor:
    """A row may be a run of elements, as after `flatten`."""
    own, run = row_ranges(counts)[rank], whole.shape[dim] // sum(counts)
    return whole.narrow(dim, own.start * run, len(own) * run).clone()


def _rows_of_outputs(captured: Captured) -> dict[int, tuple[int, int]]:
    """For each output that has an input's rows once, and in order: along which dimension, and which input's."""
    program, boundary = with_sizes(mask_selections(captured.program, at_any_cost=True), HINTS), captured.boundary
    outputs = {n: x for n, x in enumerate(program.outputs[: len(captured.outputs)]) if n not in boundary.created}
    dimensions = DimensionTracer(program, set(outputs.values()), ())
    found: dict[int, tuple[int, int]] = {}
    for source, rows in boundary.rows.items():
        loop = dimensions.loop(program.inputs[source], rows.dim)
        for position, value in outputs.items():
            stretches = list(loop.inputs.get(value, ()))
            if loop.size and [stretch[1:] for stretch in stretches] == [(1, loop.size)]:
                found.setdefault(position, (stretches[0].of, source))
    return found

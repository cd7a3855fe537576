"""How a program takes the inputs of which each rank passes its own rows."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from shardwright.capture import Captured, Frame
from shardwright.capture.reconstruction import value_at
from shardwright.cluster.group import WORLD
from shardwright.frontends.pipeline import Target
from shardwright.ir.structure import Rows
from shardwright.plan.passes.checks import shard_checks
from shardwright.runtime.dealing import RowTransfer, local_rows, redistribute_rows
from shardwright.sharding.batch import row_ranges, shard_ranges
from shardwright.sharding.dimensions import DimensionTracer

_ROWS_OF_OUTPUTS: MutableMapping[Captured, dict[int, tuple[int, int]]] = weakref.WeakKeyDictionary()


def with_row_inputs(captured: Captured, frame: Frame) -> Captured:
    """The capture, with the frame's stand-ins as inputs that arrive split."""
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


def own_parts(captured: Captured, frame: Frame, result: Any) -> dict[int, Callable[[], torch.Tensor]]:
    """After a call, by the `id` of each output that has the batch's rows: what copies out this rank's own."""
    if captured not in _ROWS_OF_OUTPUTS:
        _ROWS_OF_OUTPUTS[captured] = _rows_of_outputs(captured)
    given = local_rows([frame.tensors[position] for position in captured.tensors])
    parts: dict[int, Callable[[], torch.Tensor]] = {}
    for position, (dim, source) in _ROWS_OF_OUTPUTS[captured].items():
        root, _ = address = captured.outputs[position].address
        contents: Any = root and {root[0]: frame.scope(root[0]).read()}
        whole = value_at(address, result, contents)
        parts[id(whole)] = functools.partial(_own_part, whole, dim, given[source].rows.counts)
    return parts


def _own_part(whole: torch.Tensor, dim: int, counts: Sequence[int]) -> torch.Tensor:
    """A row may be a run of elements, as after `flatten`."""
    own, run = row_ranges(counts)[WORLD.rank], whole.shape[dim] // sum(counts)
    return whole.narrow(dim, own.start * run, len(own) * run).clone()


def _rows_of_outputs(captured: Captured) -> dict[int, tuple[int, int]]:
    """For each output that has an input's rows once, and in order: along which dimension, and which input's."""
    program, boundary = captured.program, captured.boundary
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


class RowScatter:
    """Brings each rank the rows that the plan gives it, and takes back those that the program has overwritten.

    The ranks' counts may differ from call to call, as long as they add up to the same.
    """

    def __init__(self, captured: Captured, target: Target) -> None:
        program, plan, self._device = captured.program, target.plan, target.device
        self._dims = {position: rows.dim for position, rows in captured.boundary.rows.items()}
        self._taken = {
            position: shard_ranges(rows, plan.decisions.inputs[position], plan.mesh)
            for position, rows in captured.boundary.rows.items()
            if plan is not None
        }
        self._updated = [position for position in program.updates.values() if position in self._dims]
        self._read = [n for n in self._dims if program.users[program.inputs[n]] or program.inputs[n] in program.outputs]
        """The rows of any other need not travel."""
        self._shapes = {position: program.inputs[position].shape for position in self._dims}
        self._rank = target.rank

    def own(self, given: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """The caller's tensors in place of the stand-ins, or None if the program joins other dimensions."""
        found = local_rows(given)
        if {position: own.rows.dim for position, own in found.items()} != self._dims:
            return None
        return [found[at].tensor if at in found else x for at, x in enumerate(given)] if found else given

    def deal(self, given: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Collective. This rank's shares in place of the stand-ins."""
        if not self._dims:
            return given
        found = local_rows(given)
        deals = [
            RowTransfer(found[n].tensor, self._dims[n], row_ranges(found[n].rows.counts), self._taken[n])
            for n in self._read
        ]
        shares = dict(zip(self._read, redistribute_rows(deals, self._device), strict=True))
        for position in self._dims.keys() - shares.keys():
            shape = list(self._shapes[position])
            shape[self._dims[position]] = len(self._taken[position][self._rank])
            shares[position] = torch.empty(shape, dtype=given[position].dtype, device=self._device)
        return [shares.get(position, tensor) for position, tensor in enumerate(given)]

    def give_back(self, given: Sequence[torch.Tensor], shares: Sequence[torch.Tensor]) -> None:
        """Collective."""
        if not self._updated:
            return
        found = local_rows(given)
        deals = [
            RowTransfer(shares[n], self._dims[n], self._taken[n], row_ranges(found[n].rows.counts))
            for n in self._updated
        ]
        with torch.no_grad():
            for position, rows in zip(self._updated, redistribute_rows(deals, self._device), strict=True):
                found[position].tensor.copy_(rows)

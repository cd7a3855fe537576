"""Turns a fusion group into a kernel: splits each stage's loops at the row, and merges equal loop nests."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from shardwright.fuse.grouping import FusionGroup
from shardwright.fuse.layouts import index_of
from shardwright.fuse.loop_ir import Buffer, Kernel, LoopNest, ScalarBuilder, Store, topological_order
from shardwright.fuse.stages import Stage
from shardwright.ir import Index
from shardwright.ir.index import Atom, Digit, Variable
from shardwright.ir.sizes import hint

_MOST_SCRATCH = 5 << 16
"""Bytes for all of a kernel's scratch buffers, which lie on the stack unless their size is symbolic."""
_SHORTEST_SPLIT = 16


@dataclass
class _OpenNest:
    loops: tuple[Variable, ...]
    builder: ScalarBuilder = field(default_factory=lambda: ScalarBuilder({}))
    stores: list[Store] = field(default_factory=list)


class _RowStage:
    """A stage's loops in terms of the kernel's row and the loops within it."""

    def __init__(self, stage: Stage, row: Variable, scratch: dict[Buffer, Buffer]) -> None:
        self.stage, self.row, self.scratch = stage, row, scratch
        self.variables: dict[Variable, Index] = {}
        self.within: dict[Atom, Variable | None] = {}
        loops: list[Variable] = []
        left = row.size
        for loop in stage.loops:
            in_row = loop.size if loop.size % left else left
            left //= in_row
            inner = Variable(f"i{len(loops)}", loop.size // in_row)
            loops += [inner] if inner.size != 1 else []
            digit = Index.of(row if in_row == row.size else Digit(Index.of(row), left, in_row))
            self.variables[loop] = Index.combine([(digit, inner.size), (Index.of(inner), 1)])
            if in_row != 1:
                self.within[loop] = inner if inner.size != 1 else None
        self.loops = tuple(loops)
        self.variables.update((inner, Index.of(inner)) for inner in loops)

    def refine(self, candidates: Sequence[tuple[Variable, ...]]) -> None:
        """Takes the first of `candidates` that only splits the stage's own loops, so that the two can share a nest."""
        for candidate in candidates:
            parts = _split(self.loops, candidate)
            if parts is None or candidate == self.loops:
                continue
            # Splitting a reduction's innermost loop would change its order, and a short loop vectorises badly.
            if len(parts[-1]) == 1 or (
                self.stage.store.reduction is None and hint(candidate[-1].size) >= _SHORTEST_SPLIT
            ):
                finer = {self.row: Index.of(self.row)} | dict(zip(self.loops, index_of(parts), strict=True))
                self.variables = {
                    old: at.substitute(finer, lambda scalar: scalar) for old, at in self.variables.items()
                }
                self.loops = candidate
                return

    def relocate(self, buffer: Buffer, address: Index) -> tuple[Buffer, Index]:
        """Redirects an access to the buffer's scratch version, if it has one, whose addresses leave out the row."""
        if buffer not in self.scratch:
            return buffer, address
        terms = [(self.within.get(atom, atom), step) for atom, step in address.terms]
        return self.scratch[buffer], Index(tuple((atom, step) for atom, step in terms if atom), address.offset)

    def store_in(self, nest: _OpenNest) -> Store:
        store = self.stage.store
        buffer, address = self.relocate(store.buffer, store.address)
        value = nest.builder.translate(store.value, self.variables, self.relocate)
        return Store(buffer, address.substitute(self.variables, lambda scalar: scalar), value, store.reduction)


def _split(loops: Sequence[Variable], finer: Sequence[Variable]) -> list[list[Variable]] | None:
    """The run of `finer` loops that makes up each of `loops`, if there is one."""
    parts: list[list[Variable]] = []
    rest = list(finer)
    for loop in loops:
        parts.append([])
        while rest and math.prod(part.size for part in parts[-1]) != loop.size:
            parts[-1].append(rest.pop(0))
        if math.prod(part.size for part in parts[-1]) != loop.size:
            return None
    return None if rest else parts


def build_kernel(group: FusionGroup, private: Collection[Buffer]) -> Kernel:
    """The group's kernel. A `private` buffer is used only in the group, so it shrinks to one row or to a register."""
    row = Variable("row", group.rows)
    loaded = set(group.reads)
    eligible = sorted((b for b in group.writes if b in private and b in loaded), key=lambda buffer: buffer.nbytes)
    totals = zip(
        eligible, itertools.accumulate(buffer.nbytes // (hint(row.size) or 1) for buffer in eligible), strict=True
    )
    scratch = {b: Buffer(b.size // row.size, b.dtype) for b, total in totals if total <= _MOST_SCRATCH}
    nests: list[_OpenNest] = []
    stages = [_RowStage(stage, row, scratch) for stage in group.stages]
    candidates = sorted(dict.fromkeys(stage.loops for stage in stages), key=len, reverse=True)
    for stage in stages:
        stage.refine(candidates)
        _place(stage, nests)
    needed = {s.buffer for nest in nests for s in topological_order(store.value for store in nest.stores)}
    unread = {scratch.get(buffer, buffer) for buffer in private} - needed
    closed = [
        LoopNest(nest.loops, tuple(store for store in nest.stores if store.buffer not in unread)) for nest in nests
    ]
    return Kernel(
        row,
        tuple(nest for nest in closed if nest.stores),
        tuple(buffer for buffer in scratch.values() if buffer not in unread),
        tuple(dict.fromkeys(stage.node for stage in group.stages)),
        tuple(dict.fromkeys(group.refusals.values())),
    )


def _place(stage: _RowStage, nests: list[_OpenNest]) -> None:
    """Adds the stage to the first nest with its loops in which all that it loads is ready, or else to a new one."""
    nests.append(_OpenNest(stage.loops))
    for position, nest in enumerate(nests):
        if nest.loops == stage.loops:
            store = stage.store_in(nest)
            if not _loads_from(store, nests[position:]):
                nest.stores.append(store)
                if store.reduction is None:
                    nest.builder.written[store.buffer, store.address] = store.value
                break
    if not nests[-1].stores:
        nests.pop()


def _loads_from(store: Store, nests: Sequence[_OpenNest]) -> bool:
    pending = {other.buffer for nest in nests for other in nest.stores}
    return any(scalar.buffer in pending for scalar in topological_order([store.value]))

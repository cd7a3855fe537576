"""Turns a group of stages into a kernel: deals their loops into rows, and merges those that run alike."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from shardwright.fuse.formulas import Formulas
from shardwright.fuse.grouping import Group
from shardwright.fuse.layouts import index_of
from shardwright.fuse.nest import Buffer, Kernel, Pass, Store, in_order
from shardwright.fuse.stages import Stage
from shardwright.ir import Index
from shardwright.ir.index import Atom, Digit, Variable

_MOST_SCRATCH = 5 << 16
"""Bytes for all of a kernel's scratch buffers, which lie on the stack."""
_SHORTEST_SPLIT = 16


@dataclass
class _OpenPass:
    loops: tuple[Variable, ...]
    formulas: Formulas = field(default_factory=lambda: Formulas({}))
    stores: list[Store] = field(default_factory=list)


class _Dealt:
    """A stage's loops in terms of the kernel's row and the loops within it."""

    def __init__(self, stage: Stage, row: Variable, scratch: dict[Buffer, Buffer]) -> None:
        self.stage, self.row, self.scratch = stage, row, scratch
        self.variables: dict[Variable, Index] = {}
        self.within: dict[Atom, Variable | None] = {}
        loops: list[Variable] = []
        left = row.size
        for loop in stage.loops:
            dealt = min(left, loop.size)
            left //= dealt
            inner = Variable(f"i{len(loops)}", loop.size // dealt)
            loops += [inner] if inner.size > 1 else []
            digit = Index.of(row if dealt == row.size else Digit(Index.of(row), left, dealt))
            self.variables[loop] = Index.combine([(digit, inner.size), (Index.of(inner), 1)])
            if dealt > 1:
                self.within[loop] = inner if inner.size > 1 else None
        self.loops = tuple(loops)
        self.variables.update((inner, Index.of(inner)) for inner in loops)

    def refine(self, nests: Sequence[tuple[Variable, ...]]) -> None:
        """Takes the first of `nests` that only splits the stage's own loops, so that the two can share a pass."""
        for nest in nests:
            parts = _split(self.loops, nest)
            if parts is None or nest == self.loops:
                continue
            # Splitting a reduction's innermost loop would change its order, and a short loop vectorises badly.
            if len(parts[-1]) == 1 or (self.stage.store.reduction is None and nest[-1].size >= _SHORTEST_SPLIT):
                finer = {self.row: Index.of(self.row)} | dict(zip(self.loops, index_of(parts), strict=True))
                self.variables = {
                    old: at.substitute(finer, lambda scalar: scalar) for old, at in self.variables.items()
                }
                self.loops = nest
                return

    def relocate(self, buffer: Buffer, address: Index) -> tuple[Buffer, Index]:
        """An address in a scratch buffer leaves out the row."""
        if buffer not in self.scratch:
            return buffer, address
        terms = [(self.within.get(atom, atom), step) for atom, step in address.terms]
        return self.scratch[buffer], Index(tuple((atom, step) for atom, step in terms if atom), address.offset)

    def store_in(self, pass_: _OpenPass) -> Store:
        store = self.stage.store
        buffer, address = self.relocate(store.buffer, store.address)
        value = pass_.formulas.translate(store.value, self.variables, self.relocate)
        return Store(buffer, address.substitute(self.variables, lambda scalar: scalar), value, store.reduction)


def _split(loops: Sequence[Variable], finer: Sequence[Variable]) -> list[list[Variable]] | None:
    """The run of `finer` loops that makes up each of `loops`, if there is one."""
    parts: list[list[Variable]] = []
    rest = list(finer)
    for loop in loops:
        parts.append([])
        while rest and math.prod(part.size for part in parts[-1]) < loop.size:
            parts[-1].append(rest.pop(0))
        if math.prod(part.size for part in parts[-1]) != loop.size:
            return None
    return None if rest else parts


def build_kernel(group: Group, private: Collection[Buffer]) -> Kernel:
    """Nothing outside the group touches a `private` buffer, so it shrinks to one row, or to a register."""
    row = Variable("row", group.rows)
    loaded = set(group.reads)
    eligible = sorted((b for b in group.writes if b in private and b in loaded), key=lambda buffer: buffer.nbytes)
    totals = zip(eligible, itertools.accumulate(buffer.nbytes // row.size for buffer in eligible), strict=True)
    scratch = {b: Buffer(b.size // row.size, b.dtype) for b, total in totals if total <= _MOST_SCRATCH}
    passes: list[_OpenPass] = []
    dealt = [_Dealt(stage, row, scratch) for stage in group.stages]
    nests = sorted(dict.fromkeys(each.loops for each in dealt), key=len, reverse=True)
    for each in dealt:
        each.refine(nests)
        _place(each, passes)
    needed = {s.buffer for pass_ in passes for s in in_order(store.value for store in pass_.stores)}
    unread = {scratch.get(buffer, buffer) for buffer in private} - needed
    closed = [Pass(p.loops, tuple(store for store in p.stores if store.buffer not in unread)) for p in passes]
    return Kernel(
        row,
        tuple(pass_ for pass_ in closed if pass_.stores),
        tuple(buffer for buffer in scratch.values() if buffer not in unread),
        tuple(dict.fromkeys(stage.node for stage in group.stages)),
        tuple(dict.fromkeys(group.refusals.values())),
    )


def _place(dealt: _Dealt, passes: list[_OpenPass]) -> None:
    """Adds the stage to the first pass with its loops in which all that it loads is ready, or else to a new one."""
    passes.append(_OpenPass(dealt.loops))
    for position, pass_ in enumerate(passes):
        if pass_.loops == dealt.loops:
            store = dealt.store_in(pass_)
            if not _loads_from(store, passes[position:]):
                pass_.stores.append(store)
                if store.reduction is None:
                    pass_.formulas.written[store.buffer, store.address] = store.value
                break
    if not passes[-1].stores:
        passes.pop()


def _loads_from(store: Store, passes: Sequence[_OpenPass]) -> bool:
    pending = {other.buffer for pass_ in passes for other in pass_.stores}
    return any(scalar.buffer in pending for scalar in in_order([store.value]))

"""Stages: the loop nest that fills one buffer, before any are fused."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shardwright.fuse.layouts import index_of, order_along
from shardwright.fuse.loop_ir import Buffer, LoopNest, Scalar, ScalarBuilder, Store, StridedView, topological_order
from shardwright.ir import Index, Kind, Node, Value
from shardwright.ir.index import Digit, Variable, dense_strides, over
from shardwright.ir.sizes import hint, is_known_at_most
from shardwright.ops.reductions import Reduce
from shardwright.ops.views import Concatenate

_COLUMN_BLOCK = 32
"""Rows that a column sum adds up in one go. Summing in blocks bounds the error, and gives threads their work."""
_FLAT_BLOCK = 1 << 14


@dataclass(frozen=True, eq=False)
class Stage:
    """One loop nest with one store. A reduction has kept loops, then reduced ones, and perhaps a last kept one."""

    loops: tuple[Variable, ...]
    store: Store
    node: Node

    @cached_property
    def loads(self) -> list[tuple[Buffer, Index]]:
        return LoopNest(self.loops, (self.store,)).loads

    @property
    def iterations(self) -> int:
        return math.prod(loop.size for loop in self.loops)

    def is_reduced(self, loop: Variable) -> bool:
        return self.store.address.coefficient(loop) == 0

    @cached_property
    def rows(self) -> int:
        """The most independent rows that the stage falls into, if each is to keep a loop worth vectorising."""
        if self.store.reduction is None:
            return math.prod(loop.size for loop in self.loops[:-1] or self.loops)
        first = next((depth for depth, loop in enumerate(self.loops) if self.is_reduced(loop)), len(self.loops))
        return math.prod(loop.size for loop in self.loops[:first])

    def substitute(self, loops: Sequence[Variable], variables: Mapping[Variable, Index]) -> Stage:
        """The stage over other loops. Old loops that `variables` leaves out stay as they are."""
        variables = {loop: Index.of(loop) for loop in self.loops} | dict(variables)
        address = self.store.address.substitute(variables, lambda scalar: scalar)
        store = replace(self.store, address=address, value=ScalarBuilder({}).translate(self.store.value, variables))
        return Stage(tuple(loop for loop in loops if loop.size != 1), store, self.node)


def stages_of(
    node: Node,
    windows: Mapping[Value, StridedView],
    choose_window: Callable[[Sequence[int]], StridedView],
    workers: int,
) -> tuple[StridedView, list[Stage]]:
    """The stages that compute a node's result. `choose_window` is told the order of dimensions that would suit them."""
    op = node.op
    parts = node.operands if op.kind in (Kind.REDUCTION, Kind.CONCATENATION) else node.results
    formulas = [_formula(part, windows) for part in parts]
    leading = [_leading_address(value) for _, value in formulas]
    widest = max(range(len(parts)), key=lambda part: hint(parts[part].type.numel) if leading[part] else 0)
    window = choose_window(order_along(leading[widest], formulas[widest][0]))
    stages, start = [], 0
    for part, (dims, value), address in zip(parts, formulas, leading, strict=True):
        index = index_of(dims)
        if isinstance(op, Reduce):
            index = [Index() if dim in op.dims else at for dim, at in enumerate(index)]
        elif isinstance(op, Concatenate):
            index[op.dim] = Index.combine([(index[op.dim], 1)], start)
            start += part.shape[op.dim]
        store = Store(window.buffer, window.address(index), value, op.reduction if isinstance(op, Reduce) else None)
        if isinstance(op, Reduce):
            stages += _reduction(
                Stage(tuple(loop for dim in order_along(address, dims) for loop in dims[dim]), store, node), workers
            )
        elif part.type.numel:
            loops = sorted(
                (loop for dim in dims for loop in dim), key=lambda loop: -hint(store.address.coefficient(loop))
            )
            stages.append(_collapse(Stage(tuple(loops), store, node)))
    return window, stages


def _formula(value: Value, windows: Mapping[Value, StridedView]) -> tuple[list[list[Variable]], Scalar]:
    return over(value.shape, lambda index: ScalarBuilder(windows).read(value, index))


def _leading_address(value: Scalar) -> Index | None:
    """The address of the load that touches the most memory."""
    loads = [scalar for scalar in topological_order([value]) if scalar.buffer is not None and scalar.index is not None]

    def bytes_touched(load: Scalar) -> int:
        assert load.index is not None
        return hint(math.prod(atom.size for atom, _ in load.index.terms)) * load.dtype.itemsize

    return max(loads, key=bytes_touched).index if loads else None


def _collapse(stage: Stage) -> Stage:
    """Joins neighbouring loops that every index runs through as one."""
    if len(stage.loops) < 2:
        return stage
    indices = [
        stage.store.address,
        *(scalar.index for scalar in topological_order([stage.store.value]) if scalar.index),
    ]
    indices += [atom.of for index in indices for atom in index.atoms() if isinstance(atom, Digit)]
    runs = [[stage.loops[0]]]
    for loop in stage.loops[1:]:
        if all(index.coefficient(runs[-1][-1]) == index.coefficient(loop) * loop.size for index in indices):
            runs[-1].append(loop)
        else:
            runs.append([loop])
    if len(runs) == len(stage.loops):
        return stage
    loops = [Variable(run[-1].name, math.prod(loop.size for loop in run)) for run in runs]
    variables = {loop: Index() for run in runs for loop in run}
    return stage.substitute(loops, variables | {run[-1]: Index.of(loop) for run, loop in zip(runs, loops, strict=True)})


def _reduction(stage: Stage, workers: int, is_partial: bool = False) -> list[Stage]:
    """Orders a reduction's loops, given in memory order, and splits a long one into partial sums over blocks.

    The order of additions depends on these loops alone, and not on the number of threads. With a symbolic length, there
    may be no whole block, and the last one may be empty.
    """
    stage = _collapse(stage)
    kept = [loop for loop in stage.loops if not stage.is_reduced(loop)]
    reduced = [loop for loop in stage.loops if stage.is_reduced(loop)]
    if not reduced:
        return [Stage(stage.loops, replace(stage.store, reduction=None), stage.node)]
    columns = [kept.pop()] if kept and kept[-1] == stage.loops[-1] else []
    stage = Stage((*kept, *reduced, *columns), stage.store, stage.node)
    block, count = _COLUMN_BLOCK if columns else _FLAT_BLOCK, math.prod(loop.size for loop in reduced)
    is_short = hint(count) <= 2 * block if is_partial or not columns else is_known_at_most(count, 2 * block)
    if is_short or (not columns and hint(stage.rows) >= 2 * workers):
        return [stage]
    inner: list[Variable] = []
    while is_known_at_most(reduced[-1].size, block):
        block //= reduced[-1].size
        inner.insert(0, reduced.pop())
    cut = reduced.pop()
    block = next((size for size in range(block, block // 2, -1) if cut.size % size == 0), block)
    blocks, rest = divmod(cut.size, block)
    outer, within, every = Variable("block", blocks), Variable("within", block), Variable("every", blocks + bool(rest))
    spread = [*kept, *reduced, every, *columns]
    partial = Buffer(math.prod(loop.size for loop in spread), stage.store.buffer.dtype)

    def partial_address(which: Index) -> Index:
        index = [which if loop is every else Index.of(loop) for loop in spread]
        return Index.combine(zip(index, dense_strides([loop.size for loop in spread]), strict=True))

    def piece(over_blocks: list[Variable], loop: Variable, which: Index) -> Stage:
        position = Index.combine([(which, block), (Index.of(loop), 1)])
        part = stage.substitute([*kept, *reduced, *over_blocks, loop, *inner, *columns], {cut: position})
        reduction = stage.store.reduction if loop.size != 1 or inner else None
        return Stage(part.loops, Store(partial, partial_address(which), part.store.value, reduction), stage.node)

    pieces = [piece([outer], within, Index.of(outer))]
    pieces += [piece([], Variable("within", rest), Index((), blocks))] if rest else []
    final = replace(stage.store, value=ScalarBuilder({}).load(partial, partial_address(Index.of(every))))
    return pieces + _reduction(
        Stage(tuple(loop for loop in spread if loop.size != 1), final, stage.node), workers, True
    )

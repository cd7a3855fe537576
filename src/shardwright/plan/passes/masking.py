"""Rewrites a selection into work on all the rows, with the mask applied wherever rows are combined.

`x[mask].mean()` becomes `where(mask, x, 0).sum() / mask.sum()`. The count then never reaches the host, no rows move
between ranks, and all of it fuses. The rows that were left out hold anything, even NaN, but no result reads them.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from shardwright.ir import Kind, Node, Program, Value, literal, simplify, stamp
from shardwright.ir.bindings import substitute
from shardwright.ir.counts import counts_in, counts_of, with_counts
from shardwright.ir.op import next_serial
from shardwright.ir.sizes import SizeSymbol, hint, terms_of
from shardwright.ops import elementwise as e
from shardwright.ops.checks import Check, CheckIndices
from shardwright.ops.contractions import Matmul
from shardwright.ops.creation import Iota, iota, positions
from shardwright.ops.indexing import Gather, ScatterSum
from shardwright.ops.reductions import Reduce
from shardwright.ops.selections import SIZE_FUNCTIONS, CheckSize, ranks_of, true_elements
from shardwright.ops.views import Reshape, along, broadcast, reshape, unreshaped

_LIGHT = 4
"""The operations for each element up to which a library call costs no more than moving its rows would."""


class _NeedsRows(Exception):
    """Something needs the selected rows next to each other, or is too costly to do for the others too."""


def mask_selections(program: Program, at_any_cost: bool = False) -> Program:
    """Leaves a selection whose rows go through products, which are worth skipping, unless it is `at_any_cost`."""
    counts = [count for node in program.nodes if (count := node.op.found_size)]
    masked, users = program, _users(program) if counts else {}
    for count in reversed(counts):  # A selection from a selection has to go first.
        with contextlib.suppress(_NeedsRows):
            masked = _Masking(masked, count, users[count], at_any_cost).run()
            users = _users(masked)
    return program if masked is program else simplify(masked)


def _users(program: Program) -> dict[SizeSymbol, list[Node]]:
    """The nodes that have each count. The first is the one that finds it."""
    users = defaultdict(list)
    for node in program.nodes:
        for count in counts_of(node):
            users[count].append(node)
    return users


class _Masking:
    def __init__(self, program: Program, count: SizeSymbol, nodes: Sequence[Node], at_any_cost: bool) -> None:
        self.program, self.count, self.finder, self.nodes = program, count, nodes[0], nodes[1:]
        self.length = self.finder.operands[0].type.numel
        if not at_any_cost and any(map(_is_heavy, self.nodes)):
            raise _NeedsRows
        self.dims = {x: dim for node in nodes for x in node.results if (dim := self._dim_of(x)) is not None}
        """For each value that has the selected rows, their dimension."""
        if not self.dims.keys().isdisjoint(program.outputs):
            raise _NeedsRows
        self.outer: dict[Value, int] = {}
        """Where that dimension is a multiple of the count: the product of its factors that come before the rows."""
        self._locate_rows()

    def _dim_of(self, value: Value) -> int | None:
        dims = [dim for dim, size in enumerate(value.shape) if self.count in counts_in(size)]
        if dims and (
            value.type.numel % self.count.size or self.count in counts_in(value.type.numel // self.count.size)
        ):
            raise _NeedsRows
        return dims[0] if dims else None

    def _locate_rows(self) -> None:
        """A reshape keeps the product of all that comes before the rows. Any other op keeps their dimension."""
        links: dict[Value, list[tuple[Value, bool]]] = defaultdict(list)
        for node in self.nodes:
            own = [x for x in node.operands + node.results if x in self.dims]
            for x in own[1:]:
                links[own[0]].append((x, isinstance(node.op, Reshape)))
                links[x].append((own[0], isinstance(node.op, Reshape)))
        for start in sorted(self.dims, key=lambda x: x.shape[self.dims[x]] != self.count.size):
            pending = [] if start in self.outer else [(start, 1)]
            while pending:
                x, outer = pending.pop()
                if self.outer.get(x, outer) != outer or x.shape[self.dims[x]] % (outer * self.count.size):
                    raise _NeedsRows
                for other, is_reshaped in () if x in self.outer else links[x]:
                    ours, theirs = (math.prod(y.shape[: self.dims[y]]) if is_reshaped else 1 for y in (x, other))
                    if not theirs or outer * ours % theirs:
                        raise _NeedsRows
                    pending.append((other, outer * ours // theirs))
                self.outer[x] = outer

    def run(self) -> Program:
        new: dict[Value, Value] = {}
        effects, affected = [], set(self.nodes)
        for node in self.program.nodes:
            operands, since = [new.get(x, x) for x in node.operands], next_serial()
            if node is self.finder:
                self.mask = reshape(operands[0], (self.length,))
                self.total, self.ranks = true_elements(operands[0]), ranks_of(self.mask)
                results: Sequence[Value] = iota(self.length), self.ranks
                stamp([self.total], node.origin, since)
            elif node in affected:
                results = self._on_all_rows(node, operands)
            else:
                effects.append(Node(node.op, operands, node.types, node.origin))
                results = effects[-1].results
            stamp(results, node.origin, since)
            effects += [x.node for x in results if x.node and node in affected]
            new.update(zip(node.results, results, strict=False))
        outputs, effects = [new.get(x, x) for x in self.program.outputs], [x for x in effects if x.op.effectful]
        return Program.of(self.program.inputs, outputs, self.program.updates, effects)

    def _on_all_rows(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        op, types = node.op, substitute(node.types, lambda size: with_counts(size, {self.count.name: self.length}))
        if isinstance(op, e.SizeOf):
            return [self._as_number(op.size)]
        if isinstance(op, CheckSize):
            holds = op.holds(self._as_number(op.size))
            return [op.check(holds.type, holds)]
        if counts_in(op) or node.op.effectful:
            raise _NeedsRows
        if isinstance(op, Iota):
            outer, _, inner = shape = self._factors(node.result)
            before = e.add(e.mul(positions(shape, 0), self.total), along(self.ranks, 1, 3))
            flat = e.add(e.mul(before, inner), positions(shape, 2)) if (outer, inner) != (1, 1) else self.ranks
            return [reshape(flat, types[0].shape)]
        if isinstance(op, Gather) and operands[0].type == types[0]:
            indices = unreshaped(node.operands[1])
            if indices is self.finder.results[0] and node.operands[1].shape[op.dim] == self.count.size:
                return operands[:1]
            if indices is self.finder.results[1] and node.operands[0].shape[op.dim] == self.count.size:
                return [self._filled(node.operands[0], operands[0], 0)]
        for position, filler in self._fillers(node).items():
            operands[position] = self._filled(node.operands[position], operands[position], filler)
        return Node(op, operands, types).results

    def _fillers(self, node: Node) -> dict[int, float]:
        """What operands have to hold in the rows that were left out, for the node to ignore those."""
        op, signature = node.op, node.signature
        if isinstance(op, Check):
            return {0: 0 if isinstance(op, CheckIndices) else 1}
        if isinstance(op, Reshape):
            return {}
        tensors = zip(node.operands + node.results, signature.operands + signature.results, strict=True)
        loops = {loop for x, dims in tensors if x in self.dims for loop in dims[self.dims[x]]}
        is_looked_up = signature.lookup is not None and signature.lookup[1] in loops
        if len(loops) > 1 or not loops.isdisjoint(signature.whole) or is_looked_up or op.may_raise:
            raise _NeedsRows
        if all(x in self.dims for x in node.results):
            return {}
        if isinstance(op, Reduce):
            return {0: e.identity(op.reduction, node.result.dtype)}
        if isinstance(op, ScatterSum) and node.operands[1] in self.dims:
            return {1: -1}
        if isinstance(op, Matmul):
            return {0: 0, 1: 0}
        raise _NeedsRows

    def _factors(self, value: Value) -> tuple[int, int, int]:
        """Those of the dimension that has the rows, once it has all of them."""
        outer = self.outer[value]
        return outer, self.length, value.shape[self.dims[value]] // (outer * self.count.size)

    def _filled(self, old: Value, new: Value, filler: float) -> Value:
        kept = broadcast(along(self.mask, 1, 3), self._factors(old))
        return e.where(along(kept, self.dims[old], old.rank), new, literal(filler, new.dtype))

    def _as_number(self, size: int) -> Value:
        if self.count not in counts_in(size):
            return e.cast(size, torch.int64)

        def factor(symbol: SizeSymbol) -> Value:
            if symbol == self.count:
                return self.total
            if symbol.function is None or self.count not in counts_in(symbol.size):
                return self._as_number(symbol.size)
            return SIZE_FUNCTIONS[symbol.function](*map(self._as_number, symbol.operands))

        terms = (functools.reduce(e.mul, map(factor, x), self._as_number(n)) for x, n in terms_of(size).items())
        return functools.reduce(e.add, terms)


def _is_heavy(node: Node) -> bool:
    elements = max((hint(x.type.numel) for x in node.operands + node.results), default=0)
    return node.op.kind is Kind.LIBRARY and node.flops > _LIGHT * elements

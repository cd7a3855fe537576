"""Traces one dimension of an input through a program, by the ops' signatures, and records what is done along it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardwright.ir import Kind, Node, Phase, Program, Value
from shardwright.ops import elementwise as e
from shardwright.ops.creation import Iota
from shardwright.ops.indexing import ScatterSum
from shardwright.ops.views import Concatenate, Slice


class Subfactor(NamedTuple):
    """A part of the dimension or loop `of`. The factors before it multiply to `low`, and with it to `high`."""

    of: int
    low: int
    high: int

    def overlaps(self, other: Subfactor) -> bool:
        return self.of == other.of and max(self.low, other.low) < min(self.high, other.high)


@dataclass(eq=False)
class TracedDimension:
    """Everything that is the same factor as one dimension of an input. Only forward ops count as acting on it."""

    size: int
    inputs: dict[Value, set[Subfactor]] = field(default_factory=lambda: defaultdict(set))
    node_loops: dict[Node, set[Subfactor]] = field(default_factory=lambda: defaultdict(set))
    """Where it is among the loops that each node could split."""
    mixed: set[Node] = field(default_factory=set)
    """The nodes that combine or move its positions, apart from the final sums of a loss."""
    positions: list[Value] = field(default_factory=list)
    """The values that are used as indices along it."""
    cuts: list[tuple[Value, int]] = field(default_factory=list)
    """The dimensions that slicing and padding make of it."""
    fixed: bool = False
    """Whether a tensor outside the batch has it too, as a weight has the features. Tracing stops there."""
    ordered: bool = False
    """Whether an op treats it as temporal or spatial."""
    numbered: bool = False
    """Whether it is tied to an `arange` of its own size."""
    returned: bool = False

    def is_within(self, other: TracedDimension) -> bool:
        """Whether some node mixes this loop's positions, once for each position of the other."""
        return any(node in other.node_loops and node not in other.mixed for node in self.mixed)

    def is_beside(self, other: TracedDimension) -> bool:
        """Whether some node pairs each position of this loop with each of the other."""
        shared = self.node_loops.keys() & other.node_loops.keys()
        return any(not any(a.overlaps(b) for a in self.node_loops[n] for b in other.node_loops[n]) for n in shared)


class DimensionTracer:
    def __init__(self, program: Program, batch: Collection[Value], others: Collection[Value]) -> None:
        """The inputs among the `others` have sizes that do not follow the batch's."""
        self._program, self._batch, self._others = program, batch, others
        self._dependent = set(program.inputs)
        """The values that depend on some input. Any other may be shared by unrelated dimensions of one size."""
        for node in program.nodes:
            self._dependent.update(node.results if any(x.rank and x in self._dependent for x in node.operands) else ())
        self._updates: dict[Value, list[Value]] = defaultdict(list)
        """Links each input that is overwritten with its new contents, both ways."""
        for new, old in ((program.outputs[output], program.inputs[at]) for output, at in program.updates.items()):
            self._updates[old].append(new)
            self._updates[new] += [old] * (new in self._dependent)
        self._returned = {x for position, x in enumerate(program.outputs) if position not in program.updates}
        self.loop = functools.cache(self._trace)

    def is_read(self, value: Value) -> bool:
        return bool(self._program.users[value]) or value in self._updates

    def is_ordered(self, loop: TracedDimension) -> bool:
        """Whether the loop is temporal or spatial, as it is or once it has been sliced or padded."""
        seen, pending = {loop}, [loop]
        while pending and not pending[-1].ordered:
            later = {self.loop(*cut) for cut in pending.pop().cuts} - seen
            seen |= later
            pending += later
        return bool(pending)

    def indexing(self, loop: TracedDimension) -> Iterator[Value]:
        """The inputs of the batch whose values are used as positions along the loop."""
        seen, pending = set(), list(loop.positions)
        while pending:
            value = pending.pop()
            if value in seen or value not in self._dependent or value.dtype == torch.bool:
                continue
            seen.add(value)
            node = value.node
            if node is None:
                yield from [value] * (value in self._batch)
            elif node.signature.lookup:
                pending.append(node.operands[0])
            elif node.op.kind is Kind.LIBRARY:  # The positions that a sort finds are no input's values.
                pending += [x for x in node.operands if value is node.results[0] and x.dtype == value.dtype]
            elif node.op != e.add or not any(self._is_row_offset(operand, loop.size) for operand in node.operands):
                pending += node.operands

    def _is_row_offset(self, value: Value, rows: int) -> bool:
        """Whether the value is made from the number of each row, so that adding it makes positions global."""
        node = value.node
        if node is None or value in self._dependent:
            return False
        if isinstance(node.op, Iota):
            return value.shape[0] % rows == 0
        return any(self._is_row_offset(operand, rows) for operand in node.operands)

    @functools.cached_property
    def _only_summed(self) -> set[Value]:
        """The values that the forward pass only scales and sums."""
        final: set[Value] = set()
        for node in reversed(self._program.nodes):
            for result in node.results:
                users = [user for user in self._program.users[result] if user.origin.phase is Phase.FORWARD]
                if all(_is_linear(user, result) and final.issuperset(user.results) for user in users):
                    final.add(result)
        return final

    def _trace(self, start: Value, dim: int) -> TracedDimension:
        loop = TracedDimension(start.shape[dim])
        seen: set[tuple[Value, Subfactor]] = set()
        pending = [(start, Subfactor(dim, 1, loop.size))]
        while pending and not loop.fixed:
            value, subfactor = place = pending.pop()
            if place in seen:
                continue
            seen.add(place)
            loop.fixed = value in self._others
            loop.returned |= value in self._returned and value in self._dependent
            if value in self._batch:
                loop.inputs[value].add(subfactor)
            pending += [(other, subfactor) for other in self._updates.get(value, ())]
            if value.node is not None:
                position = len(value.node.operands) + value.node.results.index(value)
                pending += self._through_node(loop, value.node, position, subfactor)
            for user in self._program.users[value] if value in self._dependent else ():
                for position in (position for position, operand in enumerate(user.operands) if operand is value):
                    pending += self._through_node(loop, user, position, subfactor)
        return loop

    def _through_node(
        self, loop: TracedDimension, node: Node, position: int, subfactor: Subfactor
    ) -> Iterator[tuple[Value, Subfactor]]:
        """Maps a subfactor of the operand or result in `position` to the node's other tensors."""
        signature, tensors = node.signature, node.operands + node.results
        if node.op.passes_through:
            yield from ((tensor, subfactor) for tensor in tensors)
            return
        dims = signature.operands + signature.results
        # Equal parts are concatenated as a stack, but their sizes need not be equal for that to be right.
        stacks = isinstance(node.op, Concatenate) and all(x.shape[node.op.dim] == 1 for x in node.operands)
        for factor, before, after in _subfactors(node, dims[position][subfactor.of]):
            low, high = max(subfactor.low, before), min(subfactor.high, after)
            if low >= high:
                continue
            fits = not (low % before or high % low or after % high)
            own = Subfactor(factor, low // before, high // before)
            if node.origin.phase is Phase.FORWARD:
                self._record(loop, node, own if fits else None, position < len(node.operands))
            for other in range(len(node.operands) if stacks else 0, len(tensors)) if fits else ():
                for dim, factors in enumerate(dims[other]):
                    for _, outer, _ in (span for span in _subfactors(node, factors) if span[0] == factor):
                        yield tensors[other], Subfactor(dim, outer * own.low, outer * own.high)

    def _record(self, loop: TracedDimension, node: Node, subfactor: Subfactor | None, in_operand: bool) -> None:
        """Records what the node does along the loop. `subfactor` is None if a reshape has cut through it."""
        op, signature = node.op, node.signature
        is_entire = subfactor is not None and (subfactor.low, subfactor.high) == (1, signature.sizes[subfactor.of])
        if isinstance(op, Iota):
            loop.numbered |= is_entire
        elif subfactor is None or subfactor.of in signature.whole:
            loop.mixed.add(node)
            loop.ordered |= is_entire and op.ordered
            loop.positions += [node.operands[position] for position in op.index_operands]
            if isinstance(op, Slice | Concatenate) and is_entire and in_operand and node.result.shape[op.dim] > 1:
                loop.cuts.append((node.result, op.dim))
        else:
            loop.node_loops[node].add(subfactor)
            if signature.lookup and signature.sizes[signature.lookup[1]] == loop.size and self._makes_table(node):
                loop.positions.append(node.operands[signature.lookup[0]])
            if signature.lookup and signature.lookup[1] == subfactor.of:
                loop.mixed.add(node)
                loop.positions.append(node.operands[signature.lookup[0]])
            elif not any(subfactor.of in dim for dims in signature.results for dim in dims):
                is_sum = op.kind is Kind.REDUCTION and signature.reduction == "sum"
                loop.mixed.update([] if is_sum and node.result in self._only_summed else [node])

    def _makes_table(self, lookup: Node) -> bool:
        """Whether the table is one that the step has sized for itself. Only its size can tie that to a loop."""
        return isinstance(lookup.op, ScatterSum) or lookup.operands[0] not in self._dependent


def _subfactors(node: Node, factors: tuple[int, ...]) -> Iterator[Subfactor]:
    """The subfactor that each of a dimension's factors is."""
    before = 1
    for factor in factors:
        yield Subfactor(factor, before, before := before * node.signature.sizes[factor])


def _is_linear(node: Node, operand: Value) -> bool:
    linear = {node.operands[position] for positions in node.signature.linear for position in positions}
    scales = node.op != e.mul or any(x.rank == 0 and x is not operand for x in node.operands)
    return isinstance(node.op, e.Cast) or (operand in linear and scales)

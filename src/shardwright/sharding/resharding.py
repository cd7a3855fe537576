"""Converting any placement to any other, by the cheapest series of changes to one axis at a time."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from shardwright.ir import Node, Op, Origin, Type, Value, verified
from shardwright.ops.elementwise import wide, working
from shardwright.plan.cost.model import CostModel, collective_name
from shardwright.sharding.distributed import (
    DistributedBuilder,
    DistributedProgram,
    LocalReshard,
    LocalReshardCopy,
    Reshard,
)
from shardwright.sharding.graph import ShardingChoices, ShardingGraph
from shardwright.sharding.placement import AxisPlacement, Floats, Partial, Placement, Shares, Split, is_valid, with_axis
from shardwright.sharding.strategies import Strategy, placements, strategy_giving

_LOCAL_SECONDS = 1e-8
"""Breaks ties in favour of fewer changes."""

Entries = tuple[tuple[AxisPlacement, ...], ...]


class Payload(NamedTuple):
    """What the cost of converting a value depends on."""

    type: Type
    bucketed: bool = False
    """Whether it can share a message with others."""
    widened: bool = False
    """Whether it is float32 while it is a partial sum."""


def _allowed(source: Placement, axis: int, entry: AxisPlacement) -> bool:
    old = source[axis]
    if entry == old or (isinstance(entry, Partial) and old is not None):
        return False
    if isinstance(old, Split) and isinstance(entry, Split) and old.clashes(entry):
        return False
    # A later axis that splits the same factor nests within this one, and has to let go first.
    touched = [split.factor for split in (old, entry) if isinstance(split, Split)]
    return not any(isinstance(later, Split) and later.factor in touched for later in source[axis + 1 :])


class Resharder:
    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self._changes = functools.cache(self._list_changes)
        self._solved = functools.cache(self._solve)
        self.route = functools.cache(self._route)

    def entries(self, type_: Type, placements: Iterable[Placement]) -> Entries:
        """The entries that a route among `placements` may pass through, on each axis."""
        found = []
        for members, seen in zip(self.costs.mesh.shape, zip(*placements, strict=True), strict=True):
            own = dict.fromkeys([None, *seen])
            if members > 2 and any(isinstance(entry, Partial) for entry in own):
                # A large all-reduce is cheapest as a reduce-scatter into even parts, and an all-gather.
                for dim in sorted(range(len(type_.shape)), key=lambda dim: -type_.shape[dim])[
                    : len(self.costs.mesh.shape)
                ]:
                    own.update(
                        {Split(dim, 1, type_.shape[dim], Shares.even(members)): None} if type_.shape[dim] > 1 else {}
                    )
            found.append(tuple(own))
        return tuple(found)

    def _list_changes(self, entries: Entries) -> tuple[dict[Placement, int], Floats]:
        """Numbers the placements. For each change: from, to, seconds for a byte, latency alone and if shared, and
        whether a partial sum is moved or made."""
        numbers = {p: n for n, p in enumerate(filter(is_valid, itertools.product(*entries)))}
        changes = [(0, 0, 0.0, 0.0, 0.0, False)]
        for source, start in numbers.items():
            for axis, options in enumerate(entries):
                for entry in options:
                    stop = numbers.get(with_axis(source, axis, entry))
                    if stop is not None and _allowed(source, axis, entry):
                        talks = collective_name(source[axis], entry) is not None
                        alone, shared = self.costs.latency(axis) * talks, self.costs.latency(axis, True) * talks
                        per_byte, partial = self.costs.transfer(1, source, axis, entry), Partial() in (*source, entry)
                        changes.append((start, stop, per_byte, alone, shared, partial))
        return numbers, np.array(changes)

    def _solve(self, entries: Entries, cargo: Payload) -> tuple[Floats, Floats]:
        numbers, changes = self._changes(entries)
        nbytes = np.where(changes[:, 5] * cargo.widened, wide(cargo.type).nbytes, cargo.type.nbytes)
        seconds = nbytes * changes[:, 2] + changes[:, 4 if cargo.bucketed else 3] + _LOCAL_SECONDS
        links = csr_array((seconds, changes[:, :2].T.astype(np.int32)), shape=(len(numbers), len(numbers)))
        distances, predecessors = dijkstra(links, return_predecessors=True)
        return distances, predecessors

    def table(
        self, cargo: Payload, entries: Entries, sources: Sequence[Placement], targets: Sequence[Placement]
    ) -> Floats:
        """The seconds from each source to each target."""
        numbers, _ = self._changes(entries)
        distances, _ = self._solved(entries, cargo)
        return distances[np.ix_([numbers[p] for p in sources], [numbers[p] for p in targets])]

    def _route(self, cargo: Payload, source: Placement, target: Placement) -> tuple[float, list[Placement]]:
        """The seconds that it takes, and the placements after each change."""
        if source == target:
            return 0.0, []
        entries = self.entries(cargo.type, [source, target])
        numbers, _ = self._changes(entries)
        distances, predecessors = self._solved(entries, cargo)
        every, start, path = list(numbers), numbers[source], [numbers[target]]
        while path[-1] != start:
            path.append(int(predecessors[start, path[-1]]))
        return float(distances[start, path[0]]), [every[number] for number in reversed(path[:-1])]


@verified(DistributedProgram.verify)
def distribute(graph: ShardingGraph, choices: ShardingChoices, routes: Resharder) -> DistributedProgram:
    """Each `Reshard` has one operand, and no `Wait` yet."""
    return _Distribution(graph, choices, routes).run()


class _Distribution:
    def __init__(self, graph: ShardingGraph, choices: ShardingChoices, routes: Resharder) -> None:
        self.graph, self.choices, self.routes = graph, choices, routes
        self.replicated: Placement = (None,) * len(routes.costs.mesh.shape)
        self.builder = DistributedBuilder(placements=dict(zip(graph.program.inputs, choices.inputs, strict=True)))
        self.lasting: dict[Value, dict[Placement, Value]] = {
            value: {placement: value} for value, placement in zip(graph.program.inputs, choices.inputs, strict=True)
        }
        self.passing: dict[tuple[Value, str], dict[Placement, Value]] = {}
        self.followed: dict[tuple[Node, Strategy, tuple[Value, ...]], Value] = {}

    def run(self) -> DistributedProgram:
        origin = Origin()
        for node in self.graph.choosers:
            strategy, origin = self.choices.strategies[node], node.origin
            needs, gives = placements(node.signature, strategy)
            operands = [self.fetch(operand, need, origin) for operand, need in zip(node.operands, needs, strict=True)]
            for old, new, given in zip(node.results, self.compute(node, operands, strategy), gives, strict=True):
                held = self.choices.held.get(old, given)
                self.builder.stored.update([new] if old in self.graph.stored else [])
                self.passing[old, origin.phase] = {given: new}
                self.lasting[old] = {held: self.convert(old, {given: new}, held, origin, old in self.graph.stored)}
        wanted = zip(self.graph.program.outputs, self.choices.outputs, strict=True)
        outputs = [self.output(x, need, x.node.origin if x.node else origin) for x, need in wanted]
        return self.builder.finish(self.graph.program, outputs)

    def is_wide(self, value: Value, placement: Placement) -> bool:
        return value in self.graph.widened and Partial() in placement

    def compute(self, node: Node, operands: Sequence[Value], strategy: Strategy) -> Sequence[Value]:
        """A node that makes or passes on a partial sum of a half type runs in float32."""
        builder, origin = self.builder, node.origin
        are_wide = list(map(self.is_wide, node.results, placements(node.signature, strategy)[1]))
        if not any(are_wide):
            return builder.run(node, operands, strategy).results
        if not node.op.mixed_precision:
            operands = [builder.cast(operand, working(operand.dtype), origin) for operand in operands]
        results = builder.run(node, operands, strategy, [wide(type_) for type_ in node.types]).results
        each = zip(node.results, results, are_wide, strict=True)
        return [new if is_wide else builder.cast(new, old.dtype, origin) for old, new, is_wide in each]

    def output(self, value: Value, need: Placement, origin: Origin) -> Value:
        """Half-precision state that a saved plan has as a partial sum is summed, and then left with one member."""
        if not self.is_wide(value, need):
            return self.fetch(value, need, origin)
        summed = tuple(None if isinstance(entry, Partial) else entry for entry in need)
        total = self.fetch(value, summed, origin)
        return self.convert(total, {summed: total}, need, origin)

    def fetch(self, value: Value, need: Placement, origin: Origin) -> Value:
        """The value in the placement that a reader needs."""
        node = value.node
        if value.number is not None:
            return self.convert(value, {self.replicated: value}, need, origin)
        if node is not None and node in self.graph.followers:
            strategy = strategy_giving(node.signature, need)
            needs, (given,) = placements(node.signature, strategy)
            operands = tuple(self.fetch(x, wanted, origin) for x, wanted in zip(node.operands, needs, strict=True))
            if (node, strategy, operands) not in self.followed:
                self.followed[node, strategy, operands] = self.compute(node, operands, strategy)[0]
            made = self.followed[node, strategy, operands]
            return self.convert(value, self.passing.setdefault((made, ""), {given: made}), need, origin)
        lasting, held = self.lasting[value], self.choices.held.get(value)
        if held is not None and held not in lasting and need not in lasting:
            lasting[held] = self.convert(value, dict(lasting), held, origin)
        at_hand = self.passing.setdefault((value, "" if value in self.graph.free else origin.phase), {})
        at_hand.update(lasting)
        return self.convert(value, at_hand, need, origin)

    def convert(
        self, value: Value, at_hand: dict[Placement, Value], need: Placement, origin: Origin, copy: bool = False
    ) -> Value:
        """Starts from the nearest placement at hand, and adds those that it passes through."""
        if need in at_hand:
            return at_hand[need]
        bucketed = value not in self.graph.uses or self.graph.is_bucketed(value)
        builder, cargo = self.builder, Payload(value.type, bucketed, value in self.graph.widened)
        source = min(at_hand, key=lambda start: self.routes.route(cargo, start, need)[0])
        for target in self.routes.route(cargo, source, need)[1]:
            axis = next(axis for axis, entry in enumerate(target) if entry != source[axis])
            op: Op = Reshard(axis, self.routes.costs.is_padded(source[axis], target[axis], axis))
            if collective_name(source[axis], target[axis]) is None:
                op = (
                    LocalReshardCopy(axis)
                    if copy and target == need and isinstance(target[axis], Split)
                    else LocalReshard(axis)
                )
            dtype = working(value.dtype) if self.is_wide(value, target) else value.dtype
            old = builder.cast(at_hand[source], dtype, origin) if self.is_wide(value, target) else at_hand[source]
            at_hand[target] = builder.cast(builder.emit(op, [old], [old.type], [target], origin).result, dtype, origin)
            source = target
        return at_hand[need]

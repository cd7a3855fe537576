"""Resharding: the cheapest route from any placement to any other, and the pass that inserts those routes."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from shardwright.cluster import Mesh
from shardwright.ir import Node, Op, Origin, Phase, Type, Value, verified
from shardwright.ops.elementwise import opmath_dtype, opmath_type
from shardwright.sharding.distributed import (
    DistributedBuilder,
    DistributedProgram,
    LocalReshard,
    LocalReshardCopy,
    Reshard,
    collective_name,
)
from shardwright.sharding.graph import ShardingChoices, ShardingGraph
from shardwright.sharding.placement import AxisPlacement, Floats, Partial, Placement, Shares, Split, is_valid, with_axis
from shardwright.sharding.strategies import Strategy, placements, strategy_giving

_LOCAL_SECONDS = 1e-8
"""Breaks ties in favour of fewer steps."""

Entries = tuple[tuple[AxisPlacement, ...], ...]


class ReshardingCosts(Protocol):
    """What resharding needs of the planner's cost model."""

    mesh: Mesh

    def reshard_seconds(self, nbytes: int, source: Placement, axis: int, entry: AxisPlacement) -> float: ...

    def latency(self, axis: int, shared: bool = False) -> float: ...

    def is_native(self, source: AxisPlacement, target: AxisPlacement, axis: int) -> bool: ...


class Payload(NamedTuple):
    """What the cost of resharding a value depends on."""

    type: Type
    bucketed: bool = False
    """Whether it can share a message with others."""
    widened: bool = False
    """Whether it is float32 while it is a partial sum."""


def _is_one_step(source: Placement, axis: int, entry: AxisPlacement) -> bool:
    old = source[axis]
    if entry == old or (isinstance(entry, Partial) and old is not None):
        return False
    if isinstance(old, Split) and isinstance(entry, Split) and old.clashes(entry):
        return False
    # A later axis that splits the same factor nests within this one, and has to be resharded first.
    touched = [split.factor for split in (old, entry) if isinstance(split, Split)]
    return not any(isinstance(later, Split) and later.factor in touched for later in source[axis + 1 :])


class Resharder:
    """Finds shortest paths in the graph whose vertices are placements, and whose edges reshard one axis."""

    def __init__(self, costs: ReshardingCosts) -> None:
        self.costs = costs
        self._graph = functools.cache(self._build_graph)
        self._shortest_paths = functools.cache(self._find_shortest_paths)
        self.route = functools.cache(self._route)

    def entries(self, type_: Type, placements: Iterable[Placement]) -> Entries:
        """The entries that a route among `placements` may pass through, on each axis."""
        found, shape, mesh_shape = [], type_.shape, self.costs.mesh.shape
        for members, seen in zip(mesh_shape, zip(*placements, strict=True), strict=True):
            own = [None, *seen]
            if members > 2 and any(isinstance(entry, Partial) for entry in own):
                # A large all-reduce is cheapest as a reduce-scatter into even parts, and an all-gather.
                longest = sorted(range(len(shape)), key=lambda dim: -shape[dim])[: len(mesh_shape)]
                own += [Split(dim, 1, shape[dim], Shares.even(members)) for dim in longest if shape[dim] > 1]
            found.append(tuple(dict.fromkeys(own)))
        return tuple(found)

    def _build_graph(self, entries: Entries) -> tuple[dict[Placement, int], Floats]:
        """Numbers the placements, and lists the edges. Each has a start, a stop, the seconds for a byte, the latency
        alone and in a bucket, and whether a partial sum is moved or made."""
        numbers = {p: n for n, p in enumerate(filter(is_valid, itertools.product(*entries)))}
        edges, costs = [(0, 0, 0.0, 0.0, 0.0, False)], self.costs
        for source, start in numbers.items():
            for axis, options in enumerate(entries):
                for entry in options:
                    stop = numbers.get(with_axis(source, axis, entry))
                    if stop is not None and _is_one_step(source, axis, entry):
                        sends = collective_name(source[axis], entry) is not None
                        alone, shared = costs.latency(axis) * sends, costs.latency(axis, True) * sends
                        per_byte = costs.reshard_seconds(1, source, axis, entry)
                        edges.append((start, stop, per_byte, alone, shared, Partial() in (*source, entry)))
        return numbers, np.array(edges)

    def _find_shortest_paths(self, entries: Entries, payload: Payload) -> tuple[Floats, Floats]:
        numbers, edges = self._graph(entries)
        nbytes = np.where(edges[:, 5] * payload.widened, opmath_type(payload.type).nbytes, payload.type.nbytes)
        seconds = nbytes * edges[:, 2] + edges[:, 4 if payload.bucketed else 3] + _LOCAL_SECONDS
        links = csr_array((seconds, edges[:, :2].T.astype(np.int32)), shape=(len(numbers), len(numbers)))
        distances, predecessors = dijkstra(links, return_predecessors=True)
        return distances, predecessors

    def table(
        self, payload: Payload, entries: Entries, sources: Sequence[Placement], targets: Sequence[Placement]
    ) -> Floats:
        """The seconds from each source to each target."""
        numbers, _ = self._graph(entries)
        distances, _ = self._shortest_paths(entries, payload)
        return distances[np.ix_([numbers[p] for p in sources], [numbers[p] for p in targets])]

    def _route(self, payload: Payload, source: Placement, target: Placement) -> tuple[float, list[Placement]]:
        """The seconds that it takes, and the placement after each step."""
        if source == target:
            return 0.0, []
        entries = self.entries(payload.type, [source, target])
        numbers, _ = self._graph(entries)
        distances, predecessors = self._shortest_paths(entries, payload)
        every, start, path = list(numbers), numbers[source], [numbers[target]]
        while path[-1] != start:
            path.append(int(predecessors[start, path[-1]]))
        return float(distances[start, path[0]]), [every[number] for number in reversed(path[:-1])]


@verified(DistributedProgram.verify)
def distribute(graph: ShardingGraph, choices: ShardingChoices, resharder: Resharder) -> DistributedProgram:
    """Runs each node by its strategy, and reshards each operand as that requires.

    Each `Reshard` has one operand and no `Wait` yet. Bucketing joins them, and adds the waits.
    """
    return _ReshardInserter(graph, choices, resharder).run()


class _ReshardInserter:
    def __init__(self, graph: ShardingGraph, choices: ShardingChoices, resharder: Resharder) -> None:
        self.graph, self.choices, self.resharder = graph, choices, resharder
        self.replicated: Placement = (None,) * len(resharder.costs.mesh.shape)
        self.builder = DistributedBuilder(placements=dict(zip(graph.program.inputs, choices.inputs, strict=True)))
        self.persistent = {value: {placement: value} for value, placement in self.builder.placements.items()}
        """The copies of each value that last for as long as it is used."""
        self.temporary: dict[tuple[Value, Phase | None], dict[Placement, Value]] = {}
        """The copies that last for one phase."""
        self.followed: dict[tuple[Node, Strategy, tuple[Value, ...]], Value] = {}

    def run(self) -> DistributedProgram:
        origin = Origin()
        for node in self.graph.leaders:
            strategy, origin = self.choices.strategies[node], node.origin
            needs, gives = placements(node.signature, strategy)
            operands = [self.fetch(operand, need, origin) for operand, need in zip(node.operands, needs, strict=True)]
            operands = [self.agreed(operands[0], origin)] if node.op.found_size else operands
            for old, new, given in zip(node.results, self.compute(node, operands, strategy), gives, strict=True):
                hoisted, is_stored = self.choices.hoisted.get(old, given), old in self.graph.stored
                self.builder.stored.update([new] if is_stored else [])
                self.temporary[old, origin.phase] = {given: new}
                self.persistent[old] = {hoisted: self.reshard(old, {given: new}, hoisted, origin, copy=is_stored)}
        wanted = zip(self.graph.program.outputs, self.choices.outputs, strict=True)
        outputs = [self.output(x, need, x.node.origin if x.node else origin) for x, need in wanted]
        return self.builder.finish(self.graph.program, outputs)

    def agreed(self, mask: Value, origin: Origin) -> Value:
        """All ranks have to find the same count, or their messages would not match. So each gets its mask straight
        from a collective, and not from arithmetic of its own, which may round otherwise or have failed.
        """
        arrived = mask.node.op.axis if mask.node and isinstance(mask.node.op, Reshard) else None
        for axis, members in enumerate(self.resharder.costs.mesh.shape):
            if members > 1 and axis != arrived:
                mask = self.builder.emit(Reshard(axis), [mask], [mask.type], [self.replicated], origin).result
        return mask

    def is_wide(self, value: Value, placement: Placement) -> bool:
        return value in self.graph.widened and Partial() in placement

    def compute(self, node: Node, operands: Sequence[Value], strategy: Strategy) -> Sequence[Value]:
        """A node that makes or passes on a partial sum of a half type runs in float32."""
        builder, origin = self.builder, node.origin
        are_wide = list(map(self.is_wide, node.results, placements(node.signature, strategy)[1]))
        if not any(are_wide):
            return builder.run(node, operands, strategy).results
        if not node.op.mixed_precision:
            operands = [builder.cast(operand, opmath_dtype(operand.dtype), origin) for operand in operands]
        results = builder.run(node, operands, strategy, [opmath_type(type_) for type_ in node.types]).results
        each = zip(node.results, results, are_wide, strict=True)
        return [new if is_wide else builder.cast(new, old.dtype, origin) for old, new, is_wide in each]

    def output(self, value: Value, need: Placement, origin: Origin) -> Value:
        """Half-precision state that a saved plan has as a partial sum is summed, and then left with one member."""
        if not self.is_wide(value, need):
            return self.fetch(value, need, origin)
        summed = tuple(None if isinstance(entry, Partial) else entry for entry in need)
        total = self.fetch(value, summed, origin)
        return self.reshard(total, {summed: total}, need, origin)

    def fetch(self, value: Value, need: Placement, origin: Origin) -> Value:
        """The value in the placement that a user needs."""
        node = value.node
        if value.number is not None:
            return self.reshard(value, {self.replicated: value}, need, origin)
        if node is not None and node in self.graph.followers:
            strategy = strategy_giving(node.signature, need)
            needs, (given,) = placements(node.signature, strategy)
            operands = tuple(self.fetch(x, wanted, origin) for x, wanted in zip(node.operands, needs, strict=True))
            if (node, strategy, operands) not in self.followed:
                self.followed[node, strategy, operands] = self.compute(node, operands, strategy)[0]
            made = self.followed[node, strategy, operands]
            return self.reshard(value, self.temporary.setdefault((made, None), {given: made}), need, origin)
        persistent, hoisted = self.persistent[value], self.choices.hoisted.get(value)
        if hoisted is not None and hoisted not in persistent and need not in persistent:
            persistent[hoisted] = self.reshard(value, dict(persistent), hoisted, origin)
        copies = self.temporary.setdefault((value, None if value in self.graph.free else origin.phase), {})
        copies.update(persistent)
        return self.reshard(value, copies, need, origin)

    def reshard(
        self, value: Value, copies: dict[Placement, Value], need: Placement, origin: Origin, copy: bool = False
    ) -> Value:
        """Starts from the cheapest of the `copies`, and adds to them each one that it makes."""
        if need in copies:
            return copies[need]
        bucketed = value not in self.graph.uses or self.graph.is_bucketed(value)
        builder, payload = self.builder, Payload(value.type, bucketed, value in self.graph.widened)
        source = min(copies, key=lambda start: self.resharder.route(payload, start, need)[0])
        for target in self.resharder.route(payload, source, need)[1]:
            axis = next(axis for axis, entry in enumerate(target) if entry != source[axis])
            op: Op = Reshard(axis, self.resharder.costs.is_native(source[axis], target[axis], axis))
            if collective_name(source[axis], target[axis]) is None:
                frees_source = copy and target == need and isinstance(target[axis], Split)
                op = LocalReshardCopy(axis) if frees_source else LocalReshard(axis)
            dtype = opmath_dtype(value.dtype) if self.is_wide(value, target) else value.dtype
            old = builder.cast(copies[source], dtype, origin) if self.is_wide(value, target) else copies[source]
            copies[target] = builder.cast(builder.emit(op, [old], [old.type], [target], origin).result, dtype, origin)
            source = target
        return copies[need]

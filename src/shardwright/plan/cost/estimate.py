"""Predicts an ordered distributed program's time and memory on each device, by simulating it node by node."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import Error
from shardwright.fuse import Materialization, materialization_of
from shardwright.ir import Kind, Node, Value
from shardwright.ir.counts import most_bytes
from shardwright.ir.sizes import by_hints
from shardwright.plan.cost.model import CostModel, work_of
from shardwright.schedule.messages import IN_PLACE_BYTES
from shardwright.sharding.distributed import DistributedProgram, Reshard, Wait, reshard_of
from shardwright.sharding.placement import Floats, Partial, Placement, Split
from shardwright.sharding.strategies import Strategy

_MOST_CELLS = 1 << 24
"""Nodes times columns. A search holds a few estimates at once, each with some 30 bytes for a cell."""


class DeviceClasses:
    """Groups equivalent devices, so that the size of an estimate does not grow with the cluster.

    Two members of an axis are equivalent if their slices of the mesh have equal devices with equal shards of
    everything. The first members of the classes form a smaller mesh of the given `shape`, whose devices are *columns*.
    """

    def __init__(self, costs: CostModel, placements: Iterable[Placement | Strategy]) -> None:
        """`placements` has all the program's placements and strategies."""
        mesh, held = costs.mesh.shape, {placement: costs.local_fractions(placement) for placement in set(placements)}
        distinct = {id(parts): parts for parts in held.values()}.values()
        traits = np.stack([costs.device_kinds, *distinct], axis=1).reshape(*mesh, -1)
        firsts, classes = [], []
        for axis in range(len(mesh)):
            seen: dict[bytes, int] = {}
            like = [seen.setdefault(own.tobytes(), member) for member, own in enumerate(np.moveaxis(traits, axis, 0))]
            firsts.append(list(seen.values()))
            classes.append(np.searchsorted(firsts[-1], like))
        self.shape = tuple(map(len, firsts))
        self.devices = np.arange(len(costs.devices)).reshape(mesh)[np.ix_(*firsts)].ravel()
        """For each column, its position in the mesh."""
        self.columns = np.arange(len(self.devices)).reshape(self.shape)[np.ix_(*classes)].ravel()
        """For each position in the mesh, its column."""
        self.fractions = {placement: parts[self.devices] for placement, parts in held.items()}


@dataclass(frozen=True)
class LiveRange:
    """The memory of one tensor: `sizes` in each column, from node `start` to node `stop`, both included."""

    value: Value
    start: int
    stop: int
    copies: float
    sizes: Floats


@dataclass(frozen=True)
class Estimate:
    """Each matrix has a row for each node and a column for each class of equivalent devices."""

    columns: NDArray[np.intp]
    """The column of each device of the mesh."""
    compute: Floats
    """Seconds of arithmetic and memory traffic."""
    finish: Floats
    """When the node is done."""
    memory: Floats
    flops: Floats
    """For each device."""
    live_ranges: Sequence[LiveRange]
    communication: float
    """The seconds that all collectives would take, one after the other, with nothing to overlap."""

    @property
    def step_time(self) -> float:
        return float(self.finish[-1].max())

    @property
    def exposed(self) -> float:
        """The seconds by which the step outlasts the busiest device's computing."""
        return self.step_time - float(self.compute.sum(axis=0).max())

    @cached_property
    def peak(self) -> Floats:
        """For each device."""
        return np.asarray(self.memory.max(axis=0)[self.columns])

    def live_at(self, time: int) -> list[LiveRange]:
        return [each for each in self.live_ranges if each.start <= time <= each.stop]


def bucket_seconds(distributed: DistributedProgram, costs: CostModel, node: Node) -> list[float]:
    """The time for each tensor in a bucket."""
    assert isinstance(node.op, Reshard)
    axis = node.op.axis
    return [
        costs.reshard_seconds(nbytes, source, axis, target[axis]) + costs.latency(axis, shared=position > 0)
        for position, (nbytes, source, target) in enumerate(distributed.transfers(node))
    ]


@by_hints()
def estimate(distributed: DistributedProgram, costs: CostModel, start: float = 0.0) -> Estimate:
    """A collective is in flight once its last member has started it and its axis is free. The rest of its time is
    work for the devices: half where they start it, and half where they wait for it."""
    program = distributed.program
    classes = DeviceClasses(costs, [*distributed.placements.values(), *distributed.strategies.values()])
    shape, rows = classes.shape, (len(program.nodes) + 1, len(classes.devices))
    if rows[0] * rows[1] > _MOST_CELLS:
        raise Error(
            f"The step has {rows[0]:,} ops, and on the mesh {costs.mesh.shape} its devices fare in {rows[1]:,} ways. "
            f"The planner can follow {_MOST_CELLS // rows[0]:,}. Give devices that are nearly equal the same figures "
            "and shares, or plan for fewer."
        )
    storage = materialization_of(program)
    device_work = [costs.device_work(axis)[classes.devices] for axis in range(len(shape))]
    seconds_of = cache(lambda *key: costs.compute_seconds(*key)[classes.devices])
    compute, finish, flops = np.zeros(rows), np.zeros(rows), np.zeros(rows[1])
    clock = np.full(rows[1], start)
    free, in_flight, communication = [clock] * len(shape), {}, 0.0
    for time, node in enumerate(program.nodes):
        if isinstance(node.op, Reshard):
            axis, seconds = node.op.axis, sum(bucket_seconds(distributed, costs, node))
            work = seconds * device_work[axis] / 2
            clock = clock + work
            all_started = np.broadcast_to(clock.reshape(shape).max(axis=axis, keepdims=True), shape).ravel()
            free[axis] = np.maximum(free[axis], all_started) + seconds * costs.overlappable(axis)
            in_flight[node], communication = (free[axis], work), communication + seconds
        elif isinstance(node.op, Wait):
            arrival, work = in_flight.pop(reshard_of(node)[0])
            clock = np.maximum(clock, arrival) + work
        elif node in distributed.strategies and node.op.kind is not Kind.VIEW:
            strategy = distributed.strategies[node]
            compute[time] = seconds_of(node.signature, work_of(node, storage.stored), strategy)
            clock = clock + compute[time]
            flops += node.flops * classes.fractions[strategy]
        finish[time] = clock
    finish[-1] = clock
    ranges = _live_ranges(distributed, costs, classes, storage)
    changes = np.zeros((rows[0] + 1, rows[1]))
    for live in ranges:
        changes[live.start] += live.sizes
        changes[live.stop + 1] -= live.sizes
    memory = changes[:-1].cumsum(axis=0)
    return Estimate(classes.columns, compute, finish, memory, flops[classes.columns], ranges, communication)


def _live_ranges(
    distributed: DistributedProgram, costs: CostModel, classes: DeviceClasses, storage: Materialization
) -> list[LiveRange]:
    """Mirrors buffer assignment: inputs and outputs last for the whole call, and the rest until they are last read."""
    program, placed, end = distributed.program, distributed.placements, len(distributed.program.nodes)

    def sizes(value: Value) -> Floats:
        return most_bytes(value.type) * classes.fractions[placed[value]]

    def live(value: Value, start: int, stop: int, copies: float = 1) -> LiveRange:
        return LiveRange(value, start, stop, copies, copies * most_bytes(value.type) * classes.fractions[placed[value]])

    born: dict[Value, int] = {}
    last: dict[Value, int] = {}
    aliases: dict[Value, Value] = {}  # For the result of an op that passes its operand through.
    ranges = [live(value, 0, end) for value in program.inputs]
    temporaries: list[list[LiveRange]] = [[]]
    for time, node in enumerate(program.nodes):
        if node.results and node.results[0] not in storage.stored:
            continue
        reads = storage.reads(node)
        if isinstance(node.op, Wait):
            bucket, _ = reshard_of(node)
            reads |= storage.reads(bucket)
            ranges += [live(x, born[bucket.results[0]], time, n) for x, n in _staging(distributed, costs, bucket)]
        last.update((aliases.get(source, source), time) for source in reads)
        if node.op.passes_through:
            for operand, result in zip(node.operands, node.results, strict=True):
                aliases.update((result, aliases.get(source, source)) for source in storage.sources.get(operand, ()))
        else:
            born.update(dict.fromkeys(node.results, time))
        if node.op.kind is Kind.LIBRARY and node.op.allocates:
            held = [*((result, 1) for result in node.results), *node.op.workspace(node)]
            temporaries.append([live(value, 0, end, copies) for value, copies in held])
    for position, output in enumerate(program.outputs):
        target = program.updates.get(position)
        free = 0 if target is None else last.get(program.inputs[target], 0)
        ranges += [live(output, 0, end)] if target is None and output.number is None else []
        for source in {aliases.get(source, source) for source in storage.sources.get(output, ())} & born.keys():
            if free <= born[source] and np.array_equal(sizes(source), sizes(output)):
                del born[source]  # It is written straight to where the output goes.
            else:
                last[source] = max(last.get(source, 0), free)
    for value, start in born.items():
        dying = [old for old in storage.overwritable(program.nodes[start]) if old in born and last.get(old) == start]
        dying = [old for old in dying if np.array_equal(sizes(old), sizes(value))]
        if dying:
            last[min(dying, key=born.__getitem__)] = start - 1
    ranges += [live(value, start, last.get(value, start)) for value, start in born.items()]
    # A library's own results and workspace exist for a moment, on top of memory that is reserved for the whole call.
    return ranges + max(temporaries, key=lambda results: sum(each.sizes.max() for each in results))


def _staging(distributed: DistributedProgram, costs: CostModel, bucket: Node) -> Iterator[tuple[Value, float]]:
    """The memory in which a bucket's parts wait to be unpacked or reduced, as so many copies of a value's shard."""
    assert isinstance(bucket.op, Reshard)
    axis, members, placed = bucket.op.axis, costs.mesh.shape[bucket.op.axis], distributed.placements
    for operand, result in zip(bucket.operands, bucket.results, strict=True):
        if bucket.op.native:
            whole, part = (result, operand) if placed[result][axis] is None else (operand, result)
            largest = costs.largest_fraction(placed[whole])
            is_large = whole.type.nbytes * largest >= IN_PLACE_BYTES
            if not (is_large and costs.is_in_place(placed[operand][axis], placed[result][axis], axis)):
                rows = members if isinstance(placed[part][axis], Split) else 1
                yield whole, rows * costs.largest_fraction(placed[part]) / largest
        elif isinstance(placed[operand][axis], Partial):
            yield result, members - 2

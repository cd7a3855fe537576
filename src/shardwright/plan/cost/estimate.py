"""Groups the devices that fare alike in one program, so that a prediction's size does not grow with the cluster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import Error
from shardwright.fuse import Storage, storage_of
from shardwright.ir import Kind, Node, Value
from shardwright.plan.cost.model import CostModel, work_of
from shardwright.sharding.distributed import DistributedProgram, Reshard, Wait, reshard_of
from shardwright.sharding.placement import Floats, Partial


class DeviceClasses:
    """Two members of an axis are alike if their slices of the mesh have equal devices with equal parts of everything.

    The first of each class form a smaller mesh of the given `shape`. Each of its devices is a *column*.
    """

    def __init__(self, costs: CostModel, placements: Iterable[tuple[Any, ...]]) -> None:
        """`placements` has all the program's placements and strategies."""
        mesh, held = costs.mesh.shape, {placement: costs.held(placement) for placement in set(placements)}
        distinct = {id(parts): parts for parts in held.values()}.values()
        traits = np.stack([costs.kinds, *distinct], axis=1).reshape(*mesh, -1)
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
        self.held: dict[tuple[Any, ...], Floats] = {placement: parts[self.devices] for placement, parts in held.items()}


_MOST_CELLS = 1 << 24
"""Nodes times columns. A search holds a few estimates at once, each with some 30 bytes for a cell."""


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
    """Each matrix has a row for each node and a column for each class of devices that fare alike."""

    columns: NDArray[np.intp]
    """For each device of the mesh."""
    compute: Floats
    """Seconds of arithmetic and memory traffic."""
    finish: Floats
    """When the node is done."""
    memory: Floats
    flops: Floats
    """For each device."""
    lives: Sequence[LiveRange]
    moving: float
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


def bucket_seconds(distributed: DistributedProgram, costs: CostModel, node: Node) -> list[float]:
    """For each tensor in a bucket."""
    assert isinstance(node.op, Reshard)
    axis, where = node.op.axis, distributed.placements
    return [
        costs.transfer(result.type.nbytes, where[operand], axis, where[result][axis])
        + costs.latency(axis, position > 0)
        for position, (operand, result) in enumerate(zip(node.operands, node.results, strict=True))
    ]


def estimate(distributed: DistributedProgram, costs: CostModel, start: float = 0.0) -> Estimate:
    """A collective takes off when its last member has started it and its axis is free. What is left of its time
    besides the flight is work for the devices: half where they start it, and half where they wait for it."""
    program = distributed.program
    alike = DeviceClasses(costs, [*distributed.placements.values(), *distributed.strategies.values()])
    shape, rows = alike.shape, (len(program.nodes) + 1, len(alike.devices))
    if rows[0] * rows[1] > _MOST_CELLS:
        raise Error(
            f"The step has {rows[0]:,} ops, and on the mesh {costs.mesh.shape} its devices fare in {rows[1]:,} ways. "
            f"The planner can follow {_MOST_CELLS // rows[0]:,}. Give devices that are nearly equal the same figures "
            "and shares, or plan for fewer."
        )
    storage = storage_of(program)
    own_work = [costs.own_work(axis)[alike.devices] for axis in range(len(shape))]
    seconds_of = cache(lambda *key: costs.compute(*key)[alike.devices])
    compute, finish, flops = np.zeros(rows), np.zeros(rows), np.zeros(rows[1])
    clock = np.full(rows[1], start)
    free, flying, moving = [clock] * len(shape), {}, 0.0
    for time, node in enumerate(program.nodes):
        if isinstance(node.op, Reshard):
            axis, seconds = node.op.axis, sum(bucket_seconds(distributed, costs, node))
            work = seconds * own_work[axis] / 2
            clock = clock + work
            together = np.broadcast_to(clock.reshape(shape).max(axis=axis, keepdims=True), shape).ravel()
            free[axis] = np.maximum(free[axis], together) + seconds * costs.hidden(axis)
            flying[node], moving = (free[axis], work), moving + seconds
        elif isinstance(node.op, Wait):
            arrival, work = flying.pop(reshard_of(node)[0])
            clock = np.maximum(clock, arrival) + work
        elif node in distributed.strategies and node.op.kind is not Kind.VIEW:
            strategy = distributed.strategies[node]
            compute[time] = seconds_of(node.signature, work_of(node, storage.stored), strategy)
            clock = clock + compute[time]
            flops += node.op.flops(node) * alike.held[strategy]
        finish[time] = clock
    finish[-1] = clock
    lives = _lives(distributed, costs, alike, storage)
    changes = np.zeros((rows[0] + 1, rows[1]))
    for life in lives:
        changes[life.start] += life.sizes
        changes[life.stop + 1] -= life.sizes
    return Estimate(alike.columns, compute, finish, changes[:-1].cumsum(axis=0), flops[alike.columns], lives, moving)


def _sized(
    distributed: DistributedProgram, alike: DeviceClasses, value: Value, start: int, stop: int, copies: float = 1
) -> LiveRange:
    return LiveRange(value, start, stop, copies, copies * value.type.nbytes * alike.held[distributed.placements[value]])


def _staging(
    distributed: DistributedProgram, costs: CostModel, alike: DeviceClasses, move: Node, start: int, stop: int
) -> Iterator[LiveRange]:
    """The memory in which a bucket's parts wait to be unpacked or added up."""
    assert isinstance(move.op, Reshard)
    axis, members, where = move.op.axis, costs.mesh.shape[move.op.axis], distributed.placements
    for operand, result in zip(move.operands, move.results, strict=True):
        if move.op.padded:
            whole, part = (result, operand) if where[result][axis] is None else (operand, result)
            largest = costs.largest(where[part]) / costs.largest(where[whole])
            yield _sized(distributed, alike, whole, start, stop, (members + 1) * largest)
        elif isinstance(where[operand][axis], Partial):
            yield _sized(distributed, alike, result, start, stop, members - 2)


def _lives(
    distributed: DistributedProgram, costs: CostModel, alike: DeviceClasses, storage: Storage
) -> list[LiveRange]:
    """Mirrors the runtime: inputs and outputs last the whole call, and the rest lives until it is last read."""
    program, end = distributed.program, len(distributed.program.nodes)
    life = partial(_sized, distributed, alike)
    born: dict[Value, int] = {}
    last: dict[Value, int] = {}
    same: dict[Value, Value] = {}  # For the result of an op that passes its operand through.
    lives = [life(value, 0, end) for value in program.inputs]
    loose: list[list[LiveRange]] = [[]]
    for time, node in enumerate(program.nodes):
        if node.results and node.results[0] not in storage.stored:
            continue
        reads = storage.reads(node)
        if isinstance(node.op, Wait):
            move, _ = reshard_of(node)
            reads |= storage.reads(move)
            lives += _staging(distributed, costs, alike, move, born[move.results[0]], time)
        last.update((same.get(source, source), time) for source in reads)
        if node.op.passes_through:
            for operand, result in zip(node.operands, node.results, strict=True):
                same.update((result, same.get(source, source)) for source in storage.sources.get(operand, ()))
        else:
            born.update(dict.fromkeys(node.results, time))
        if node.op.kind is Kind.LIBRARY and node.op.allocates:
            loose.append([life(result, 0, end) for result in node.results])
    for position, output in enumerate(program.outputs):
        target = program.updates.get(position)
        free = 0 if target is None else last.get(program.inputs[target], 0)
        lives += [life(output, 0, end)] if target is None and output.number is None else []
        for source in {same.get(source, source) for source in storage.sources.get(output, ())} & born.keys():
            if free <= born[source] and np.array_equal(life(source, 0, 0).sizes, life(output, 0, 0).sizes):
                del born[source]  # It is written straight to where the output goes.
            else:
                last[source] = max(last.get(source, 0), free)
    for value, start in born.items():
        dying = [old for old in storage.overwritable(program.nodes[start]) if old in born and last.get(old) == start]
        dying = [old for old in dying if np.array_equal(life(old, 0, 0).sizes, life(value, 0, 0).sizes)]
        if dying:
            last[min(dying, key=born.__getitem__)] = start - 1
    lives += [life(value, start, last.get(value, start)) for value, start in born.items()]
    # A library's own results exist for a moment, on top of memory that is reserved for the whole call.
    return lives + max(loose, key=lambda results: sum(life.sizes.max() for life in results))

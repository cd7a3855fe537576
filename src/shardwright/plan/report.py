"""What there is to say about a plan, as plain data, by the model's own names."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardwright.ir import Kind, Node, Phase
from shardwright.ir.boundary import owner_of
from shardwright.plan.candidates import Candidate
from shardwright.plan.costs import collective_name
from shardwright.plan.distributed import Move, Wait
from shardwright.plan.estimate import move_seconds
from shardwright.plan.placement import describe

_MOST_SAMPLES = 120


@dataclass(frozen=True)
class DeviceReport:
    """A rank that the plan leaves idle has no `track`. Ranks that fare alike have the same one."""

    name: str
    flops: float
    busy: float
    peak_memory: int
    limit: int
    track: int | None


@dataclass(frozen=True)
class Track:
    """A step in equal slices of time: the part of each that is spent computing, its phase, and the most memory."""

    busy: tuple[float, ...]
    phases: tuple[str, ...]
    memory: tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    """A module: how its state is stored, and how the result of its heaviest forward op is placed."""

    module: str
    state: tuple[tuple[str, str], ...]
    work: str


@dataclass(frozen=True)
class Collective:
    """`size` adds up the bytes of the whole tensors."""

    name: str
    axis: int
    phase: str
    module: str
    count: int
    size: int
    seconds: float


@dataclass(frozen=True)
class WholeOp:
    """An op that has no way to be split."""

    op: str
    module: str
    count: int
    where: str


@dataclass(frozen=True)
class Baseline:
    """The same step under `strategy="data"` or `"zero"`."""

    strategy: str
    step_time: float
    peak_memory: int
    fits: bool


@dataclass(frozen=True)
class Report:
    mesh: tuple[int, ...]
    step_time: float
    rounds: int
    """Rounds of messages in a step, each with one bucket of collectives."""
    recomputed: int
    planning_seconds: float
    solver_seconds: float
    devices: tuple[DeviceReport, ...]
    tracks: tuple[Track, ...]
    layers: tuple[Layer, ...]
    collectives: tuple[Collective, ...]
    whole: tuple[WholeOp, ...]
    baselines: tuple[Baseline, ...]


def report_of(
    found: Candidate, limits: Sequence[int], baselines: Sequence[Baseline], planning: float, solving: float
) -> Report:
    estimate, mesh = found.estimate, found.costs.mesh
    busy, peak = estimate.compute.sum(axis=0), estimate.peak
    devices = [DeviceReport("idle", 0.0, 0.0, 0, limit, None) for limit in limits]
    tracks: dict[tuple[float, float], tuple[int, Track]] = {}
    for position, (rank, device) in enumerate(zip(mesh.ranks, found.costs.devices, strict=True)):
        likeness = float(f"{busy[position]:.2e}"), float(f"{peak[position]:.2e}")
        if likeness not in tracks:
            tracks[likeness] = len(tracks), _track(found, position)
        figures = float(estimate.flops[position]), float(busy[position]), round(peak[position]), limits[rank]
        devices[rank] = DeviceReport(device.name, *figures, tracks[likeness][0])
    return Report(
        mesh.shape,
        estimate.step_time,
        sum(isinstance(node.op, Wait) for node in found.distributed.program.nodes),
        found.recomputed,
        planning,
        solving,
        tuple(devices),
        tuple(track for _, track in tracks.values()),
        _layers(found),
        _collectives(found),
        _whole_ops(found),
        tuple(baselines),
    )


def _track(found: Candidate, position: int) -> Track:
    estimate, nodes = found.estimate, found.distributed.program.nodes
    compute, finish = estimate.compute[:, position], estimate.finish[:, position]
    edges = np.linspace(0, estimate.step_time or 1, _MOST_SAMPLES + 1)
    times = np.stack([finish - compute, finish], axis=1).ravel()
    done = np.stack([compute.cumsum() - compute, compute.cumsum()], axis=1).ravel()
    busy = np.diff(np.interp(edges, np.maximum.accumulate(times), done)) / edges[1]
    running = np.minimum(np.searchsorted(finish, edges), max(len(nodes) - 1, 0))
    running[0] = 0
    memory = [
        estimate.memory[start : stop + 1, position].max() for start, stop in zip(running, running[1:], strict=False)
    ]
    phases = [nodes[node].origin.phase.value if nodes else Phase.FORWARD.value for node in running[1:]]
    return Track(tuple(busy.round(3).tolist()), tuple(phases), tuple(map(round, memory)))


def _layers(found: Candidate) -> tuple[Layer, ...]:
    program, where = found.distributed.program, found.distributed.placements
    state = defaultdict(list)
    heaviest: dict[str, Node] = {}
    for node in found.distributed.strategies:
        if node.origin.phase is Phase.FORWARD and node.results and node.op.kind is not Kind.VIEW:
            rival = heaviest.setdefault(node.origin.module, node)
            if node.op.flops(node) > rival.op.flops(rival):
                heaviest[node.origin.module] = node
    for value in (value for value in program.inputs if value in found.graph.state and value.rank):
        module = owner_of(value.name)
        name = value.name.partition("[")[2].replace("]", "") or value.name
        state[module].append((name.removeprefix(f"{module}."), describe(where[value], value.shape)))

    def work(node: Node | None) -> str:
        return (
            f"{node.op.name} {node.types[0]}: {describe(where[node.results[0]], node.types[0].shape)}" if node else ""
        )

    heavy = [module for module, node in heaviest.items() if module in state or node.op.kind is Kind.LIBRARY]
    return tuple(Layer(m, tuple(state.get(m, ())), work(heaviest.get(m))) for m in dict.fromkeys([*heavy, *state]))


def _collectives(found: Candidate) -> tuple[Collective, ...]:
    distributed, where = found.distributed, found.distributed.placements
    totals: dict[tuple[str, int, str, str], list[float]] = defaultdict(lambda: [0, 0, 0.0])
    for node in distributed.program.nodes:
        if isinstance(node.op, Move):
            axis = node.op.axis
            for old, new, seconds in zip(
                node.operands, node.results, move_seconds(distributed, found.costs, node), strict=True
            ):
                source = old
                while source.node is not None and source.node not in distributed.strategies:
                    source = source.node.operands[source.node.results.index(source)]
                origin = source.node.origin if source.node else node.origin
                module = origin.module if source.node else owner_of(source.name)
                total = totals[
                    collective_name(where[old][axis], where[new][axis]) or "", axis, origin.phase.value, module
                ]
                total[:] = total[0] + 1, total[1] + new.type.nbytes, total[2] + seconds
    return tuple(
        Collective(*key, int(count), int(size), float(seconds)) for key, (count, size, seconds) in totals.items()
    )


def _whole_ops(found: Candidate) -> tuple[WholeOp, ...]:
    counts = Counter(
        (node.op.name, node.origin.module, "one device" if any(strategy) else "every device")
        for node, strategy in found.choices.strategies.items()
        if node.op.kind is Kind.LIBRARY and not node.signature.splittable and not node.op.passes_through
    )
    return tuple(WholeOp(op, module, count, where) for (op, module, where), count in counts.items())

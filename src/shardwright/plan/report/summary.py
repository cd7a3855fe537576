"""A plan's report: its predictions as plain data, under the model's own names.

Plan files store these fields by name. A field that is added later needs a default, and none can be renamed.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardwright.cluster.overheads import overheads
from shardwright.ir import Kind, Node, Phase, QualifiedName
from shardwright.ir.sizes import is_symbolic
from shardwright.plan.cost.estimate import bucket_seconds
from shardwright.plan.passes.recomputation import blocks_of
from shardwright.plan.report.wording import StrategyDescriber, describe_placement
from shardwright.plan.search.candidates import PlanCandidate
from shardwright.sharding.distributed import Reshard, Wait, collective_name
from shardwright.sharding.placement import Floats

_SLICES = 120

ModuleKeys = tuple[str | int, ...]
"""The keys of a module's `QualifiedName`."""


@dataclass(frozen=True)
class DeviceReport:
    """A rank that the plan leaves idle has no `track`. Ranks with similar figures have the same one."""

    name: str
    flops: float
    busy: float
    peak_memory: int
    limit: int
    track: int | None
    overheads: tuple[tuple[str, int], ...] = ()
    """What a GPU holds besides tensors. The `limit` leaves room for that."""


@dataclass(frozen=True)
class Track:
    """A step in equal slices of time: the part of each that is spent computing, its main phase, and the most memory."""

    busy: tuple[float, ...]
    phases: tuple[str, ...]
    memory: tuple[int, ...]


@dataclass(frozen=True)
class TensorReport:
    """A module's tensor `name`, or a `slot` that belongs to it. `placement` has a phrase for each mesh axis."""

    name: str
    slot: str
    shape: tuple[int, ...]
    placement: tuple[str, ...]


@dataclass(frozen=True)
class LayerReport:
    """A module. `work` has a phrase for each mesh axis on how its heaviest forward op is run, if it has an op.

    `state` leaves out gradients and optimizer state that are placed like their parameter.
    """

    module: ModuleKeys
    work: tuple[str, ...]
    state: tuple[TensorReport, ...]


@dataclass(frozen=True)
class CollectiveReport:
    """`size` adds up the bytes of the whole tensors."""

    name: str
    axis: int
    phase: str
    module: ModuleKeys
    count: int
    size: int
    seconds: float


@dataclass(frozen=True)
class WholeOp:
    """An op that has no way to be split."""

    op: str
    module: ModuleKeys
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
    ranks: tuple[int, ...]
    """The ranks on the mesh, in row-major order."""
    step_time: float
    rounds: int
    """Rounds of messages in a step, each with one bucket of collectives."""
    recomputed: tuple[tuple[ModuleKeys, ...], ...]
    """The blocks that the backward pass recomputes: each is one module, or its first and its last."""
    planning_seconds: float
    solver_seconds: float
    devices: tuple[DeviceReport, ...]
    tracks: tuple[Track, ...]
    layers: tuple[LayerReport, ...]
    collectives: tuple[CollectiveReport, ...]
    whole: tuple[WholeOp, ...]
    baselines: tuple[Baseline, ...]


def report_of(
    found: PlanCandidate, limits: Sequence[int], baselines: Sequence[Baseline], planning: float, solving: float
) -> Report:
    estimate, mesh = found.estimate, found.costs.mesh
    busy, peak = estimate.compute.sum(axis=0)[estimate.columns], estimate.peak
    devices = [DeviceReport("", 0.0, 0.0, 0, limit, None) for limit in limits]
    tracks: dict[tuple[str, str, str], tuple[int, Track]] = {}
    for position, (rank, device) in enumerate(zip(mesh.ranks, found.costs.devices, strict=True)):
        likeness = device.name, f"{busy[position]:.1e}", f"{peak[position]:.1e}"
        if likeness not in tracks:
            tracks[likeness] = len(tracks), _track(found, int(estimate.columns[position]))
        figures = float(estimate.flops[position]), float(busy[position]), round(peak[position]), limits[rank]
        devices[rank] = DeviceReport(
            device.name, *figures, tracks[likeness][0], tuple(overheads(device, len(limits)).items())
        )
    return Report(
        mesh.shape,
        mesh.ranks,
        estimate.step_time,
        sum(isinstance(node.op, Wait) for node in found.distributed.program.nodes),
        _recomputed(found),
        planning,
        solving,
        tuple(devices),
        tuple(track for _, track in tracks.values()),
        _layers(found),
        _collectives(found),
        _whole_ops(found),
        tuple(baselines),
    )


def _track(found: PlanCandidate, column: int) -> Track:
    estimate, nodes = found.estimate, found.distributed.program.nodes
    compute, finish = estimate.compute[:, column], estimate.finish[:, column]
    edges = np.linspace(0, estimate.step_time or 1, _SLICES + 1)
    starts_and_ends = np.maximum.accumulate(np.stack([finish - compute, finish], axis=1).ravel())

    def busy_with(phase: Phase) -> Floats:
        own = compute * [*(node.origin.phase is phase for node in nodes), False]
        done = np.stack([own.cumsum() - own, own.cumsum()], axis=1).ravel()
        return np.asarray(np.diff(np.interp(edges, starts_and_ends, done)) / edges[1])

    phases = list(Phase)
    busy = np.array([busy_with(phase) for phase in phases])
    running = [0, *np.searchsorted(finish[:-1], edges[1:-1]), len(nodes)]
    return Track(
        tuple(busy.sum(axis=0).clip(0, 1).round(3).tolist()),
        tuple(phases[busiest].value for busiest in busy.argmax(axis=0)),
        tuple(round(estimate.memory[first : last + 1, column].max()) for first, last in itertools.pairwise(running)),
    )


def _recomputed(found: PlanCandidate) -> tuple[tuple[ModuleKeys, ...], ...]:
    """A block goes by the innermost module that holds all of it, or failing that by its first and last."""
    names: list[tuple[ModuleKeys, ...]] = []
    for block in blocks_of(found.graph.program)[: found.recomputed]:
        modules = [node.origin.path for node in block if node.origin.path] or [QualifiedName()]
        shared = itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*modules, strict=False))
        common = tuple(keys[0] for keys in shared)
        names.append((common,) if len(common) > 1 or modules[0] == modules[-1] else (modules[0], modules[-1]))
    return tuple(names)


def _layers(found: PlanCandidate) -> tuple[LayerReport, ...]:
    def weight(node: Node) -> tuple[bool, float]:
        return node.op.kind is Kind.LIBRARY, node.flops

    heaviest: dict[ModuleKeys, Node] = {}
    for node in found.graph.leaders:
        computes = node.results and node.op.kind is not Kind.VIEW and not node.op.passes_through
        other = heaviest.get(node.origin.path)
        if computes and node.origin.phase is Phase.FORWARD and (other is None or weight(node) > weight(other)):
            heaviest.pop(node.origin.path, None)  # Layers are listed in the order of their heaviest ops.
            heaviest[node.origin.path] = node
    state, describer = _state_by_module(found), StrategyDescriber(found.graph.state)
    work = {
        module: describer.describe(node, found.choices.strategies[node])
        for module, node in heaviest.items()
        if module in state or node.op.kind is Kind.LIBRARY
    }
    return tuple(LayerReport(module, work.get(module, ()), tuple(state.get(module, ()))) for module in work | state)


def _state_by_module(found: PlanCandidate) -> dict[ModuleKeys, list[TensorReport]]:
    inputs, placed = found.graph.program.inputs, found.choices.inputs
    listed = [
        (state, inputs[at].shape, placed[at]) for at, state in found.graph.boundary.state.items() if inputs[at].rank
    ]
    owners = {state.owner: placement for state, _, placement in listed if not state.slot}
    tensors: dict[ModuleKeys, list[TensorReport]] = defaultdict(list)
    for state, shape, placement in (entry for entry in listed if not is_symbolic(*entry[1])):
        if not state.slot or owners.get(state.owner) != placement:
            name = str(QualifiedName(state.owner[-1:]))
            tensors[state.module].append(TensorReport(name, state.slot, shape, describe_placement(placement, shape)))
    return {module: sorted(own, key=lambda tensor: bool(tensor.slot)) for module, own in tensors.items()}


def _collectives(found: PlanCandidate) -> tuple[CollectiveReport, ...]:
    """A collective is attributed to the module that produces or owns the tensor."""
    distributed, placed, state = found.distributed, found.distributed.placements, found.graph.state
    sent: dict[tuple[str, int, str, ModuleKeys], list[tuple[int, float]]] = defaultdict(list)
    for node in distributed.program.nodes:
        if not isinstance(node.op, Reshard):
            continue
        axis, times = node.op.axis, bucket_seconds(distributed, found.costs, node)
        for source, result, seconds in zip(node.operands, node.results, times, strict=True):
            name = collective_name(placed[source][axis], placed[result][axis]) or ""
            while source.node is not None and source.node not in distributed.strategies:
                source = source.node.operands[source.node.results.index(source)]
            module = source.node.origin.path if source.node else state[source].module if source in state else ()
            sent[name, axis, (source.node or node).origin.phase.value, module].append((result.type.nbytes, seconds))
    return tuple(
        CollectiveReport(*key, len(each), sum(size for size, _ in each), float(sum(seconds for _, seconds in each)))
        for key, each in sent.items()
    )


def _whole_ops(found: PlanCandidate) -> tuple[WholeOp, ...]:
    counts = Counter(
        (node.op.name, node.origin.path, "one device" if any(strategy) else "every device")
        for node, strategy in found.choices.strategies.items()
        if node.op.kind is Kind.LIBRARY and not node.signature.splittable and not node.op.passes_through
    )
    return tuple(WholeOp(op, module, count, where) for (op, module, where), count in counts.items())

"""Makes the program for a call that no earlier one serves: alone, or together with the other ranks."""

import dataclasses
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Hashable, MutableMapping

import torch

from shardwright.capture import Captured, Frame, Role, capture
from shardwright.capture.guards.policies import HeuristicPolicy
from shardwright.capture.recompiles import recompile_reason
from shardwright.capture.tracer import Invoke
from shardwright.cluster import Cluster, join, local_device
from shardwright.cluster.group import WORLD, as_bytes
from shardwright.errors import Error
from shardwright.frontends.batch.rows import with_row_inputs
from shardwright.frontends.entry import CacheEntry
from shardwright.frontends.faults import stage
from shardwright.frontends.lowered import Lowered
from shardwright.frontends.options import KernelOptions
from shardwright.frontends.pipeline import Target, arithmetic_digest, localize
from shardwright.frontends.planning import Planning, shards_of
from shardwright.ir.passes import infrequent_gc
from shardwright.plan import Plan
from shardwright.plan.plan import fingerprint
from shardwright.runtime import Arena
from shardwright.runtime.padded import create_groups
from shardwright.sharding.partition import Exchange

MOST_PROGRAMS = 64
_OFTEN = (8, MOST_PROGRAMS)
"""The numbers of captures with one cause at which the user is told."""
_TIGHTENINGS = 2
_JOINT_ARENAS: MutableMapping[torch.device, Arena] = weakref.WeakValueDictionary()
"""Functions that all ranks run together take turns, so they need only one arena between them."""


class Compiler:
    """With `planning`, programs are split over the ranks. Without, they run on their arguments' device."""

    def __init__(
        self, name: str, invoke: Invoke, planning: Planning | None, device: torch.device | None, options: KernelOptions
    ) -> None:
        self.name, self.planning = name, planning
        self._invoke, self._device, self._options = invoke, device, options
        self._captures: list[Captured] = []
        self._guess: HeuristicPolicy | None = None
        self._causes: Counter[str] = Counter()
        self._arenas: dict[torch.device, Arena] = {}

    def lower(self, frame: Frame) -> Lowered:
        captured, device = with_row_inputs(self.capture(frame), frame), self.device_for(frame)
        if self.planning is None:
            return Lowered(self.name, captured, frame, Target(WORLD, device), self._options)
        if self.planning.cluster is None:
            join()
        cluster, (rank, _) = self.planning.cluster_for(device), (WORLD.rank, WORLD.size)
        _, plan = self.planning.plan(self.name, captured, shards_of(captured, frame), cluster)
        rank = rank if rank in plan.mesh.ranks else plan.mesh.ranks[0]
        claim = self.planning.claim_for(captured) if len(cluster) > 1 else None
        return Lowered(self.name, captured, frame, Target(WORLD, device, plan, rank, claim=claim), self._options)

    @infrequent_gc()
    def alone(self, frame: Frame) -> CacheEntry:
        if (planning := self.planning) is not None:
            planning.check_ranks()
        captured, device = self.capture(frame), self.device_for(frame)
        moves = any(
            x.device != device for x, role in zip(frame.tensors, frame.roles, strict=True) if role is Role.STATE
        )
        if planning is None or not (moves or planning.cluster or planning.request.memory is not None):
            return self._entry(captured, Target(WORLD, device))
        cluster = planning.cluster_for(device)
        plan, _ = planning.plan(self.name, captured, shards_of(captured, frame), cluster)
        claim = planning.claim_for(captured) if moves else None
        return self._within_memory(captured, Target(WORLD, device, plan, claim=claim), cluster)

    @infrequent_gc()
    def here(self, captured: Captured) -> CacheEntry:
        """Builds a program for this process alone, on the device of its tensors."""
        devices = [*(device for _, device in captured.layouts), *(output.device for output in captured.outputs)]
        return self._entry(captured, Target(WORLD, next((x for x in devices if x.type != "cpu"), torch.device("cpu"))))

    @infrequent_gc()
    def together(self, frame: Frame) -> CacheEntry:
        """All capture, rank 0 plans, and all build. Each of these ends with the ranks comparing notes."""
        planning, device, (rank, _) = self.planning, self.device_for(frame), (WORLD.rank, WORLD.size)
        assert planning is not None

        def trace() -> tuple[Captured, Hashable]:
            planning.check_ranks()
            captured = with_row_inputs(self.capture(frame), frame)
            constants = [zlib.crc32(as_bytes(x.cpu().contiguous()).numpy().data) for x in captured.constants]
            computed = fingerprint(captured.program, captured.boundary), captured.tape.fingerprint(), captured.numbers
            return captured, (*computed, *constants, planning.cluster is None)

        captured, traced = WORLD.run_and_gather(trace)
        for other in (number for number, told in enumerate(traced) if told != traced[0]):
            raise Error(
                f"{self.name} computes something else on rank {other} than on rank 0. Every rank needs the same "
                "model, options and constants, and no code in the step may depend on the rank."
            )
        cluster, shards = planning.cluster_for(device), shards_of(captured, frame)
        plan = planning.by_first_rank(lambda: planning.plan(self.name, captured, shards, cluster)[0])
        return self._within_memory(
            captured, Target(WORLD, device, plan, rank, claim=planning.claim_for(captured)), cluster
        )

    def _within_memory(self, captured: Captured, target: Target, cluster: Cluster) -> CacheEntry:
        """A plan's memory is a prediction. If a built program needs more than a rank may use, this plans again."""
        planning = self.planning
        assert planning is not None
        for attempt in range(_TIGHTENINGS + 1):
            entry, needs = self._build(captured, target)
            if not planning.is_exceeded(needs, cluster, last_chance=attempt == _TIGHTENINGS):
                break
            target = dataclasses.replace(target, plan=planning.tighten(self.name, _plan_of(target), captured, needs))
        return entry

    def _build(self, captured: Captured, target: Target) -> tuple[CacheEntry, list[int]]:
        """Builds this rank's share. Also gives the bytes that each rank needs."""
        mesh = _plan_of(target).mesh
        axes = range(len(mesh.shape))

        def build() -> tuple[CacheEntry, tuple[int, list[str], set[tuple[int, ...]]]]:
            entry = self._entry(captured, target)
            local = entry.local
            if local is None:
                return entry, (0, [], set())
            rings = {node.op.ranks for node in local.program.nodes if isinstance(node.op, Exchange) and node.op.padded}
            return entry, (local.schedule.peak_bytes, [arithmetic_digest(local, target.device, a) for a in axes], rings)

        entry, told = WORLD.run_and_gather(build)
        needs, digests, rings = zip(*told, strict=True)
        create_groups(set().union(*rings), WORLD)
        alike = all(digests[rank][a] == digests[mesh.group(rank, a)[0]][a] for rank in mesh.ranks for a in axes)
        if alike or target.broadcast_replicas:
            return entry, list(needs)
        return self._build(captured, dataclasses.replace(target, broadcast_replicas=True))

    def capture(self, frame: Frame) -> Captured:
        """Leaves the frame following the capture's script."""
        for _ in frame.following(captured.spec for captured in self._captures):
            for captured in self._captures:
                if captured.is_for(frame) and captured.tape.replay(frame.host_inputs()) is not None:
                    return captured
        self._guess = self._guess or HeuristicPolicy(frame.function)
        captured = capture(frame, self._invoke, self._guess, self._traced_device())
        if self._captures:
            self._note_cause(frame)
        self._captures = [captured, *filter(None, [captured.steady]), *self._captures][:MOST_PROGRAMS]
        return captured

    def _note_cause(self, frame: Frame) -> None:
        change = recompile_reason(self._captures, frame)
        self._causes[change.what] += 1
        if (count := self._causes[change.what]) in _OFTEN and not (self.planning and WORLD.rank):
            warnings.warn(
                f"{self.name} has been compiled again {count} times because of {change.what}, which now "
                f"{change.how}. {change.advice} A function keeps its {MOST_PROGRAMS} latest programs.",
                stacklevel=1,
            )

    def _traced_device(self) -> torch.device | None:
        """Where the step runs, if not on the host. All ranks need one program, so a mixed job traces the host's."""
        device = self._device or local_device() if self.planning and not WORLD.is_mixed else None
        return device if device and device.type != "cpu" else None

    def agree_on_capture(self, frame: Frame) -> None:
        """Collective. Only a capture tells which of a call's inputs count, and so have to be equal on all ranks."""
        WORLD.compare_devices(self.device_for(frame))
        WORLD.run(lambda: self.capture(frame))

    def device_for(self, frame: Frame) -> torch.device:
        if self.planning is not None and (self._device or local_device().type == "cuda"):
            return self._device or local_device()
        return next((x.device for x in frame.tensors if x.device.type not in ("cpu", "meta")), torch.device("cpu"))

    def _entry(self, captured: Captured, target: Target) -> CacheEntry:
        working = target.plan is None or target.rank in target.plan.mesh.ranks
        arenas = _JOINT_ARENAS if target.splits_state and WORLD.size > 1 else self._arenas
        arena = arenas.setdefault(target.device, Arena(target.device))
        arena.release()  # Tuning has the use of that memory meanwhile.
        local = localize(self.name, captured, target, self._options) if working else None
        with stage("building", self.name):
            return CacheEntry(captured, target, local, arena)


def _plan_of(target: Target) -> Plan:
    assert target.plan is not None
    return target.plan

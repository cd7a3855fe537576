"""The planner's top level: tries each mesh, keeps the fastest plan that fits, and caches it."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from shardwright import cache
from shardwright.cluster import Cluster, Mesh, flat_mesh, format_bytes
from shardwright.errors import Error
from shardwright.ir import Boundary, Kind, Program
from shardwright.plan.candidates import Candidate, Search, Variants, best
from shardwright.plan.placement import Placement, Shares
from shardwright.plan.plan import Decisions, Plan, fingerprint
from shardwright.plan.report import Baseline, report_of
from shardwright.plan.request import Request
from shardwright.plan.serialization import from_json, to_json


@dataclasses.dataclass(frozen=True)
class Pinned:
    """State that is placed already, and that the plan has to take as it is."""

    mesh: Mesh
    placements: Mapping[str, Placement]
    shares: tuple[Shares, ...] | None = None
    """How to deal out the work, if that has been settled too."""


def make_plan(
    program: Program, boundary: Boundary, cluster: Cluster, request: Request, pinned: Pinned | None = None
) -> Plan:
    identity = fingerprint(program, boundary)
    key = cache.digest(_code_version(), identity, repr(cluster), repr(request), repr(pinned))
    saved = cache.load("plans", key)
    if saved is not None:
        with contextlib.suppress(Error):
            return from_json(saved.decode())
    plan = _search(program, boundary, identity, cluster, request, pinned)
    cache.store("plans", key, to_json(plan).encode())
    return plan


@functools.cache
def _code_version() -> str:
    """A cached plan is only as good as the planner that made it."""
    package = Path(__file__).parent.parent
    return cache.digest(*(file.read_bytes() for file in sorted(package.rglob("*.py"))))


def _search(
    program: Program, boundary: Boundary, identity: str, cluster: Cluster, request: Request, pinned: Pinned | None
) -> Plan:
    started = time.monotonic()
    deadline = started + request.time_limit
    variants = Variants(program, boundary, pinned.placements if pinned else {})
    meshes = [pinned.mesh] if pinned else request.meshes(cluster)
    searches = [Search(variants, cluster, mesh, request, deadline) for mesh in meshes]
    if pinned and pinned.shares:
        searches[0].by_speed = pinned.shares
    state = sum(program.inputs[position].type.nbytes for position in boundary.state)
    flops = sum(node.op.flops(node) for node in program.nodes if node.op.kind is Kind.LIBRARY)
    found: Candidate | None = None
    # Meshes that follow the topology come first, so that the others can often be ruled out by their time.
    for search in sorted(searches, key=lambda search: (-len(search.mesh.ranks), abs(len(search.mesh.shape) - 2))):
        bound = found.estimate.step_time if found and found.fits else np.inf
        hopeless = state > search.limits.sum() or flops / search.rates.sum() > bound
        if found is None or not (hopeless or (found.fits and time.monotonic() > deadline)):
            found = best(found, search.run(bound))
    assert found is not None
    if not found.fits:
        found = best(found, next(search for search in searches if search.costs is found.costs).smallest())
    if not found.fits:
        raise _does_not_fit(found)
    baselines = []
    for strategy in ("data", "zero") if pinned is None and len(cluster) > 1 else ():
        plain = dataclasses.replace(request, strategy=strategy, pin={}, mesh=None, shares=None)
        search = Search(variants, cluster, flat_mesh(cluster), plain, deadline)
        other = found if request.strategy == strategy else search.unlimited(search.by_speed)
        if strategy == "zero" and not other.fits:
            other = search.limited(0, search.by_speed, search.by_memory)
        baselines.append(Baseline(strategy, other.estimate.step_time, int(other.estimate.peak.max()), other.fits))
    solving = sum(search.solve_seconds for search in searches)
    report = report_of(found, request.limits(cluster), baselines, time.monotonic() - started, solving)
    return Plan(cluster, found.costs.mesh, Decisions.of(found, identity), report)


def _does_not_fit(closest: Candidate) -> Error:
    peak, limits = closest.estimate.peak, closest.limits
    worst = int(np.argmax(peak / limits))
    at = int(closest.estimate.memory[:, worst].argmax())
    live = sorted(
        (life for life in closest.estimate.lives if life.start <= at <= life.stop), key=lambda x: -x.sizes[worst]
    )
    lines = []
    for life in live[:5]:
        node = life.value.node
        name = life.value.name if node is None else f"{node.op.name} in the {node.origin.phase} of {node.origin.module}"
        lines.append(f"  {format_bytes(int(life.sizes[worst]))}: {name.removesuffix(' of ')}, {life.value.type}")
    # A little is added, so that the figure still suffices once it is rounded for print.
    least = ", ".join(dict.fromkeys(format_bytes(int(limit * closest.pressure * 1.01)) for limit in limits))
    return Error(
        f"No plan fits in memory. The least that would do is {least} a device, where there is "
        f"{', '.join(dict.fromkeys(format_bytes(int(limit)) for limit in limits))}. Use a smaller batch, or more "
        f"devices. The largest tensors on rank {closest.costs.mesh.ranks[worst]} at its peak:\n" + "\n".join(lines)
    )

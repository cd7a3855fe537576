"""Finds the plan for each program of one parallelized function, so that all of them agree on where state lies."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping

import torch
from rich.console import Console

from shardwright.capture import Captured, Frame
from shardwright.cluster import Cluster, format_seconds
from shardwright.errors import Error
from shardwright.plan import Pinned, Plan, Request, make_plan
from shardwright.plan.plan import fingerprint, state_types
from shardwright.runtime import ranks
from shardwright.runtime.hollow import Hollow, Shard
from shardwright.solve import Progress


@functools.cache
def measured(device: torch.device, ranks: int) -> Cluster:
    """Collective. The ranks are measured once in a process."""
    return Cluster.measure(device=device)


def shards_of(captured: Captured, frame: Frame) -> dict[str, Shard]:
    given = zip(captured.program.inputs, (frame.tensors[position] for position in captured.tensors), strict=False)
    return {value.name: tensor.shard for value, tensor in given if isinstance(tensor, Hollow)}


class Planning:
    """The steady step is planned freely. Every other program then takes the state as that plan places it."""

    def __init__(self, cluster: Cluster | None, request: Request, given: Plan | None) -> None:
        self.cluster = cluster or (given and given._cluster)
        self.request, self.given = request, given
        self.plans: list[Plan] = [given] if given else []
        if given and cluster and len(cluster) != len(given._cluster):
            raise Error(f"The plan is for {len(given._cluster)} ranks, but the cluster has {len(cluster)}.")

    def cluster_for(self, device: torch.device) -> Cluster:
        """Collective, if no cluster was given."""
        return self.cluster or measured(device, ranks.world()[1])

    def plan(self, captured: Captured, shards: Mapping[str, Shard], cluster: Cluster) -> Plan:
        if len({shard.mesh for shard in shards.values()}) > 1:
            raise Error(
                "The state was split over different meshes, by different functions. Call sw.gather on it first."
            )
        steady = captured.steady
        if self.given is not None:
            _check_fit(self.given, steady or captured)
        home = (
            self._plan_one(steady, shards, cluster, self._home(steady, shards))
            if steady
            else self._home(captured, shards)
        )
        return self._plan_one(captured, shards, cluster, home)

    def _home(self, captured: Captured, shards: Mapping[str, Shard]) -> Plan | None:
        """The first plan that was made for this state."""
        types = state_types(captured.program, captured.boundary)
        for plan in self.plans:
            known = plan._decisions.state
            shared = types.keys() & known.keys()
            if shared and all(types[name] == known[name][0] for name in shared) and _agrees(plan, shards):
                return plan
        return None

    def _plan_one(self, captured: Captured, shards: Mapping[str, Shard], cluster: Cluster, home: Plan | None) -> Plan:
        identity = fingerprint(captured.program, captured.boundary)
        placed = {name: placement for name, (_, placement) in home._decisions.state.items()} if home else {}
        placed |= {name: shard.placement for name, shard in shards.items()}
        for plan in self.plans:
            same = all(placed.get(name, where) == where for name, (_, where) in plan._decisions.state.items())
            if (
                plan._decisions.program == identity
                and same
                and _agrees(plan, shards)
                and (not home or home._mesh == plan._mesh)
            ):
                return plan
        pinned = None
        if home is not None:
            pinned = Pinned(home._mesh, placed, home._decisions.shares, home._decisions.recomputed)
        elif shards:
            pinned = Pinned(next(iter(shards.values())).mesh, placed)
        request = self.request if pinned is None else dataclasses.replace(self.request, pin={}, shares=None)
        with showing_progress(request) as request:
            self.plans.append(make_plan(captured.program, captured.boundary, cluster, request, pinned))
        return self.plans[-1]


def _agrees(plan: Plan, shards: Mapping[str, Shard]) -> bool:
    known = plan._decisions.state
    return all(
        s.mesh == plan._mesh and (name not in known or known[name][1] == s.placement) for name, s in shards.items()
    )


def _check_fit(plan: Plan, captured: Captured) -> None:
    known = plan._decisions.state
    for name, type_ in state_types(captured.program, captured.boundary).items():
        if name not in known and name not in captured.boundary.gradients:
            raise Error(f"The plan does not fit this step: it was made for a step without {name}.")
        if name in known and known[name][0] != type_:
            raise Error(f"The plan does not fit this step: it has {name} as {known[name][0]}, and the step as {type_}.")
    parameters = {value.name for value in captured.program.inputs}
    for name in known:
        if name not in parameters and "[" not in name and not name.endswith(".grad"):
            raise Error(f"The plan does not fit this step: it was made for a step with {name}, which this one lacks.")


@contextlib.contextmanager
def showing_progress(request: Request) -> Iterator[Request]:
    """On a terminal, shows where the solver stands."""
    if not sys.stderr.isatty() or ranks.world()[0]:
        yield request
        return
    with Console(stderr=True).status("Planning") as status:

        def show(what: str, progress: Progress) -> None:
            found = format_seconds(progress.cost) if progress.cost < float("inf") else "none yet"
            status.update(f"Planning {what}: best {found}, at least {format_seconds(max(progress.lower_bound, 0))}")

        yield dataclasses.replace(request, progress=show)

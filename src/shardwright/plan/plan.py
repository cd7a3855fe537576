"""The `Plan`: what was decided for one program on one cluster, and what is predicted of it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from shardwright.cluster import Cluster, Mesh
from shardwright.errors import Error
from shardwright.files import replace_file
from shardwright.ir import Boundary, Program
from shardwright.ir.sizes import by_hints
from shardwright.plan import serialization
from shardwright.plan.cost.model import CostModel
from shardwright.plan.decisions import Decisions
from shardwright.plan.passes.recomputation import recompute
from shardwright.plan.report import render
from shardwright.plan.report.summary import Report
from shardwright.schedule.bucketing import bucket_and_order
from shardwright.sharding.distributed import DistributedProgram
from shardwright.sharding.graph import ShardingChoices, ShardingGraph
from shardwright.sharding.replicas import with_broadcasts
from shardwright.sharding.resharding import Resharder, distribute


@dataclass(frozen=True, repr=False)
class Plan:
    """How a step is split over a cluster. All figures are predictions. `str(plan)` is a summary."""

    cluster: Cluster
    mesh: Mesh
    decisions: Decisions
    report: Report

    @property
    def step_time(self) -> float:
        """Seconds for one step."""
        return self.report.step_time

    @property
    def flops(self) -> tuple[float, ...]:
        """The operations that each rank performs in one step."""
        return tuple(device.flops for device in self.report.devices)

    @property
    def peak_memory(self) -> tuple[int, ...]:
        """The most bytes of tensors that each rank holds."""
        return tuple(device.peak_memory for device in self.report.devices)

    def explain(self, format: str = "text") -> str:
        """The plan layer by layer, as "text" or as one self-contained "html" page."""
        if format not in ("text", "html"):
            raise Error(f'A plan is explained as "text" or as "html", not as {format!r}.')
        return render.page(self.report) if format == "html" else render.explanation(self.report)

    def __str__(self) -> str:
        return render.summary(self.report)

    def __repr__(self) -> str:
        return f"<Plan for {len(self.cluster)} ranks on a mesh of {self.mesh.shape}: {self.step_time:.3g} s a step>"

    def to_json(self) -> str:
        return serialization.encode(self.cluster, self.mesh, self.decisions, self.report)

    @staticmethod
    def from_json(data: str | bytes) -> Plan:
        return Plan(*serialization.decode(data))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON, atomically. It replaces an earlier plan, and no other file."""
        replace_file(Path(path), self.to_json(), "plan", serialization.is_plan)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        try:
            return Plan.from_json(serialization.read(Path(path)))
        except OSError as error:
            raise Error(f"{os.fspath(path)}: cannot read the plan: {error.strerror}") from error
        except Error as error:
            raise Error(f"{os.fspath(path)}: {error}") from None

    @by_hints()
    def bind(self, program: Program, boundary: Boundary) -> tuple[ShardingGraph, ShardingChoices]:
        """Runs the plan's passes on the program that was planned, at any sizes, and resolves the choices for it."""
        graph = ShardingGraph(recompute(program, self.decisions.recomputed), boundary)
        return graph, self.decisions.bind(graph)

    @by_hints()
    def distribute(self, program: Program, boundary: Boundary, broadcast_replicas: bool = False) -> DistributedProgram:
        """The distributed program, in the order that all ranks follow."""
        costs = CostModel(self.cluster, self.mesh)
        distributed = distribute(*self.bind(program, boundary), Resharder(costs))
        if broadcast_replicas:
            distributed = with_broadcasts(distributed, self.mesh.shape)
        return bucket_and_order(distributed, costs, self.decisions.budget)

"""The `Plan`: what was decided for one program on one cluster, and what is predicted of it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from shardwright import cache
from shardwright.cluster import Cluster, Mesh
from shardwright.errors import Error
from shardwright.ir import Boundary, Node, Program, Type
from shardwright.ir.printer import format_program
from shardwright.plan.cost.model import CostModel
from shardwright.plan.passes.recomputation import recompute
from shardwright.plan.report.summary import Report
from shardwright.plan.search.candidates import PlanCandidate
from shardwright.schedule.bucketing import bucket_and_order
from shardwright.sharding.batch import is_row_split
from shardwright.sharding.distributed import DistributedProgram
from shardwright.sharding.graph import ShardingChoices, ShardingGraph
from shardwright.sharding.placement import ONE_DEVICE, Partial, Placement, Shares, Split, is_valid_for
from shardwright.sharding.replicas import with_broadcasts
from shardwright.sharding.resharding import Resharder, distribute
from shardwright.sharding.strategies import Linear, Strategy, can_run_on_one_device, linear_choices


def fingerprint(program: Program, boundary: Boundary) -> str:
    """Equal for programs to which the same decisions apply."""
    names = [program.inputs[position].name for position in sorted(boundary.state)]
    places = [(node.origin.module, node.origin.phase.value) for node in program.nodes]
    state = sorted(boundary.state), names, sorted(boundary.created.items())
    rows = [f"{position} arrives split along {rows.dim}" for position, rows in sorted(boundary.rows.items())]
    return cache.digest(format_program(program, origins=False), repr(state), repr(places), *rows)


def state_types(program: Program, boundary: Boundary) -> dict[str, Type]:
    created = {name: program.outputs[position].type for position, name in boundary.created.items()}
    return created | {program.inputs[i].name: program.inputs[i].type for i in sorted(boundary.state)}


@dataclass(frozen=True)
class Decisions:
    """`ShardingChoices` by position and not by object, so that they can be sent to other ranks and saved."""

    program: str
    """The fingerprint of the program that they were made for."""
    state: Mapping[str, tuple[Type, Placement]]
    shares: tuple[Shares, ...]
    """On each axis, the shares by which most of the arithmetic is dealt."""
    recomputed: int
    budget: float
    inputs: tuple[Placement, ...]
    strategies: tuple[Strategy, ...]
    held: Mapping[int, Placement]
    outputs: tuple[Placement, ...]

    @staticmethod
    def of(candidate: PlanCandidate, program: str) -> Decisions:
        graph, choices = candidate.graph, candidate.choices
        placed = {name: choices.outputs[position] for position, name in graph.boundary.created.items()}
        placed |= {graph.program.inputs[position].name: choices.inputs[position] for position in graph.boundary.state}
        work = [Counter({Shares.even(members): 0.0}) for members in candidate.costs.mesh.shape]
        for node, strategy in choices.strategies.items():
            for axis, choice in enumerate(strategy):
                if isinstance(choice, Split) and choice.dim != ONE_DEVICE:
                    work[axis][choice.shares] += node.op.flops(node)  # type: ignore[assignment]
        return Decisions(
            program,
            {name: (type_, placed[name]) for name, type_ in state_types(graph.program, graph.boundary).items()},
            tuple(axis.most_common(1)[0][0] for axis in work),
            candidate.recomputed,
            candidate.budget,
            choices.inputs,
            tuple(choices.strategies[node] for node in graph.choosers),
            {number: choices.held[value] for number, value in enumerate(graph.values) if value in choices.held},
            choices.outputs,
        )

    def bind(self, graph: ShardingGraph) -> ShardingChoices:
        """Checks every choice, since a file may have been edited, and a wrong choice would give wrong numbers."""
        program, boundary = graph.program, graph.boundary
        counts = len(self.inputs), len(self.strategies), len(self.outputs)
        sound = counts == (len(program.inputs), len(graph.choosers), len(program.outputs))
        sound = sound and all(0 <= number < len(graph.values) for number in self.held)
        if sound:
            held = {graph.values[number]: placement for number, placement in self.held.items()}
            placed = [*zip(program.inputs, self.inputs, strict=True), *zip(program.outputs, self.outputs, strict=True)]
            whole = [p for i, p in enumerate(self.inputs) if i not in boundary.state and i not in boundary.rows]
            whole += [p for i, p in enumerate(self.outputs) if i not in boundary.created and i not in program.updates]
            sound = (
                all(is_valid_for(value.shape, placement) for value, placement in [*placed, *held.items()])
                and all(map(can_run, graph.choosers, self.strategies))
                and all(self.outputs[output] == self.inputs[target] for output, target in program.updates.items())
                and all(is_row_split(rows, self.inputs[position]) for position, rows in boundary.rows.items())
                and not any(entry for placement in whole for entry in placement)
            )
        if not sound:
            raise Error("The plan is damaged: its choices do not suit the program that it names. Plan again.")
        return ShardingChoices(self.inputs, dict(zip(graph.choosers, self.strategies, strict=True)), held, self.outputs)


def can_run(node: Node, strategy: Strategy) -> bool:
    signature = node.signature
    return is_valid_for(signature.sizes, strategy) and all(
        choice in linear_choices(node)
        if isinstance(choice, Linear | Partial)
        else choice is None
        or (can_run_on_one_device(node) if choice.dim == ONE_DEVICE else choice.dim not in signature.whole)
        for choice in strategy
    )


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
        from shardwright.plan.report.text import explain

        return explain(self.report, format)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON, atomically. It replaces an earlier plan, and no other file."""
        from shardwright.plan.serialization import save

        save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        from shardwright.plan.serialization import load

        return load(path)

    def __str__(self) -> str:
        from shardwright.plan.report.text import summary

        return summary(self.report)

    def __repr__(self) -> str:
        return f"<Plan for {len(self.cluster)} ranks on a mesh of {self.mesh.shape}: {self.step_time:.3g} s a step>"


def carry_out(plan: Plan, program: Program, boundary: Boundary, broadcast_replicas: bool = False) -> DistributedProgram:
    """The distributed program, in the order that all ranks follow. The plan must have been made for `program`."""
    decisions = plan.decisions
    graph, costs = ShardingGraph(recompute(program, decisions.recomputed), boundary), CostModel(plan.cluster, plan.mesh)
    distributed = distribute(graph, decisions.bind(graph), Resharder(costs))
    if broadcast_replicas:
        distributed = with_broadcasts(distributed, plan.mesh.shape)
    return bucket_and_order(distributed, costs, decisions.budget)

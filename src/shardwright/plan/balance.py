"""Chooses the shares for a given distributed program, by a linear program.

Splits that meet with no conversion between them must agree, and form one *part* of the model. Each part gets shares
of its own. Between two collectives the slowest device sets the pace; a collective grows with the largest shard; and
each device's memory has to hold its shares of everything that is live at the peak.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import dok_array

from shardwright.fuse import storage_of
from shardwright.ir import Kind
from shardwright.plan.choices import Choices
from shardwright.plan.costs import Costs, collective_name, work_of
from shardwright.plan.distributed import Distributed, Move, Wait
from shardwright.plan.estimate import Estimate
from shardwright.plan.factors import Classes
from shardwright.plan.graph import Graph
from shardwright.plan.placement import ONE_DEVICE, Floats, Shares, Split, replaced
from shardwright.plan.strategies import placements

_HEADROOM = 0.99
"""Rounding shares to whole rows can add a little to what the linear program counts."""


def with_shares(choices: Choices, axis: int, shares_of: Callable[[Hashable, Split], Shares]) -> Choices:
    """The choices with other shares on one axis. `shares_of` is told whose split it is."""

    def change(owner: Hashable, placement: Any) -> Any:
        entry = placement[axis]
        if not isinstance(entry, Split) or entry.dim == ONE_DEVICE:
            return placement
        return replaced(placement, axis, entry._replace(shares=shares_of(owner, entry)))

    return Choices(
        tuple(change(("input", position), placement) for position, placement in enumerate(choices.inputs)),
        {node: change(node, strategy) for node, strategy in choices.strategies.items()},
        {value: change(value, placement) for value, placement in choices.held.items()},
        tuple(change(("output", position), placement) for position, placement in enumerate(choices.outputs)),
    )


def separate_parts(graph: Graph, choices: Choices, axis: int) -> Choices:
    """The same choices, with a `Shares` object of its own for each part of the model."""
    parts, program = Classes(), graph.program
    given: dict[Any, tuple[Hashable, Any]] = {}
    names: dict[str, Hashable] = {}
    for position, value in enumerate(program.inputs):
        given[value] = ("input", position), choices.inputs[position]
        names[value.name] = given[value][0]
        if value in graph.state:
            parts.join(("input", position), ("like", graph.labels[value], choices.inputs[position]))
    for node, strategy in choices.strategies.items():
        parts.join(node, ("like", graph.labels[node], strategy))
        given.update((r, (node, p)) for r, p in zip(node.results, placements(node.signature, strategy)[1], strict=True))
    for position in range(len(program.outputs)):
        name = (
            program.inputs[program.updates[position]].name
            if position in program.updates
            else graph.boundary.created.get(position)
        )
        if name in names:
            parts.join(
                ("output", position),
                ("input", program.updates[position]) if position in program.updates else names[name],
            )
    for value, uses in graph.uses.items():
        ends = [given[value], *([(value, choices.held[value])] if value in choices.held else [])]
        for use in uses:
            if use.node is None:
                ends.append((("output", use.position), use.needs(choices.outputs[use.position])))
            else:
                wanted = placements(use.node.signature, choices.strategies[use.node])[0][use.position]
                ends.append((use.node, use.needs(wanted)))
        first: dict[Split, Hashable] = {}
        for owner, placement in ends:
            if isinstance(placement[axis], Split):
                parts.join(owner, first.setdefault(placement[axis], owner))
    own: dict[Hashable, Shares] = {}
    return with_shares(
        choices, axis, lambda owner, split: own.setdefault(parts.find(owner), Shares(split.shares.fractions))
    )


class _LinearProgram:
    """Variables are named by any hashable, and are never negative."""

    def __init__(self) -> None:
        self.columns: dict[Hashable, int] = {}
        self.objective: Counter[Hashable] = Counter()
        self.rows: list[tuple[Mapping[Hashable, float], float]] = []

    def at_most(self, terms: Mapping[Hashable, float], bound: float) -> None:
        self.rows.append((terms, bound))
        for name in terms:
            self.columns.setdefault(name, len(self.columns))

    def minimize(self) -> dict[Hashable, float] | None:
        matrix = dok_array((len(self.rows), len(self.columns)))
        for row, (terms, _) in enumerate(self.rows):
            for name, weight in terms.items():
                matrix[row, self.columns[name]] = weight
        costs = [self.objective[name] for name in self.columns]
        result = linprog(costs, A_ub=matrix.tocsr(), b_ub=[bound for _, bound in self.rows], method="highs")
        return dict(zip(self.columns, result.x, strict=True)) if result.success else None


def alike_members(costs: Costs, limits: Floats, axis: int) -> list[list[int]]:
    """The members of an axis, grouped by the devices in their slices of the mesh. Those alike get equal shares."""
    kinds = np.empty(len(limits), dtype=object)
    kinds[:] = [hash((d.flops, d.memory_bandwidth, limit)) for d, limit in zip(costs.devices, limits, strict=True)]
    groups = defaultdict(list)
    for member, slice_ in enumerate(np.moveaxis(kinds.reshape(costs.mesh.shape), axis, 0)):
        groups[tuple(np.ravel(slice_))].append(member)
    return list(groups.values())


def balance(
    distributed: Distributed, estimate: Estimate, costs: Costs, limits: Floats, axis: int
) -> dict[Shares, Shares]:
    """Better shares for each part along one axis, the part with the most arithmetic first."""
    return _Balance(distributed, estimate, costs, limits, axis).solve()


class _Balance:
    def __init__(self, distributed: Distributed, estimate: Estimate, costs: Costs, limits: Floats, axis: int) -> None:
        self.distributed, self.estimate, self.costs, self.limits, self.axis = distributed, estimate, costs, limits, axis
        self.groups = alike_members(costs, limits, axis)
        self.members = costs.mesh.shape[axis]
        along = np.indices(costs.mesh.shape)[axis].ravel()
        self.devices = [np.flatnonzero(np.isin(along, group)) for group in self.groups]
        self.unit = estimate.step_time
        self.program = _LinearProgram()
        self.weights: Counter[Shares] = Counter()

    def part(self, placement: Any) -> Shares | None:
        entry = placement[self.axis]
        if not isinstance(entry, Split) or entry.dim == ONE_DEVICE:
            return None
        self.weights[entry.shares] += 0
        return entry.shares

    def worst(self, amounts: Mapping[Shares | None, Floats]) -> tuple[tuple[Shares | None, tuple[float, ...]], ...]:
        """For each part, or None for what no share changes: the most that it takes of a device in each group."""
        return tuple((part, tuple(float(each[d].max()) for d in self.devices)) for part, each in amounts.items())

    def bound(self, amounts: Any, name: Hashable, room: float) -> None:
        """In each group, the amounts add up to at most `room` plus the variable `name`."""
        for group in range(len(self.groups)):
            terms: dict[Hashable, float] = {(part, group): each[group] for part, each in amounts if part is not None}
            self.program.at_most({**terms, name: -1}, room - sum(each[group] for part, each in amounts if part is None))

    def add_time(self) -> None:
        stored, stretches = storage_of(self.distributed.program).stored, Counter[Any]()
        stretch: dict[Shares | None, Any] = defaultdict(float)
        for node in (*self.distributed.program.nodes, None):
            if node is None or (isinstance(node.op, Wait) and node.operands[0].node.op == Move(self.axis)):  # type: ignore[union-attr]
                stretches[self.worst(stretch)] += 1
                stretch.clear()
            elif isinstance(node.op, Move):
                for operand, result in zip(node.operands, node.results, strict=True):
                    self.add_transfer(
                        result.type.nbytes,
                        self.distributed.placements[operand],
                        node.op.axis,
                        self.distributed.placements[result],
                    )
            elif node in self.distributed.strategies and node.op.kind is not Kind.VIEW:
                strategy = self.distributed.strategies[node]
                part = self.part(strategy)
                whole = self.costs.compute(
                    node, work_of(node, stored), replaced(strategy, self.axis, None) if part else strategy
                )  # type: ignore[arg-type]
                stretch[part] = stretch[part] + whole / self.unit
                self.weights.update({part: whole.max()} if part else {})
        for number, (amounts, count) in enumerate(stretches.items()):
            self.bound(amounts, ("stretch", number), 0)
            self.program.objective["stretch", number] = count

    def add_transfer(self, nbytes: int, source: Any, axis: int, target: Any) -> None:
        parts = [part for part in (self.part(source), self.part(target)) if part]
        if not parts:
            return
        if axis != self.axis:
            seconds = self.costs.transfer(nbytes, replaced(source, self.axis, None), axis, target[axis])
            self.program.objective["largest", parts[0]] += seconds / self.unit
            return
        name = collective_name(source[axis], target[axis])
        assert name is not None
        seconds = nbytes * self.costs.largest(replaced(source, axis, None)) * self.costs.seconds_per_byte(name, axis)
        for part in parts:
            if name == "all_to_all":
                self.program.objective["largest", part] += seconds / self.unit * (1 - 1 / self.members) / 2
            else:
                self.program.objective["volume", part] += seconds / self.unit

    def add_memory(self) -> None:
        for time in set(self.estimate.memory.argmax(axis=0).tolist()):
            live: dict[Shares | None, Any] = defaultdict(float)
            for life in self.estimate.lives:
                if life.start <= time <= life.stop:
                    placement = self.distributed.placements[life.value]
                    part = self.part(placement)
                    whole = self.costs.held(replaced(placement, self.axis, None) if part else placement)
                    live[part] = live[part] + life.copies * life.value.type.nbytes * whole / self.limits
            self.bound(self.worst(live), "overflow", _HEADROOM)
        self.program.objective["overflow"] = 1000

    def solve(self) -> dict[Shares, Shares]:
        self.add_time()
        self.add_memory()
        for part in self.weights:
            total = {(part, group): float(len(members)) for group, members in enumerate(self.groups)}
            self.program.at_most(total, 1)  # type: ignore[arg-type]
            self.program.at_most({name: -weight for name, weight in total.items()}, -1)
            for group in range(len(self.groups)):
                self.program.at_most({(part, group): 1, ("largest", part): -1}, 0)
                self.program.at_most({(part, group): self.members - 1, ("volume", part): -1}, 0)
                self.program.at_most({(part, group): -1, ("volume", part): -1}, -1)
        solution = self.program.minimize() if self.weights else None
        if solution is None:
            return {}
        group_of = {member: group for group, members in enumerate(self.groups) for member in members}
        return {
            part: Shares.of(solution[part, group_of[member]] for member in range(self.members))
            for part, _ in self.weights.most_common()
        }

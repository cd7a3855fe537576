"""The parts of a model: splits that meet with no conversion between them, and so must have the same shares."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

from shardwright.ir import Kind, Node, Value
from shardwright.plan.cost.estimate import bucket_seconds
from shardwright.plan.cost.model import CostModel, volume, work_of
from shardwright.plan.search.candidates import PlanCandidate
from shardwright.sharding.distributed import Reshard, Wait, reshard_of
from shardwright.sharding.factors import DisjointSets
from shardwright.sharding.graph import ShardingChoices, ShardingGraph, needed_through
from shardwright.sharding.placement import ONE_DEVICE, Floats, Placement, Shares, Split, with_axis
from shardwright.sharding.strategies import placements


def with_shares(
    choices: ShardingChoices, axis: int, shares_of: Callable[[Hashable, Shares], Shares]
) -> ShardingChoices:
    """The choices with other shares on one axis. `shares_of` is told whose split it is, and its shares so far."""

    def change(owner: Hashable, placement: Any) -> Any:
        entry = placement[axis]
        if not isinstance(entry, Split) or entry.dim == ONE_DEVICE:
            return placement
        return with_axis(placement, axis, entry._replace(shares=shares_of(owner, entry.shares)))

    return ShardingChoices(
        tuple(change(("input", position), placement) for position, placement in enumerate(choices.inputs)),
        {node: change(node, strategy) for node, strategy in choices.strategies.items()},
        {value: change(value, placement) for value, placement in choices.held.items()},
        tuple(change(("output", position), placement) for position, placement in enumerate(choices.outputs)),
    )


def separate_parts(graph: ShardingGraph, choices: ShardingChoices, axis: int) -> ShardingChoices:
    """The same choices, with a `Shares` object of its own for each part. Repeated layers are one part."""
    parts, program = DisjointSets(), graph.program
    given: dict[Value, tuple[Hashable, Placement]] = {}
    for position, (value, placement) in enumerate(zip(program.inputs, choices.inputs, strict=True)):
        given[value] = ("input", position), placement
        if value in graph.state:
            parts.join(("input", position), ("like", graph.labels[value], placement))
    for node, strategy in choices.strategies.items():
        parts.join(node, ("like", graph.labels[node], strategy))
        for result, placement in zip(node.results, placements(node.signature, strategy)[1], strict=True):
            given[result] = node, placement
    names = {value.name: position for position, value in enumerate(program.inputs)}
    replacing = {output: names[name] for output, name in graph.boundary.created.items() if name in names}
    for output, position in {**replacing, **program.updates}.items():
        parts.join(("output", output), ("input", position))
    for value, uses in graph.uses.items():
        ends = [given[value], (value, choices.held[value])] if value in choices.held else [given[value]]
        for use in uses:
            if use.node is None:
                ends.append((("output", use.position), needed_through(use.through, choices.outputs[use.position])))
            else:
                wanted = placements(use.node.signature, choices.strategies[use.node])[0][use.position]
                ends.append((use.node, needed_through(use.through, wanted)))
        first: dict[Split, Hashable] = {}
        for owner, placement in ends:
            if isinstance(split := placement[axis], Split):
                parts.join(owner, first.setdefault(split, owner))
    own: dict[Hashable, Shares] = {}
    return with_shares(choices, axis, lambda owner, old: own.setdefault(parts.find(owner), Shares(old.fractions)))


_HEADROOM = 0.99
"""Rounding shares to whole rows can add a little to what the linear program counts."""
_OVERFLOW_PRICE = 1000.0
_STEADINESS = 0.02
"""Of a part's own time: the price of moving all of it. Without it, a part goes to an extreme for no real gain."""

_Amounts = tuple[tuple[Shares | None, tuple[float, ...]], ...]
"""For each part, or None for what no share changes: how much all of it takes of a device in each group."""


class _LinearProgram:
    """Variables are named by any hashable, and are never negative."""

    def __init__(self) -> None:
        self.objective: dict[Hashable, float] = defaultdict(float)
        self._columns: dict[Hashable, int] = {}
        self._entries: list[tuple[float, int, int]] = []
        self._bounds: list[float] = []

    def at_most(self, terms: Mapping[Any, float], bound: float) -> None:
        for name, weight in terms.items():
            self._entries.append((weight, len(self._bounds), self._columns.setdefault(name, len(self._columns))))
        self._bounds.append(bound)

    def minimize(self) -> dict[Hashable, float] | None:
        weights, rows, columns = zip(*self._entries, strict=True)
        matrix = coo_array((weights, (rows, columns)), shape=(len(self._bounds), len(self._columns)))
        result = linprog([self.objective[name] for name in self._columns], matrix, self._bounds, method="highs")
        return dict(zip(self._columns, result.x, strict=True)) if result.success else None


def alike_members(costs: CostModel, limits: Floats, axis: int) -> list[list[int]]:
    """The members of an axis, grouped by the devices in their slices of the mesh. Those alike get equal shares."""
    kinds = [
        (device.flops, device.memory_bandwidth, limit) for device, limit in zip(costs.devices, limits, strict=True)
    ]
    groups = defaultdict(list)
    for member, positions in enumerate(np.moveaxis(np.arange(len(kinds)).reshape(costs.mesh.shape), axis, 0)):
        groups[tuple(kinds[position] for position in np.ravel(positions))].append(member)
    return list(groups.values())


def balance(candidate: PlanCandidate, axis: int, speeds: Shares) -> list[dict[Shares, Shares]]:
    """Proposals of better shares for each part, the part that computes most first.

    Each part must have a `Shares` object of its own. A second proposal rounds to whole rows by the members' `speeds`.
    """
    problem = _Balance(candidate, axis)
    exact = problem.solve()
    grains = {part: sizes.most_common(1)[0][0] for part, sizes in problem.sizes.items()}
    whole = {part: round_to_rows(shares, grains[part], speeds) for part, shares in exact.items() if part in grains}
    return [exact] if whole.items() <= exact.items() else [exact, exact | whole]


def round_to_rows(shares: Shares, size: int, speeds: Shares) -> Shares:
    """A row too many delays a slow member more than a fast one, which rounding by largest remainder does not know."""
    quotas = np.array(shares.fractions) / sum(shares.fractions) * size
    rows = np.floor(quotas + 1e-6).astype(int)
    for _ in range(size - rows.sum()):
        rows[np.argmin((rows + 1 - quotas) / np.maximum(speeds.fractions, 1e-9))] += 1
    return shares if np.array_equal(rows, np.diff(shares.bounds(size))) else Shares.of((rows / size).tolist())


class _Balance:
    """Times are in units of the present step, and memory in units of each device's limit."""

    def __init__(self, candidate: PlanCandidate, axis: int) -> None:
        self.candidate, self.axis = candidate, axis
        self.costs, self.distributed, self.unit = candidate.costs, candidate.distributed, candidate.estimate.step_time
        self.groups = alike_members(self.costs, candidate.limits, axis)
        self.members = self.costs.mesh.shape[axis]
        along = np.indices(self.costs.mesh.shape)[axis].ravel()
        self.devices = [np.flatnonzero(np.isin(along, group)) for group in self.groups]
        estimate = candidate.estimate
        exposed = min(estimate.exposed / (estimate.moving or 1), 1)
        self.transfer_unit = self.unit / max(exposed * self.costs.hidden(axis), 0.1)
        """Here a transfer counts only for its flight, as far as flights are not hidden behind computing now."""
        self.program = _LinearProgram()
        self.seconds: dict[Shares, float] = {}
        self.sizes: dict[Shares, Counter[int]] = defaultdict(Counter)
        """For each part, its operations by the size of the factor that they are dealt by."""

    def unsplit(self, placement: Any) -> tuple[Shares | None, Any]:
        """The part that a placement or strategy belongs to, and what it would be if this axis did not split it."""
        entry = placement[self.axis]
        if not isinstance(entry, Split) or entry.dim == ONE_DEVICE:
            return None, placement
        self.seconds.setdefault(entry.shares, 0)
        return entry.shares, with_axis(placement, self.axis, None)

    def by_group(self, amounts: Mapping[Shares | None, Floats]) -> _Amounts:
        return tuple((part, tuple(float(each[d].max()) for d in self.devices)) for part, each in amounts.items())

    def bound(self, amounts: _Amounts, name: Hashable, room: float) -> None:
        """In each group, the amounts add up to at most `room` plus the variable `name`."""
        for group in range(len(self.groups)):
            terms = {(part, group): each[group] for part, each in amounts if part is not None}
            self.program.at_most({**terms, name: -1}, room - sum(each[group] for part, each in amounts if not part))

    def add_time(self) -> None:
        seconds_of = functools.cache(self.costs.compute)
        stretches: Counter[_Amounts] = Counter()
        stretch: dict[Shares | None, Any] = defaultdict(float)
        for node in self.distributed.program.nodes:
            if isinstance(node.op, Reshard):
                self.add_transfers(node, node.op.axis)
                seconds = sum(bucket_seconds(self.distributed, self.costs, node))
                stretch[None] = stretch[None] + seconds * self.costs.own_work(node.op.axis) / self.unit
            elif isinstance(node.op, Wait) and reshard_of(node)[1] == self.axis:
                stretches[self.by_group(stretch)] += 1
                stretch.clear()
            elif node in self.distributed.strategies and node.op.kind is not Kind.VIEW:
                part, strategy = self.unsplit(self.distributed.strategies[node])
                whole = seconds_of(node.signature, work_of(node, self.distributed.stored), strategy) / self.unit
                stretch[part] = stretch[part] + whole
                if part:
                    self.seconds[part] += whole.min()
                    split = cast(Split, self.distributed.strategies[node][self.axis])
                    self.sizes[part][split.size] += int(node.op.flops(node))
        stretches[self.by_group(stretch)] += 1
        for number, (amounts, count) in enumerate(stretches.items()):
            self.bound(amounts, ("stretch", number), 0)
            self.program.objective["stretch", number] = count

    def add_transfers(self, node: Node, axis: int) -> None:
        for operand, result in zip(node.operands, node.results, strict=True):
            self.add_transfer(result.type.nbytes, axis, *(self.distributed.placements[x] for x in (operand, result)))

    def add_transfer(self, nbytes: int, axis: int, source: Placement, target: Placement) -> None:
        objective, (before, whole), (after, _) = self.program.objective, self.unsplit(source), self.unsplit(target)
        if axis != self.axis:
            objective["largest", before] += self.costs.transfer(nbytes, whole, axis, target[axis]) / self.transfer_unit
            return
        # As things stand, the time is so much for each unit of volume. The route is taken to stay the same.
        seconds = self.costs.transfer(nbytes, source, axis, target[axis]) / self.transfer_unit
        sent = volume(source[axis], target[axis], self.members)
        if before and after:
            whole_seconds = nbytes * self.costs.largest(whole) * self.costs.direct(axis) / self.transfer_unit
            for part in (before, after):
                objective["largest", part] += whole_seconds * (1 - 1 / self.members) / 2
        elif sent:
            objective["volume", before or after] += seconds / sent

    def add_memory(self) -> None:
        estimate = self.candidate.estimate
        for time in set(estimate.memory.argmax(axis=0).tolist()):
            live: dict[Shares | None, Any] = defaultdict(float)
            for life in (life for life in estimate.lives if life.start <= time <= life.stop):
                part, whole = self.unsplit(self.distributed.placements[life.value])
                nbytes = life.copies * life.value.type.nbytes * self.costs.held(whole)
                live[part] = live[part] + nbytes / self.candidate.limits
            self.bound(self.by_group(live), "overflow", _HEADROOM)
        self.program.objective["overflow"] = _OVERFLOW_PRICE

    def add_part(self, part: Shares) -> None:
        at_most = self.program.at_most
        at_most({(part, group): len(members) for group, members in enumerate(self.groups)}, 1)
        at_most({(part, group): -len(members) for group, members in enumerate(self.groups)}, -1)
        for group, members in enumerate(self.groups):
            share = (part, group)
            at_most({share: 1, ("largest", part): -1}, 0)
            # To gather or to reduce, a member sends its share to each of the others and receives all the rest.
            at_most({share: self.members - 1, ("volume", part): -1}, 0)
            at_most({share: -1, ("volume", part): -1}, -1)
            at_most({share: 1, ("gained", share): -1}, part.fractions[members[0]])
            self.program.objective["gained", share] = _STEADINESS * self.seconds[part] * len(members) + 1e-5

    def solve(self) -> dict[Shares, Shares]:
        self.add_time()
        self.add_memory()
        for part in self.seconds:
            self.add_part(part)
        solution = self.program.minimize()
        if solution is None:
            return {}
        group_of = {member: group for group, members in enumerate(self.groups) for member in members}
        return {
            part: Shares.of(solution[part, group_of[member]] for member in range(self.members))
            for part in sorted(self.seconds, key=lambda part: -self.seconds[part])
        }

"""The cost function network: a problem with its ties merged, and one table for each pair of neighbours."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardwright.solve.limits import MemoryLimits, limits_of, offsets_of
from shardwright.solve.problem import Floats, Integers, Mask, Problem

Tables = dict[tuple[int, int], Floats]
"""Edge costs by their two nodes, the lower first."""


@dataclass(frozen=True)
class CostNetwork:
    """Costs by column (the choices of all nodes, end to end), tables, limits, and a cost paid in any case.

    The arrays may be shared with the caller's problem and with other networks, so they are never written to.
    """

    costs: Floats
    tables: Tables
    memory: MemoryLimits
    constant: float = 0.0

    @property
    def sizes(self) -> Integers:
        return self.memory.sizes

    @cached_property
    def offsets(self) -> Integers:
        return offsets_of(self.sizes)

    @cached_property
    def entries(self) -> int:
        """How many costs there are, as a measure of size."""
        return len(self.costs) + sum(table.size for table in self.tables.values())

    def by_node(self, columns: Floats) -> list[Floats]:
        bounds = self.offsets.tolist()
        return [columns[bounds[node] : bounds[node + 1]] for node in range(len(self.sizes))]

    def columns_of(self, assignments: Iterable[Integers]) -> Mask:
        """The columns that any of the assignments uses."""
        mask = np.zeros(len(self.costs), dtype=np.bool_)
        for choices in assignments:
            mask[self.offsets[:-1] + choices] = True
        return mask

    def neighbours(self) -> list[dict[int, Floats]]:
        """For each node, its tables by neighbour, turned so that rows are the node's own choices."""
        result: list[dict[int, Floats]] = [{} for _ in self.sizes]
        for (first, second), table in self.tables.items():
            result[first][second] = table
            result[second][first] = table.T
        return result

    def cost(self, choices: Integers) -> float:
        chosen = choices.tolist()
        edges = [table.item(chosen[first], chosen[second]) for (first, second), table in self.tables.items()]
        return math.fsum([self.constant, *self.costs[self.offsets[:-1] + choices].tolist(), *edges])

    def violation(self, choices: Integers) -> float:
        """The largest fraction by which a limit is exceeded: zero if the choices fit."""
        return float(self.memory.excess(choices).max(initial=0.0))

    def trivial_bound(self) -> float:
        """The lower bound that takes the least of every node and table separately."""
        nodes = np.minimum.reduceat(self.costs, self.offsets[:-1]).tolist()
        return math.fsum([self.constant, *nodes, *(table.min() for table in self.tables.values())])


def merge_ties(problem: Problem) -> tuple[CostNetwork, Integers]:
    """The network with one node for each group of tied nodes, and the group of each of the problem's nodes."""
    numbers: dict[int, int] = {}
    labels = range(len(problem.costs)) if problem.ties is None else problem.ties
    groups = [numbers.setdefault(label, len(numbers)) for label in labels]
    costs: dict[int, Floats] = {}
    for group, own in zip(groups, problem.costs, strict=True):
        costs[group] = costs[group] + own if group in costs else np.asarray(own, dtype=np.float64)

    # Repeated layers pass the same array many times, and multiplying it once is cheaper than adding it each time.
    arrays = {id(edge.costs): edge.costs for edge in problem.edges}
    repeats = Counter((groups[edge.source], groups[edge.target], id(edge.costs)) for edge in problem.edges)
    tables: Tables = {}
    for (source, target, identity), count in repeats.items():
        table = np.asarray(arrays[identity], dtype=np.float64)
        if source == target:
            costs[source] = costs[source] + count * table.diagonal()
            continue
        if count > 1:
            table = count * table
        pair, table = ((source, target), table) if source < target else ((target, source), table.T)
        tables[pair] = tables[pair] + table if pair in tables else table

    sizes = np.array([len(own) for own in costs.values()], dtype=np.intp)
    mapping = np.array(groups, dtype=np.intp)
    return CostNetwork(
        np.concatenate([np.zeros(0), *costs.values()]), tables, limits_of(problem, mapping, sizes)
    ), mapping

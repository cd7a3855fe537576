"""The integer program: a binary for each choice, a joint variable for each pair of choices, solved by HiGHS."""

import math
from collections.abc import Iterable

import numpy as np
from scipy import sparse

from shardwright.solve.highs import Outcome, new_model, run
from shardwright.solve.memory import worst_times
from shardwright.solve.network import Network
from shardwright.solve.problem import Floats, Integers
from shardwright.solve.watch import Clock, Infeasible, Record

LARGEST_COST = 1e7
"""Costs are scaled to at most this. HiGHS resolves about 1e-7, which leaves 14 digits for tie-breaking costs."""

ROW_SCALE = 1e3
"""A limit's size in its row. HiGHS lets a row be exceeded by 1e-6, which is then 1e-9 of the limit."""

TOLERANCE = 1e-5
FEW_TIMES = 32

HASTY = {
    "mip_pscost_minreliable": 0,
    "mip_allow_restart": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_root_reduced_cost": False,
}
"""On a short run, strong branching and HiGHS's own heuristics take longer than the branching that they save."""


def solve_ilp(record: Record, *, nodes: int | None = None) -> None:
    """Improve `record` until its gap closes, or until a run has spent `nodes` branch-and-bound nodes."""
    if record.settle_if_empty():
        return
    program = _Program(record, elastic=False)
    if nodes is not None:
        for option, value in {**HASTY, "mip_max_nodes": nodes}.items():
            program.highs.setOptionValue(option, value)
    program.solve()


def minimise_overflow(record: Record) -> bool:
    """Offer the choices with the least overflow, in a network with no costs. Returns whether that proves none fit."""
    if record.settle_if_empty():
        return record.cost == math.inf
    return _Program(record, elastic=True).solve() > TOLERANCE


class _Program:
    """The model in HiGHS. Its columns are the network's, then the joint variables, then the overflow."""

    def __init__(self, record: Record, *, elastic: bool) -> None:
        self.record, self.network, self.elastic = record, record.network, elastic
        self.limited: list[int] = []
        self.integer = False
        costs, matrix, self.floor = _local_polytope(self.network, record.clock)
        # No cost is negative now, so a variable that alone costs more than the best known is of no use.
        useful = math.inf if elastic else record.cost - self.floor + 1e-9 * abs(record.cost)
        usable = (costs < np.inf) & (costs <= useful)
        costs = np.where(usable, costs, 0.0)
        self.unit = float(costs.max()) / LARGEST_COST or 1.0
        self.overflow = len(costs)

        self.highs = new_model()
        self.highs.setOptionValue("mip_rel_gap", record.gap)
        upper = np.append(usable.astype(np.float64), np.inf if elastic else 0.0)
        self.highs.addVars(len(upper), np.zeros(len(upper)), upper)
        self.highs.changeColsCost(len(upper), np.arange(len(upper)), np.append(costs / self.unit, 1.0))
        self.highs.changeObjectiveOffset(self.floor / self.unit)
        totals = (np.arange(matrix.shape[0]) < len(self.network.sizes)).astype(np.float64)
        self.highs.addRows(len(totals), totals, totals, matrix.nnz, matrix.indptr[:-1], matrix.indices, matrix.data)

    def solve(self) -> float:
        """Returns the bound on the objective, in HiGHS's units.

        Few of the times ever bind, so each one's limit joins the program only once a solution exceeds it.
        """
        memory = self.network.memory
        if len(memory.room) <= FEW_TIMES:
            self.limit(range(len(memory.room)))
        while len(self.limited) < len(memory.room) and (values := self.run().values) is not None:
            load = memory.load(np.add.reduceat(memory.amounts * values[memory.columns], memory.offsets[:-1]))
            if not self.limit_peaks((load - memory.room) / memory.scale - (values[-1] + TOLERANCE) / ROW_SCALE):
                break

        self.make_integer()
        while (outcome := self.run()).values is not None and outcome.finished and not self.record.closed:
            choices = self.choices(outcome.values)
            excess = memory.excess(choices)
            if not self.limit_peaks(excess - outcome.values[-1] / ROW_SCALE):
                if excess.max(initial=0.0) <= 0 or self.elastic:
                    break
                self.exclude(choices, int(excess.argmax()))
        return outcome.bound

    def make_integer(self) -> None:
        count = len(self.network.costs)
        self.highs.changeColsIntegrality(count, np.arange(count), np.ones(count, dtype=np.uint8))
        self.highs.clearSolver()
        self.integer = True

    def limit(self, times: Iterable[int]) -> None:
        memory = self.network.memory
        for time in times:
            self.limited.append(time)
            prices = np.zeros(len(memory.room))
            prices[time] = ROW_SCALE
            weights = memory.charges(prices)
            columns = np.flatnonzero(weights)
            room = ROW_SCALE * memory.room[time] / memory.scale[time]
            indices, values = np.append(columns, self.overflow), np.append(weights[columns], -1.0)
            self.highs.addRow(-np.inf, room, len(indices), indices, values)

    def limit_peaks(self, excess: Floats) -> bool:
        """Add the limits that are exceeded most. Returns whether there were any."""
        times = worst_times(excess, self.limited)
        self.limit(times)
        return bool(times)

    def exclude(self, choices: Integers, time: int) -> None:
        """Forbid choices that exceed the limit at `time` by less than HiGHS can see."""
        memory = self.network.memory
        held = memory.held(choices)
        nodes = np.unique(memory.nodes[(memory.starts <= time) & (time < memory.stops) & (held > 0)])
        columns = self.network.offsets[nodes] + choices[nodes]
        self.highs.addRow(-np.inf, len(nodes) - 1, len(nodes), columns, np.ones(len(nodes)))

    def choices(self, values: Floats) -> Integers:
        return np.array([own.argmax() for own in self.network.by_node(values)], dtype=np.intp)

    def run(self) -> Outcome:
        if self.integer and not self.elastic:
            self.highs.setOptionValue("objective_bound", self.record.cost / self.unit)
        return run(self.highs, self.record.clock, self.listen, integer=self.integer)

    def listen(self, outcome: Outcome) -> None:
        if self.integer and outcome.values is not None:
            self.record.offer(self.choices(outcome.values))
        if not self.elastic:
            self.record.bound(outcome.bound * self.unit)


def _local_polytope(network: Network, clock: Clock) -> tuple[Floats, sparse.csr_array, float]:
    """The costs, the equations, and the constant that was taken out to make every cost non-negative.

    There is one row for each node, whose choices sum to one. Then there is one for each choice at either end of
    a table: the joint variables of that choice sum to its binary.
    """
    sizes, offsets = network.sizes, network.offsets.tolist()
    own = network.costs.copy()
    joint: list[Floats] = []
    firsts: list[Integers] = []
    seconds: list[Integers] = []
    binaries: list[Integers] = [np.arange(len(own))]
    count = len(sizes)
    for (first, second), table in network.tables.items():
        clock.check()
        for node, axis in ((first, 1), (second, 0)):
            least = table.min(axis=axis, keepdims=True)
            own[offsets[node] : offsets[node + 1]] += least.ravel()
            table = table - np.where(least < np.inf, least, 0.0)
            binaries.append(np.arange(offsets[node], offsets[node + 1]))
        rows, columns = (table < np.inf).nonzero()
        joint.append(table[rows, columns])
        firsts.append(count + rows)
        seconds.append(count + len(table) + columns)
        count += sum(table.shape)

    least = np.minimum.reduceat(own, offsets[:-1])
    if (least == np.inf).any():
        raise Infeasible
    costs = np.concatenate([own - np.repeat(least, sizes), *joint])
    pairs = np.arange(len(own), len(costs))
    rows = np.concatenate([np.repeat(np.arange(len(sizes)), sizes), np.arange(len(sizes), count), *firsts, *seconds])
    signs = np.repeat([1.0, -1.0, 1.0], [len(own), count - len(sizes), 2 * len(pairs)])
    matrix = sparse.csr_array((signs, (rows, np.concatenate([*binaries, pairs, pairs]))), shape=(count, len(costs)))
    return costs, matrix, network.constant + math.fsum(least.tolist())

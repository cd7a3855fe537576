"""Large-neighbourhood search: propose variations of the best choices, then combine them exactly.

A proposal ignores the limits and sees only prices, so it seldom both fits and improves. But it differs from the
best choices in many separate places, and a small integer program picks the set of differences that does.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from shardwright.solve.ilp import solve_ilp
from shardwright.solve.problem import Floats, Integers, Mask
from shardwright.solve.reductions import reduce
from shardwright.solve.relaxation import Relaxation, priced
from shardwright.solve.watch import Infeasible, Record

BRANCHES = 50


def combine(record: Record, assignments: Sequence[Integers]) -> None:
    """Let each node take its choice from any of the assignments, or from the best so far."""
    allowed = record.network.columns_of([*assignments, record.choices])
    with suppress(Infeasible):
        reduction = reduce(record.network, record.clock, allowed=allowed)
        solve_ilp(record.within(reduction.network, reduction.lift, exact=False), nodes=BRANCHES)


class Neighbourhoods:
    """Makes random proposals around a record's best choices."""

    def __init__(self, relaxation: Relaxation, random: np.random.Generator) -> None:
        self.relaxation, self.record, self.network = relaxation, relaxation.record, relaxation.network
        self.random = random
        self.beliefs = relaxation.messages.beliefs(priced(self.network, relaxation.prices)[0])
        self.influence = np.array([1.0 + len(tables) ** 3 for tables in self.network.neighbours()])

    def explore(self) -> None:
        """One round: a few proposals of different kinds, combined."""
        near = [self.propose(self.capped()), self.propose(self.kicked())]
        far = [
            self.relaxation.rethink(costs, self.record.choices, self.favours())
            for costs in (self.repriced(), self.turned())
        ]
        combine(self.record, near + far)

    def polish(self) -> None:
        """Take every saving, however small, that needs no more memory in any interval."""
        costs = np.where(self.growing(), np.inf, self.network.costs)
        self.record.offer(self.propose(costs))

    def propose(self, costs: Floats) -> Integers:
        """The best choices for node `costs`, among the present ones and some that the beliefs favour."""
        scores = self.beliefs * self.random.lognormal(size=len(costs))
        scores[self.network.columns_of([self.record.choices])] = -1.0
        scores[costs == np.inf] = np.inf
        return self.relaxation.propose(costs, scores, self.favours())

    def favours(self) -> Floats:
        return self.random.lognormal(size=len(self.network.sizes))

    def charges(self) -> Floats:
        """What memory costs at prices that are shaken, each time's alone and all together."""
        prices = self.relaxation.prices
        factors = self.random.lognormal(sigma=0.5, size=len(prices)) * self.random.lognormal(sigma=0.7)
        return self.network.memory.charges(prices * factors)

    def repriced(self) -> Floats:
        """Each node pays its own price for memory, so some grow while others shrink."""
        return self.network.costs + self.charges() * np.repeat(self.favours(), self.network.sizes)

    def capped(self) -> Floats:
        """Most nodes get the memory that they hold for free, and no more. The rest pay."""
        capped = np.repeat(self.random.random(len(self.network.sizes)) < 0.8, self.network.sizes)
        return self.network.costs + np.where(capped, np.where(self.growing(), np.inf, 0.0), self.charges())

    def kicked(self) -> Floats:
        """One node, likely one that pays much for memory, has to give some up."""
        charges, offsets = self.charges(), self.network.offsets
        costs = self.network.costs + charges
        paid = charges[offsets[:-1] + self.record.choices]
        if paid.sum() > 0:
            node = self.random.choice(len(paid), p=paid / paid.sum())
            own = slice(offsets[node], offsets[node + 1])
            costs[own] = np.where(charges[own] < paid[node], costs[own], np.inf)
        return costs

    def turned(self) -> Floats:
        """One node, likely one with many neighbours, is pushed to another of its promising choices."""
        costs, offsets = self.network.costs + self.charges(), self.network.offsets
        node = self.random.choice(len(self.influence), p=self.influence / self.influence.sum())
        own = slice(offsets[node], offsets[node + 1])
        scores = self.beliefs[own] * self.random.lognormal(size=self.network.sizes[node])
        scores[self.record.choices[node]] = np.inf
        rank = min(self.random.geometric(0.3), len(scores)) - 1
        costs[own][scores.argsort(kind="stable")[rank]] -= abs(self.record.cost)
        return costs

    def growing(self) -> Mask:
        """The columns that hold more in some interval than the best choices do."""
        memory = self.network.memory
        larger = memory.amounts > np.repeat(memory.held(self.record.choices), memory.widths)
        return np.bincount(memory.columns[larger], minlength=len(self.network.costs)) > 0

"""Prices for memory, found by column generation.

With a price on each time's memory the limits become node costs, and the least priced cost is a lower bound. A small
linear program looks for the cheapest mixture of the solutions seen so far that fits. Its duals are the next prices.
"""

import math
from dataclasses import dataclass

import numpy as np

from shardwright.solve.highs import new_model, run
from shardwright.solve.memory import Memory, worst_times
from shardwright.solve.problem import Floats, Integers
from shardwright.solve.watch import Candidate, Clock

TOLERANCE = 1e-7


@dataclass(frozen=True)
class Mixture:
    """The best mixture's cost, its overflow, the solutions in it, and the prices that make it best."""

    cost: float
    overflow: float
    members: list[Integers]
    prices: Floats


class Market:
    """The solutions seen so far, and the times at which some mixture of them has overflowed."""

    def __init__(self, memory: Memory, clock: Clock) -> None:
        self.memory, self.clock = memory, clock
        self.candidates: list[Candidate] = []
        self.excesses: list[Floats] = []
        self.times: list[int] = []

    def add(self, candidate: Candidate) -> None:
        self.candidates.append(candidate)
        self.excesses.append(self.memory.excess(candidate.choices))

    def mix(self, fine: float) -> Mixture:
        """The cheapest mixture, if overflowing by a whole limit costs `fine`. The prices add up to at most that."""
        costs, excesses = np.array([candidate.cost for candidate in self.candidates]), np.array(self.excesses)
        count, base = len(costs), costs.min()
        unit = max(costs.max() - base, fine) / 1e5
        model = new_model()
        model.addVars(count + 1, np.zeros(count + 1), np.full(count + 1, math.inf))
        model.changeColsCost(count + 1, np.arange(count + 1), np.append(costs - base, fine) / unit)
        model.addRow(1.0, 1.0, count, np.arange(count), np.ones(count))
        fresh = list(self.times)
        while True:
            for time in fresh:
                model.addRow(-math.inf, 0.0, count + 1, np.arange(count + 1), np.append(excesses[:, time], -1.0))
            run(model, self.clock, lambda outcome: None, integer=False)
            solution = model.getSolution()
            weights, overflow = np.array(solution.col_value[:-1]), solution.col_value[-1]
            fresh = worst_times(weights @ excesses - overflow - TOLERANCE, self.times)
            if not fresh:
                break
            self.times += fresh
        prices = np.zeros(len(self.memory.room))
        prices[self.times] = np.maximum(-np.array(solution.row_dual[1:]), 0.0) * unit
        members = [self.candidates[index].choices for index in np.flatnonzero(weights > TOLERANCE)]
        return Mixture(float(weights @ costs), overflow if overflow > TOLERANCE else 0.0, members, prices)

    def cheapest(self, prices: Floats) -> Integers:
        """The solution that costs least at these prices."""
        totals = [one.cost + prices @ excess for one, excess in zip(self.candidates, self.excesses, strict=True)]
        return self.candidates[int(np.argmin(totals))].choices

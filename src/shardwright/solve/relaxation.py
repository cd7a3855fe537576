"""The Lagrangian relaxation: alternate between pricing memory and solving the priced problem without limits."""

import math
from dataclasses import dataclass

import numpy as np

from shardwright.solve.elimination import Eliminator, scopes_of, shortlist, widths_within, work_of
from shardwright.solve.messages import Messages
from shardwright.solve.network import Network, Tables
from shardwright.solve.prices import Market
from shardwright.solve.problem import Floats, Integers
from shardwright.solve.watch import Record

EXACT_WORK = 30_000_000
"""Priced problems are solved exactly if that fills no more table entries than this."""

LARGEST_TABLE = 30_000
"""Otherwise shortlists keep each table within this size."""

SWEEPS = 5
ROUNDS = 60
HIGHEST_FINE = 2**16
"""If no mixture fits when overflow is fined this many times the cost, probably nothing does."""

PATIENCE = 4
NOTABLE = 0.05
"""A round makes progress if it closes this fraction of the distance between the mixture's cost and the bound."""


@dataclass(frozen=True)
class Regrets:
    """Any choices cost at least `bound`, plus their cost in `network`, which is nowhere negative."""

    bound: float
    network: Network

    def entries(self) -> Tables:
        """For each table entry, how far above the bound any choices are that use it."""
        tables = self.network.tables
        columns = self.network.by_node(self.network.costs.copy())
        for (first, second), table in tables.items():
            columns[first] += table.min(axis=1)
            columns[second] += table.min(axis=0)
        return {
            (first, second): table + (columns[first] - table.min(axis=1))[:, None] + columns[second] - table.min(axis=0)
            for (first, second), table in tables.items()
        }


def priced(network: Network, prices: Floats) -> tuple[Floats, float]:
    """The node costs with memory charged for, and the constant with the room credited."""
    memory = network.memory
    return network.costs + memory.charges(prices), network.constant - float(prices @ (memory.room / memory.scale))


class Relaxation:
    """The prices, messages and solutions that one reduced network has gathered."""

    def __init__(self, record: Record) -> None:
        self.record, self.network, self.clock = record, record.network, record.clock
        self.scopes = scopes_of(self.network, self.clock)
        self.messages = Messages(self.network, range(len(self.scopes)), self.clock)
        self.market = Market(self.network.memory, self.clock)
        self.prices = np.zeros(len(self.network.memory.room))
        self.members: list[Integers] = []
        self.fine = 1  # For overflowing by a whole limit, as a multiple of the cost.
        self.exact: Eliminator | None = None
        if work_of(self.scopes, self.network.sizes.tolist()) <= EXACT_WORK:
            everything = [np.arange(size) for size in self.network.sizes]
            self.exact = Eliminator(self.network, self.scopes, everything, self.clock)

    def propose(self, costs: Floats, scores: Floats, favours: Floats) -> Integers:
        """The best choices for node `costs` without limits, among as many low-scoring ones as is affordable."""
        eliminator = self.exact
        if eliminator is None:
            widths = widths_within(self.network, self.scopes, LARGEST_TABLE, favours.tolist())
            eliminator = Eliminator(self.network, self.scopes, shortlist(self.network, scores, widths), self.clock)
        return eliminator.minimise(costs)[0]

    def rethink(self, costs: Floats, known: Integers, favours: Floats) -> Integers:
        """Good choices for finite node `costs`, from beliefs brought up to date, and no worse than `known`."""
        if self.exact is not None:
            return self.exact.minimise(costs)[0]
        self.messages.improve(costs, SWEEPS)
        return self.propose(costs, self.scores(costs, [known]), favours)

    def respond(self) -> tuple[Integers, float]:
        """Good choices at the present prices, and a lower bound."""
        costs, constant = priced(self.network, self.prices)
        if self.exact is not None:
            choices, least = self.exact.minimise(costs)
            return choices, least + constant
        bound = self.messages.improve(costs, SWEEPS) + constant
        known = [self.market.cheapest(self.prices)] if self.market.candidates else []
        return self.propose(costs, self.scores(costs, known), np.ones(len(self.scopes))), bound

    def scores(self, costs: Floats, known: list[Integers]) -> Floats:
        """The beliefs, but with whole assignments first, so that shortlists hold an allowed combination."""
        scores = self.messages.beliefs(costs)
        scores[self.network.columns_of([self.messages.decode(costs)])] = -1.0
        scores[self.network.columns_of(known)] = -2.0
        return scores

    def settle(self) -> None:
        """Move the prices until the bound nears the best mixture's cost, or neither makes progress."""
        record = self.record
        value, last, stalled = math.inf, -math.inf, 0
        for _ in range(ROUNDS):
            choices, bound = self.respond()
            candidate = record.offer(choices)
            record.bound(bound)
            if candidate.cost < math.inf:
                self.market.add(candidate)
            if record.closed or stalled >= PATIENCE or self.fine > HIGHEST_FINE:
                return
            if not self.market.candidates:
                stalled += 1
                continue
            mixture = self.market.mix(self.fine * (max(abs(seen.cost) for seen in self.market.candidates[:2]) or 1.0))
            self.members = mixture.members
            if mixture.overflow > 0:
                self.prices = mixture.prices
                self.fine *= 2
                continue
            # Most of the gap is usually that between mixtures and whole solutions, which no price can close.
            distance = mixture.cost - bound
            if distance <= max(record.gap * abs(bound), 0.1 * min(record.cost - mixture.cost, 0.1 * abs(bound))):
                return
            self.prices = mixture.prices
            stalled = 0 if max(value - mixture.cost, bound - last) > NOTABLE * distance else stalled + 1
            value, last = mixture.cost, bound

    def regrets(self) -> Regrets:
        costs, constant = priced(self.network, self.prices)
        bound = self.messages.improve(costs, SWEEPS) + constant
        self.record.bound(bound)
        return Regrets(bound, self.messages.remainder(costs))

"""Best-first (A*) search, which assigns the nodes one at a time.

A node is live while it is assigned and has a neighbour that is not. What is left to pay depends only on the live
choices and the spare memory. So among states with the same live choices, only those are kept that no other beats
in both cost and spare memory: without limits, just the cheapest.

The search runs on the regrets of the relaxation. They are never negative, so the bound plus the regrets so far is
an estimate that never exceeds the cost of any completion, and never falls along a path.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from shardwright.solve.messages import Messages
from shardwright.solve.network import Network
from shardwright.solve.problem import Floats, Integers
from shardwright.solve.relaxation import Relaxation, priced
from shardwright.solve.watch import Clock, Record

SWEEPS = 30
MOST_BYTES = 2**30
"""The search gives up, with the bound that it has reached, once its states take about this much memory."""

STATE_BYTES = 600


@dataclass(eq=False, slots=True)
class _State:
    """`spare` covers only the times that later nodes can use, and is capped at the most that they can use."""

    depth: int
    live: tuple[int, ...]
    spare: Floats
    estimate: float
    cost: float
    choice: int = 0
    parent: "_State | None" = None
    beaten: bool = False

    def beats(self, other: "_State") -> bool:
        return self.cost <= other.cost and bool((self.spare >= other.spare).all())


def solve_search(record: Record) -> None:
    """Take prices and a first solution from the relaxation, then search for anything cheaper."""
    relaxation = Relaxation(record)
    relaxation.settle()
    if not record.closed:
        best_first(record, relaxation.prices)


def best_first(record: Record, prices: Floats) -> None:
    """Search until the gap closes. Any `prices` give the optimum, and good ones give it sooner."""
    space = _Space(record.network, prices, record.clock)
    serials = itertools.count()
    heap = [(space.root.estimate, 0, next(serials), space.root)]
    reached: dict[tuple[int, tuple[int, ...]], list[_State]] = {}
    stored = 0
    while heap:
        record.clock.check()
        state = heapq.heappop(heap)[-1]
        if state.beaten:
            continue
        if state.depth == len(space.order):
            record.offer(space.choices(state))
            break
        record.bound(state.estimate)
        if record.closed or stored > MOST_BYTES:
            return
        for child in space.children(state, record.cost):
            rivals = reached.setdefault((child.depth, child.live), [])
            if any(rival.beats(child) for rival in rivals):
                continue
            for rival in rivals:
                rival.beaten = child.beats(rival)
            rivals[:] = [child, *(rival for rival in rivals if not rival.beaten)]
            heapq.heappush(heap, (child.estimate, -child.depth, next(serials), child))
            stored += STATE_BYTES + child.spare.nbytes + 8 * len(child.live)
    record.bound(math.inf)


class _Space:
    """The states of a network, and the steps between them."""

    def __init__(self, network: Network, prices: Floats, clock: Clock) -> None:
        self.network, self.memory = network, network.memory
        self.order, self.live = _narrow_order(network, clock)
        self.positions = np.argsort(self.order)
        self.rates = prices / self.memory.scale
        self.needs = lru_cache(maxsize=1024)(self._needs)

        costs, constant = priced(network, prices)
        messages = Messages(network, self.order, clock)
        bound = messages.improve(costs, SWEEPS) + constant
        regrets = messages.remainder(costs)
        self.costs, self.tables = network.by_node(network.costs), network.neighbours()
        self.regrets, self.regret_tables = regrets.by_node(regrets.costs), regrets.neighbours()

        most = self.memory.load(self.memory.most())
        spare = np.minimum(self.memory.room, most)
        unused = float(self.rates @ (self.memory.room - spare))
        self.root = _State(0, (), spare[self.needs(0)[0]], bound + unused, 0.0)

    def _needs(self, depth: int) -> tuple[Integers, Floats, Floats]:
        """The times still open at `depth`, what each choice there takes of them, and the most that later nodes do."""
        memory, most = self.memory, self.memory.most()
        positions = self.positions[memory.nodes]
        times = np.flatnonzero(memory.load(np.where(positions >= depth, 1.0, 0.0)))
        size = self.network.sizes[self.order[depth]]
        own = positions == depth
        takes = [
            memory.load(np.where(own, memory.amounts[memory.offsets[:-1] + own * choice], 0.0))[times]
            for choice in range(size)
        ]
        return times, np.array(takes), memory.load(np.where(positions > depth, most, 0.0))[times]

    def children(self, state: _State, ceiling: float) -> Iterator[_State]:
        """The ways to assign the next node that fit, and that may end below `ceiling`."""
        depth, node = state.depth, self.order[state.depth]
        chosen = dict(zip(self.live[depth], state.live, strict=True))
        costs, estimates = state.cost + self.costs[node], state.estimate + self.regrets[node]
        for other in self.tables[node].keys() & chosen.keys():
            costs += self.tables[node][other][:, chosen[other]]
            estimates += self.regret_tables[node][other][:, chosen[other]]

        times, takes, later = self.needs(depth)
        spare = state.spare - takes
        usable = np.minimum(spare, later)
        # The bound was credited with all the room. What can no longer be used is charged back.
        estimates += (spare - usable) @ self.rates[times]
        still_open = np.searchsorted(times, self.needs(depth + 1)[0]) if depth + 1 < len(self.order) else times[:0]
        for choice in np.flatnonzero((estimates < ceiling) & (spare >= 0).all(axis=1)).tolist():
            chosen[node] = choice
            live = tuple(chosen[other] for other in self.live[depth + 1])
            kept = usable[choice, still_open]
            yield _State(depth + 1, live, kept, float(estimates[choice]), float(costs[choice]), choice, state)

    def choices(self, state: _State) -> Integers:
        choices = np.zeros(len(self.order), dtype=np.intp)
        while state.parent is not None:
            choices[self.order[state.depth - 1]] = state.choice
            state = state.parent
        return choices


def _narrow_order(network: Network, clock: Clock) -> tuple[list[int], list[tuple[int, ...]]]:
    """An order that greedily keeps few nodes live, and the live nodes before each step and after the last."""
    neighbours = [set(tables) for tables in network.neighbours()]
    waiting = [len(others) for others in neighbours]
    left = dict.fromkeys(range(len(neighbours)))
    order: list[int] = []
    live: list[tuple[int, ...]] = [()]

    def growth(node: int) -> tuple[int, int, int]:
        ended = sum(waiting[other] == 1 for other in live[-1] if other in neighbours[node])
        return (waiting[node] > 0) - ended, waiting[node], node

    while left:
        clock.check()
        frontier = {other for node in live[-1] for other in neighbours[node] if other in left}
        node = min(frontier or [next(iter(left))], key=growth)
        del left[node]
        order.append(node)
        for other in neighbours[node]:
            waiting[other] -= 1
        live.append(tuple(other for other in (*live[-1], node) if waiting[other]))
    return order, live

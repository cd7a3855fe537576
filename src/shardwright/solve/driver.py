"""A solve from start to finish: tie, reduce, run a method, and report in the problem's own terms."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np

from shardwright.errors import Error
from shardwright.solve.auto import solve_auto
from shardwright.solve.fitting import come_closest
from shardwright.solve.ilp import solve_ilp
from shardwright.solve.network import Network, tie
from shardwright.solve.problem import Integers, Problem, Progress, Solution
from shardwright.solve.reductions import reduce
from shardwright.solve.search import solve_search
from shardwright.solve.watch import Clock, Infeasible, OutOfTime, Record

Method = Literal["auto", "ilp", "search"]

METHODS: dict[str, Callable[[Record], None]] = {"auto": solve_auto, "ilp": solve_ilp, "search": solve_search}


def solve(
    problem: Problem,
    *,
    time_limit: float,
    method: Method = "auto",
    gap: float = 1e-4,
    progress: Callable[[Progress], None] | None = None,
) -> Solution:
    """The cheapest choices found that fit, with a lower bound.

    The solve ends when the cost is proved to be within the fraction `gap` of the least, after `time_limit`
    seconds, or on Ctrl-C. The "auto" method also ends when its search stalls, unless `gap` is zero. If neither
    the time limit nor Ctrl-C cuts it short, the result depends on nothing but the arguments.
    """
    if method not in METHODS:
        raise Error(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")
    record, groups = _begin(problem, time_limit, gap, progress)
    try:
        try:
            reduction = reduce(record.network, record.clock)
            reduced = record.within(reduction.network, reduction.lift, exact=True)
            record.clock.begin(method)
            if not reduced.settle_if_empty():
                METHODS[method](reduced)
        except Infeasible:
            record.bound(math.inf)
        if record.cost == math.inf:
            come_closest(record)
    except OutOfTime:
        pass
    except KeyboardInterrupt:
        return _finish(record, groups, interrupted=True)
    return _finish(record, groups, interrupted=False)


def least_usage(problem: Problem, time_limit: float) -> Solution:
    """The allowed choices whose largest ratio of peak usage to limit is least, whatever they cost."""
    record, groups = _begin(problem, time_limit, 1e-4, None)
    # Shrink the limits to a ratio that no choices get below. The least overflow is then the least ratio.
    memory = record.network.memory
    ratio = float((memory.load(memory.least()) / memory.scale).max(initial=0.0))
    network = replace(record.network, memory=replace(memory, room=memory.scale * ratio))
    shrunk = Record(network, record.clock, record.gap)
    shrunk.offer(_smallest(network))
    interrupted = False
    try:
        come_closest(shrunk)
    except OutOfTime:
        pass
    except KeyboardInterrupt:
        interrupted = True
    record.best = None
    record.offer(shrunk.choices)
    return _finish(record, groups, interrupted=interrupted)


def _begin(
    problem: Problem, time_limit: float, gap: float, progress: Callable[[Progress], None] | None
) -> tuple[Record, Integers]:
    """A record that already has choices and a bound, however poor, and the group of each of the problem's nodes."""
    if not time_limit >= 0:
        raise Error(f"The time limit must be zero or more seconds, not {time_limit}.")
    if not 0 <= gap < math.inf:
        raise Error(f"The gap must be a fraction, zero or more, not {gap}.")
    clock = Clock(time_limit, progress)
    problem.validate()
    network, groups = tie(problem)
    record = Record(network, clock, gap)
    record.offer(_smallest(network))
    record.bound(network.floor())
    return record, groups


def _smallest(network: Network) -> Integers:
    """Each node's allowed choice that holds the least memory, with no regard for its neighbours."""
    held = network.memory.charges(np.ones(len(network.memory.room)))
    nodes = np.repeat(np.arange(len(network.sizes)), network.sizes)
    firsts = network.offsets[:-1]
    return np.lexsort((network.costs, held, network.costs == np.inf, nodes))[firsts] - firsts


def _finish(record: Record, groups: Integers, *, interrupted: bool) -> Solution:
    best = record.best
    assert best is not None
    record.clock.begin("done")
    lower_bound = min(record.lower_bound, record.cost)
    return Solution(tuple(best.choices[groups].tolist()), best.cost, lower_bound, best.feasible, interrupted)

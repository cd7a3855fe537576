"""The default method: prices and dynamic programming first, and integer programs only where they are small."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from shardwright.solve.fitting import come_closest
from shardwright.solve.ilp import solve_ilp
from shardwright.solve.neighbourhoods import Neighbourhoods, combine
from shardwright.solve.reductions import reduce
from shardwright.solve.relaxation import Regrets, Relaxation
from shardwright.solve.watch import Infeasible, Record

SMALL_PROGRAM = 3_000
"""An integer program with no more variables than this is always worth solving to the end."""

SEED = 0
RECENT = 6
MOST_PATIENCE = 32


def solve_auto(record: Record) -> None:
    """Improve `record` until its gap closes or, unless the gap asked for is zero, until the search stalls."""
    record.clock.begin("pricing")
    relaxation = Relaxation(record)
    relaxation.settle()
    if record.closed:
        return

    record.clock.begin("combining")
    combine(record, relaxation.members)
    if record.cost == math.inf:
        come_closest(record)
    if not record.closed:
        combine(record, [candidate.choices for candidate in relaxation.market.candidates[-RECENT:]])

    size, random = SMALL_PROGRAM, np.random.default_rng(SEED)
    while record.lower_bound < math.inf:
        # A kernel with hardly more than one entry for each table would offer no choice.
        worthwhile = not record.closed and size >= 2 * len(record.network.tables)
        regrets = relaxation.regrets() if worthwhile else None
        neighbourhoods = Neighbourhoods(relaxation, random)
        _explore(neighbourhoods)
        proved = record.closed or (regrets is not None and _solve_kernel(record, regrets, size))
        neighbourhoods.polish()
        if proved or (record.gap > 0 and record.cost < math.inf):
            return
        size *= 2
        record.clock.begin("pricing")
        relaxation.settle()
        combine(record, relaxation.members)


def _explore(neighbourhoods: Neighbourhoods) -> None:
    """Search until some rounds in a row gain less than the gap: one for each doubling of it that may be left."""
    record = neighbourhoods.record
    record.clock.begin("exploring")
    fruitless = 0
    while not record.closed and record.cost < math.inf:
        cost, margin = record.cost, record.gap * abs(record.cost)
        if fruitless >= (int(math.log2((cost - record.lower_bound) / margin)) if margin else MOST_PATIENCE):
            return
        neighbourhoods.explore()
        fruitless = 0 if record.cost < cost - margin else fruitless + 1


def _solve_kernel(record: Record, regrets: Regrets, size: int) -> bool:
    """Solve the integer program over the `size` table entries with the least regret.

    Whatever uses another entry costs at least the bound plus that entry's regret. So the result is a lower bound
    too, and the optimum if every entry that could still improve the cost is in. Returns whether that was so.
    """
    record.clock.begin("proving")
    network, scores = record.network, regrets.entries()
    ranked = np.concatenate([np.zeros(0), *(table.ravel() for table in scores.values())])
    useful = (record.cost - regrets.bound) + 1e-9 * abs(record.cost)
    threshold = float(np.partition(ranked, size)[size]) if size < len(ranked) else math.inf
    complete = threshold >= useful
    tables = {
        pair: np.where(scores[pair] <= min(threshold, useful), table, np.inf) for pair, table in network.tables.items()
    }
    bound = math.inf
    with suppress(Infeasible):
        reduction = reduce(replace(network, tables=tables), record.clock)
        kernel = record.within(reduction.network, reduction.lift, exact=complete)
        solve_ilp(kernel)
        bound = kernel.lower_bound
    record.bound(bound if complete else min(bound, regrets.bound + threshold))
    return complete

"""The search for choices that fit, or come closest, whatever they cost."""

import math

import numpy as np

from shardwright.solve.ilp import minimise_overflow
from shardwright.solve.network import Network
from shardwright.solve.reductions import reduce
from shardwright.solve.watch import Infeasible, Record


def come_closest(record: Record) -> None:
    """Offer the allowed choices that exceed the limits by the least, and note it if that proves that none fit."""
    network = record.network
    record.clock.begin("fitting")
    forbidding = {pair: table for pair, table in network.tables.items() if table.max() == np.inf}
    tables = {pair: np.where(table < np.inf, 0.0, np.inf) for pair, table in forbidding.items()}
    free = Network(np.where(network.costs < np.inf, 0.0, np.inf), tables, network.memory)
    try:
        reduction = reduce(free, record.clock, elastic=True)
        closest = record.within(reduction.network, reduction.lift, exact=False)
        if minimise_overflow(closest):
            record.bound(math.inf)
    except Infeasible:
        record.bound(math.inf)

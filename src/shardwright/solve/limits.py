"""Usage limits as flat arrays, with all resources laid end to end on one time axis."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardwright.solve.problem import Floats, Integers, Mask, Problem

ROUNDING = 1e-10
"""The fraction of a limit that sums of fractional amounts may exceed it by. Whole amounts add up exactly."""

SEGMENTS = 8


def offsets_of(sizes: Integers) -> Integers:
    """Where each of some consecutive runs begins, and where the last ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.intp)


def concatenated_ranges(firsts: Integers, sizes: Integers) -> Integers:
    """`arange(first, first + size)` for each pair, concatenated."""
    offsets = offsets_of(sizes)
    return np.repeat(firsts - offsets[:-1], sizes) + np.arange(offsets[-1])


@dataclass(frozen=True)
class MemoryLimits:
    """Intervals that each hold an amount chosen by one node, and the capacity that they share at each time.

    `amounts` has one run for each interval, with an entry for each choice of its node. A column is a choice's
    index among the choices of all nodes. `scale` is each time's original limit.
    """

    sizes: Integers
    nodes: Integers
    starts: Integers
    stops: Integers
    amounts: Floats
    capacity: Floats
    scale: Floats

    @cached_property
    def widths(self) -> Integers:
        return self.sizes[self.nodes]

    @cached_property
    def offsets(self) -> Integers:
        return offsets_of(self.widths)

    @cached_property
    def columns(self) -> Integers:
        """The column of each entry of `amounts`."""
        return concatenated_ranges(offsets_of(self.sizes)[self.nodes], self.widths)

    def least(self) -> Floats:
        return np.minimum.reduceat(self.amounts, self.offsets[:-1])

    def most(self) -> Floats:
        return np.maximum.reduceat(self.amounts, self.offsets[:-1])

    def load(self, held: Floats) -> Floats:
        """The total at each time, given what each interval holds."""
        length = len(self.capacity) + 1
        changes = np.bincount(self.starts, held, length) - np.bincount(self.stops, held, length)
        return changes.cumsum(dtype=np.float64)[:-1]

    def held(self, choices: Integers) -> Floats:
        """What each interval holds."""
        return np.asarray(self.amounts[self.offsets[:-1] + choices[self.nodes]])

    def excess(self, choices: Integers) -> Floats:
        """How far each time is over its limit, as a fraction of the limit."""
        return (self.load(self.held(choices)) - self.capacity) / self.scale

    def charges(self, prices: Floats) -> Floats:
        """What each column pays if using 100% of the limit at time `t` costs `prices[t]`."""
        paid = np.concatenate([[0.0], np.cumsum(prices / self.scale)])
        rates = np.repeat(paid[self.stops] - paid[self.starts], self.widths)
        return np.bincount(self.columns, self.amounts * rates, int(self.sizes.sum())).astype(np.float64)

    def oversized(self) -> Mask:
        """The columns that exceed some time's capacity even when every other interval holds nothing."""
        tightest = _range_minimum(self.capacity, self.starts, self.stops)
        mask = np.zeros(int(self.sizes.sum()), dtype=np.bool_)
        mask[self.columns[self.amounts > np.repeat(tightest, self.widths)]] = True
        return mask


def limits_of(problem: Problem, groups: Integers, sizes: Integers) -> MemoryLimits:
    """The limits of `problem`, for the nodes that `groups` maps its own to."""
    usages = [usage for usage in problem.usages if usage.start < usage.stop]
    resources = np.flatnonzero(np.isfinite(problem.limits))
    limits = np.asarray(problem.limits[resources], dtype=np.float64)
    bounds = np.array([usage.start for usage in usages] + [usage.stop for usage in usages], dtype=np.intp)
    times, ranks = np.unique(bounds, return_inverse=True)
    shifts = len(times) * np.arange(len(resources))[:, None]
    amounts = np.concatenate([np.zeros((0, len(problem.limits))), *(usage.amounts for usage in usages)])
    amounts = amounts.T[resources].ravel()
    whole = (amounts == np.rint(amounts)).all()
    return MemoryLimits(
        sizes=sizes,
        nodes=np.tile(groups[[usage.node for usage in usages]], len(resources)),
        starts=(ranks[: len(usages)] + shifts).ravel(),
        stops=(ranks[len(usages) :] + shifts).ravel(),
        amounts=amounts,
        capacity=np.repeat(np.floor(limits) if whole else limits * (1 + ROUNDING), len(times)),
        scale=np.repeat(np.where(limits > 0, limits, 1.0), len(times)),
    )


def tighten(memory: MemoryLimits) -> MemoryLimits:
    """The same constraint with only the times and intervals that matter, sorted by node.

    What an interval holds under every choice is taken out of the capacity, so each one's least amount is zero.
    """
    least, most = memory.least(), memory.most()
    capacity = memory.capacity - memory.load(least)
    varying = most > least
    times = np.flatnonzero(memory.load(most - least) > capacity)
    starts, stops = np.searchsorted(times, memory.starts[varying]), np.searchsorted(times, memory.stops[varying])
    alive = starts < stops
    times = times[_undominated(capacity[times], memory.scale[times], starts[alive], stops[alive])]

    starts, stops = np.searchsorted(times, memory.starts), np.searchsorted(times, memory.stops)
    kept = np.flatnonzero(varying & (starts < stops))
    keys = (memory.nodes[kept] * (len(times) + 1) + starts[kept]) * (len(times) + 1) + stops[kept]
    _, first, merged = np.unique(keys, return_index=True, return_inverse=True)
    widths, distinct = memory.widths[kept], kept[first]
    amounts = memory.amounts[concatenated_ranges(memory.offsets[kept], widths)] - np.repeat(least[kept], widths)
    targets = concatenated_ranges(offsets_of(memory.widths[distinct])[merged], widths)
    return replace(
        memory,
        nodes=memory.nodes[distinct],
        starts=starts[distinct],
        stops=stops[distinct],
        amounts=np.bincount(targets, amounts).astype(np.float64),
        capacity=capacity[times],
        scale=memory.scale[times],
    )


def most_violated_times(excess: Floats, known: list[int]) -> list[int]:
    """The most exceeded time in each of a few segments of the axis, other than the `known` ones."""
    exceeded = np.setdiff1d(np.flatnonzero(excess > 0), np.array(known, dtype=np.intp))
    return [int(segment[excess[segment].argmax()]) for segment in np.array_split(exceeded, SEGMENTS) if len(segment)]


def _undominated(capacity: Floats, scale: Floats, starts: Integers, stops: Integers) -> Integers:
    """The times, without those whose intervals are all alive at another time that has no more capacity."""
    started = np.bincount(starts, minlength=len(capacity) + 1).cumsum()[:-1]
    stopped = np.bincount(stops, minlength=len(capacity) + 1).cumsum()[:-1]
    resources = np.cumsum(np.diff(scale, prepend=0.0) != 0)
    ranks = np.unique(capacity, return_inverse=True)[1]
    # Until an interval stops, later times hold all that earlier ones do. Until one starts, the reverse is true.
    times = np.flatnonzero(_below_all_later(ranks + (stopped + resources) * len(capacity)))[::-1]
    return times[_below_all_later((ranks - (started + resources) * len(capacity))[times])][::-1]


def _below_all_later(keys: Integers) -> Mask:
    mask = np.ones(len(keys), dtype=np.bool_)
    mask[:-1] = keys[:-1] < np.minimum.accumulate(keys[::-1])[::-1][1:]
    return mask


def _range_minimum(values: Floats, starts: Integers, stops: Integers) -> Floats:
    """The least value of each range, from two overlapping windows whose width is a power of two."""
    result = np.full(len(starts), np.inf)
    width = 1
    while (wide := stops - starts >= width).any():
        result[wide] = np.minimum(values[starts[wide]], values[stops[wide] - width])
        values = np.minimum(values[:-width], values[width:])
        width *= 2
    return result

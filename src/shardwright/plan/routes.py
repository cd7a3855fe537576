"""Converting any placement to any other, by the cheapest series of changes to one axis at a time."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from shardwright.ir import Type
from shardwright.ops.elementwise import wide
from shardwright.plan.costs import Costs, collective_name
from shardwright.sharding.placement import Entry, Floats, Partial, Placement, Shares, Split, is_valid, replaced

_LOCAL_SECONDS = 1e-8
"""Breaks ties in favour of fewer changes."""

Entries = tuple[tuple[Entry, ...], ...]


class Cargo(NamedTuple):
    """What the cost of converting a value depends on."""

    type: Type
    bucketed: bool = False
    """Whether it can share a message with others."""
    widened: bool = False
    """Whether it is float32 while it is a partial sum."""


def _allowed(source: Placement, axis: int, entry: Entry) -> bool:
    old = source[axis]
    if entry == old or (isinstance(entry, Partial) and old is not None):
        return False
    if isinstance(old, Split) and isinstance(entry, Split) and old.clashes(entry):
        return False
    # A later axis that splits the same factor nests within this one, and has to let go first.
    touched = [split.factor for split in (old, entry) if isinstance(split, Split)]
    return not any(isinstance(later, Split) and later.factor in touched for later in source[axis + 1 :])


class Routes:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self._changes = functools.cache(self._list_changes)
        self._solved = functools.cache(self._solve)
        self.route = functools.cache(self._route)

    def entries(self, type_: Type, placements: Iterable[Placement]) -> Entries:
        """The entries that a route among `placements` may pass through, on each axis."""
        found = []
        for members, seen in zip(self.costs.mesh.shape, zip(*placements, strict=True), strict=True):
            own = dict.fromkeys([None, *seen])
            if members > 2 and any(isinstance(entry, Partial) for entry in own):
                # A large all-reduce is cheapest as a reduce-scatter into even parts, and an all-gather.
                for dim in sorted(range(len(type_.shape)), key=lambda dim: -type_.shape[dim])[
                    : len(self.costs.mesh.shape)
                ]:
                    own.update(
                        {Split(dim, 1, type_.shape[dim], Shares.even(members)): None} if type_.shape[dim] > 1 else {}
                    )
            found.append(tuple(own))
        return tuple(found)

    def _list_changes(self, entries: Entries) -> tuple[dict[Placement, int], Floats]:
        """Numbers the placements. For each change: from, to, seconds for a byte, latency alone and if shared, and
        whether a partial sum is moved or made."""
        numbers = {p: n for n, p in enumerate(filter(is_valid, itertools.product(*entries)))}
        changes = [(0, 0, 0.0, 0.0, 0.0, False)]
        for source, start in numbers.items():
            for axis, options in enumerate(entries):
                for entry in options:
                    stop = numbers.get(replaced(source, axis, entry))
                    if stop is not None and _allowed(source, axis, entry):
                        talks = collective_name(source[axis], entry) is not None
                        alone, shared = self.costs.latency(axis) * talks, self.costs.latency(axis, True) * talks
                        per_byte, partial = self.costs.transfer(1, source, axis, entry), Partial() in (*source, entry)
                        changes.append((start, stop, per_byte, alone, shared, partial))
        return numbers, np.array(changes)

    def _solve(self, entries: Entries, cargo: Cargo) -> tuple[Floats, Floats]:
        numbers, changes = self._changes(entries)
        nbytes = np.where(changes[:, 5] * cargo.widened, wide(cargo.type).nbytes, cargo.type.nbytes)
        seconds = nbytes * changes[:, 2] + changes[:, 4 if cargo.bucketed else 3] + _LOCAL_SECONDS
        links = csr_array((seconds, changes[:, :2].T.astype(np.int32)), shape=(len(numbers), len(numbers)))
        distances, predecessors = dijkstra(links, return_predecessors=True)
        return distances, predecessors

    def table(
        self, cargo: Cargo, entries: Entries, sources: Sequence[Placement], targets: Sequence[Placement]
    ) -> Floats:
        """The seconds from each source to each target."""
        numbers, _ = self._changes(entries)
        distances, _ = self._solved(entries, cargo)
        return distances[np.ix_([numbers[p] for p in sources], [numbers[p] for p in targets])]

    def _route(self, cargo: Cargo, source: Placement, target: Placement) -> tuple[float, list[Placement]]:
        """The seconds that it takes, and the placements after each change."""
        if source == target:
            return 0.0, []
        entries = self.entries(cargo.type, [source, target])
        numbers, _ = self._changes(entries)
        distances, predecessors = self._solved(entries, cargo)
        every, start, path = list(numbers), numbers[source], [numbers[target]]
        while path[-1] != start:
            path.append(int(predecessors[start, path[-1]]))
        return float(distances[start, path[0]]), [every[number] for number in reversed(path[:-1])]

"""Finds the factors of every dimension in a program, and names splits by them.

Dimensions that an op ties together form a class. A reshape cuts a class into factors, and the cuts propagate: once
one op views 768 rows as 12 sequences of 64, every product over those rows can be split by sequence or by position.
The same step at another batch size or length has the same factors with other sizes.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from shardwright.ir import Node, Program, Value
from shardwright.ir.sizes import divisibility_key
from shardwright.sharding.placement import ONE_DEVICE, Shares, Split

T = TypeVar("T")
Factorization = tuple[tuple[int, int], ...]
"""Each factor of a dimension, outermost first, as the product of those before it and its own size."""


class FactorSplit(NamedTuple):
    """Shards factor number `factor` of dimension `dim`, whatever its size. For a node, `dim` numbers a loop."""

    dim: int
    factor: int
    shares: Shares


class DisjointSets:
    """Disjoint sets, in which an item is a set of its own until it is joined."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        parents = self._parents
        while (parent := parents.get(item, item)) is not item and parent != item:
            grandparent = parents[item] = parents.get(parent, parent)
            item = grandparent
        return item

    def join(self, first: Hashable, second: Hashable) -> None:
        self._parents[self.find(first)] = self.find(second)


class Factors:
    def __init__(self, program: Program, fixed: Iterable[tuple[Value, Split]] = ()) -> None:
        """The `fixed` splits are cut first, so that they hold even where the program would cut otherwise."""
        self._classes = DisjointSets()
        self._cuts: dict[Hashable, set[int]] = defaultdict(set)
        self._factorize = functools.cache(functools.partial(_factorize, self._cuts))
        composite = []
        for node in program.nodes:
            signature = node.signature
            for value, dims in zip(node.operands + node.results, signature.operands + signature.results, strict=True):
                for dim, factors in enumerate(dims):
                    if len(factors) == 1:
                        self._classes.join((node, factors[0]), (value, dim))
                    elif factors:
                        composite.append(((value, dim), [((node, f), signature.sizes[f]) for f in factors]))
        find = self._classes.find
        for value, split in fixed:
            self._cut(find((value, split.dim)), [split.outer, split.outer * split.size])
        products = dict.fromkeys((find(x), tuple((find(part), n) for part, n in parts)) for x, parts in composite)
        while any([self._propagate(whole, parts) for whole, parts in products]):  # noqa: C419  (every one has to run)
            pass

    def _cut(self, group: Hashable, places: Iterable[int]) -> bool:
        """Adds those cuts that are compatible with the present ones, and returns whether there were any."""
        cuts = self._cuts[group]
        before = len(cuts)
        for place in sorted(places, key=divisibility_key):
            if all(place % cut == 0 or cut % place == 0 for cut in cuts):
                cuts.add(place)
        return len(cuts) > before

    def _propagate(self, whole: Hashable, parts: tuple[tuple[Hashable, int], ...]) -> bool:
        changed, outer = False, 1
        for part, size in parts:
            changed |= self._cut(whole, [outer * cut for cut in (*self._cuts[part], size)])
            inside = [cut // outer for cut in self._cuts[whole] if cut % outer == 0 and outer * size % cut == 0]
            changed |= self._cut(part, inside)
            outer *= size
        return changed

    def of_dim(self, subject: Node | Value, dim: int) -> Factorization:
        size = (subject.signature.sizes if isinstance(subject, Node) else subject.shape)[dim]
        return self._factorize(self._classes.find((subject, dim)), size)

    def of_value(self, value: Value) -> tuple[Factorization, ...]:
        return tuple(self.of_dim(value, dim) for dim in range(value.rank))

    def of_node(self, node: Node) -> tuple[Factorization, ...]:
        """The factors of each loop of the node. A loop that cannot be split has none."""
        signature = node.signature
        return tuple(() if loop in signature.whole else self.of_dim(node, loop) for loop in range(len(signature.sizes)))

    def would_change(self, fixed: Iterable[tuple[Value, Split]]) -> bool:
        """Whether fixing these splits would add a factor that the program does not have by itself."""
        return any(isinstance(self.name(value, split), Split) and split.dim != ONE_DEVICE for value, split in fixed)

    def name(self, subject: Node | Value, entry: T) -> T | FactorSplit:
        """An entry of a placement or a strategy, without its sizes.

        A split of something that is no factor in this program, which pinned state can impose, stays as it is.
        """
        if isinstance(entry, Split) and entry.dim != ONE_DEVICE:
            factors = self.of_dim(subject, entry.dim)
            if (entry.outer, entry.size) in factors:
                return FactorSplit(entry.dim, factors.index((entry.outer, entry.size)), entry.shares)
        return entry

    def resolve(self, subject: Node | Value, split: FactorSplit) -> Split:
        """The inverse of `name`, at this program's sizes. Raises `IndexError` if the subject has no such factor."""
        return Split(split.dim, *self.of_dim(subject, split.dim)[split.factor], split.shares)


def _factorize(cuts: Mapping[Hashable, set[int]], group: Hashable, size: int) -> Factorization:
    bounds = sorted({1, size, *(cut for cut in cuts.get(group, ()) if size % cut == 0)}, key=divisibility_key)
    return tuple((low, high // low) for low, high in itertools.pairwise(bounds)) if size else ()

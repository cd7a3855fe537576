"""Finds the factors of every dimension in a program.

Dimensions that an op ties together form a class. A reshape cuts a class into factors, and the cuts spread: once
one op sees 768 rows as 12 sequences of 64, every product over those rows can be split by sequence or by position.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable

from shardwright.ir import Node, Program, Value
from shardwright.sharding.placement import Split

Factorization = tuple[tuple[int, int], ...]
"""Each factor of a dimension, as the product of those before it and its own size."""


class DisjointSets:
    """Disjoint sets, which come into being when first named."""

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
        products = list(
            dict.fromkeys((find(whole), tuple((find(part), n) for part, n in parts)) for whole, parts in composite)
        )
        while any([self._spread(whole, parts) for whole, parts in products]):  # noqa: C419  (every one has to run)
            pass

    def _cut(self, group: Hashable, places: Iterable[int]) -> bool:
        """Adds those cuts that fit with the present ones. Says whether there were any."""
        cuts = self._cuts[group]
        before = len(cuts)
        for place in sorted(places):
            if all(place % cut == 0 or cut % place == 0 for cut in cuts):
                cuts.add(place)
        return len(cuts) > before

    def _spread(self, whole: Hashable, parts: tuple[tuple[Hashable, int], ...]) -> bool:
        changed, outer = False, 1
        for part, size in parts:
            changed |= self._cut(whole, [outer * cut for cut in (*self._cuts[part], size)])
            inside = [cut // outer for cut in self._cuts[whole] if cut % outer == 0 and outer * size % cut == 0]
            changed |= self._cut(part, inside)
            outer *= size
        return changed

    def _pieces(self, item: Hashable, size: int) -> Factorization:
        cuts = sorted({1, size, *(cut for cut in self._cuts.get(self._classes.find(item), ()) if size % cut == 0)})
        return tuple((low, high // low) for low, high in itertools.pairwise(cuts)) if size else ()

    def of_value(self, value: Value) -> tuple[Factorization, ...]:
        return tuple(self._pieces((value, dim), size) for dim, size in enumerate(value.shape))

    def of_node(self, node: Node) -> tuple[Factorization, ...]:
        """The pieces of each loop of the node that can be split."""
        signature = node.signature
        return tuple(
            () if factor in signature.whole else self._pieces((node, factor), size)
            for factor, size in enumerate(signature.sizes)
        )

"""Index signatures: the one description of an op from which its splits, costs and loops are derived.

An op is a nest of loops, called factors. Each dimension of each operand and result is a product of factors,
outermost first; `b s k, n k -> b s n` is a linear layer. A factor that a result lacks is reduced. Any factor
that is not marked `whole` can be sharded across devices.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shardwright.ir.types import Type

Dims = tuple[tuple[int, ...], ...]
"""The factors of each dimension of one tensor. A dimension of size one has none, which is how broadcasting works."""


@dataclass(frozen=True)
class Signature:
    sizes: tuple[int, ...]
    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    whole: frozenset[int] = frozenset()
    reduction: str = "sum"
    linear: tuple[frozenset[int], ...] = ()
    """Sets of operands in which the op is jointly linear: fed partial sums there, it gives a partial sum."""
    lookup: tuple[int, int] | None = None
    """An operand whose values are positions along a factor, and that factor. Position -1 selects nothing."""
    names: tuple[str, ...] = field(default=(), compare=False)
    """What each factor is called, for messages."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.sizes, self.operands, self.results))

    @staticmethod
    def of(
        operands: Sequence[tuple[Type, Sequence[Hashable | list[Hashable]]]],
        results: Sequence[tuple[Type, Sequence[Hashable | list[Hashable]]]],
        *,
        whole: Collection[Hashable] = (),
        sizes: Mapping[Hashable, int] | None = None,
        reduction: str = "sum",
        linear: Sequence[Collection[int]] = (),
        lookup: tuple[int, Hashable] | None = None,
    ) -> Signature:
        """Builds a signature from named dimensions. Raises `ValueError` if the shapes do not agree with it."""
        tensors = [
            [(size, name if isinstance(name, list) else [name]) for size, name in zip(type_.shape, names, strict=True)]
            for type_, names in (*operands, *results)
        ]
        known = _infer_sizes([dim for tensor in tensors for dim in tensor], dict(sizes or {}))
        numbers = {name: number for number, name in enumerate(name for name in known if known[name] != 1)}
        dims = tuple(
            tuple(tuple(numbers[name] for name in names if size != 1 and name in numbers) for size, names in tensor)
            for tensor in tensors
        )
        return Signature(
            sizes=tuple(known[name] for name in numbers),
            operands=dims[: len(operands)],
            results=dims[len(operands) :],
            whole=frozenset(number for name, number in numbers.items() if name in whole or known[name] == 0),
            reduction=reduction,
            linear=tuple(map(frozenset, linear)),
            lookup=(lookup[0], numbers[lookup[1]]) if lookup and lookup[1] in numbers else None,
            names=tuple(name if isinstance(name, str) else "..." for name in numbers),
        )

    @staticmethod
    def parse(
        text: str,
        operands: Sequence[Type],
        results: Sequence[Type],
        *,
        whole: str = "",
        sizes: Mapping[Hashable, int] | None = None,
    ) -> Signature:
        """Reads `b (h d), h -> b d`. `...` stands for shared dimensions, and `*` for dimensions that stay whole."""
        sides = text.split("->")
        if len(sides) != 2:
            raise ValueError(f"the signature {text!r} needs exactly one '->'")
        unsplit: set[Hashable] = set(whole.split())

        def name(term: str, type_: Type) -> tuple[Type, list[Hashable | list[Hashable]]]:
            tokens = re.findall(r"\([^()]*\)|[^\s()]+", term)
            spare = len(type_.shape) - len(tokens) + 1
            names: list[Hashable | list[Hashable]] = []
            for token in tokens:
                if token == "...":
                    names.extend(range(-spare, 0))
                    unsplit.update(range(-spare, 0) if token in unsplit else ())
                elif token == "*":
                    private = [object() for _ in range(spare)]
                    unsplit.update(private)
                    names.extend(private)
                else:
                    names.append([*token.strip("()").split()])
            if len(names) != len(type_.shape):
                raise ValueError(f"{term.strip()!r} does not name the {len(type_.shape)} dimensions of {type_}")
            return type_, names

        def side(terms: str, types: Sequence[Type]) -> list[tuple[Type, list[Hashable | list[Hashable]]]]:
            if types and len(terms.split(",")) != len(types):
                raise ValueError(f"{terms.strip()!r} does not name {len(types)} tensors")
            return [name(term, type_) for term, type_ in zip(terms.split(","), types, strict=False)]

        return Signature.of(side(sides[0], operands), side(sides[1], results), whole=unsplit, sizes=sizes)

    @staticmethod
    def opaque(operands: Sequence[Type], results: Sequence[Type]) -> Signature:
        """The signature of an unknown op: no dimension is related to another, and none can be split."""
        return Signature.parse(f"{','.join('*' * len(operands))} -> {','.join('*' * len(results))}", operands, results)

    @property
    def splittable(self) -> list[int]:
        return [factor for factor in range(len(self.sizes)) if factor not in self.whole]


def _infer_sizes(dims: list[tuple[int, list[Hashable]]], known: dict[Hashable, int]) -> dict[Hashable, int]:
    """A dimension of size one may be broadcast, so it tells a factor's size only where nothing else does."""
    ones = [name for size, names in dims if size == 1 for name in names]
    dims = [dim for dim in dims if dim[0] != 1]
    while dims:
        unresolved = []
        for size, names in dims:
            unknown = [name for name in names if name not in known]
            product = math.prod(known[name] for name in names if name in known)
            if len(unknown) > 1:
                unresolved.append((size, names))
            elif unknown and product and size % product == 0:
                known[unknown[0]] = size // product
            elif unknown or product != size:
                raise ValueError(f"a dimension of size {size} cannot be {names}, given the sizes {known}")
        if len(unresolved) == len(dims):
            single = [name for name in ones if name not in known and any(name in names for _, names in dims)]
            if not single:
                raise ValueError(f"the shapes do not tell the sizes of {dims[0][1]}")
            known[single[0]] = 1
        dims = unresolved
    return known

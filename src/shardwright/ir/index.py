"""Index arithmetic: integer combinations of loop variables, to which every view reduces.

Reshaping needs division. Rather than emit one, `divide` requests that a loop be split in two wherever that keeps
every index affine, and `over` then builds the expression again on the finer loops.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from shardwright.ir.sizes import hint, is_known_at_most

T = TypeVar("T")


class Variable(NamedTuple):
    """The counter of a loop. Like every atom, it runs from 0 up to its `size`."""

    name: str
    size: int


class Digit(NamedTuple):
    """`(of // unit) % size`, for a division that no split of the loops removes."""

    of: Index
    unit: int
    size: int


class Lookup(NamedTuple):
    """A position that was computed from data, clamped to lie within `size`."""

    scalar: Hashable
    size: int


Atom = Variable | Digit | Lookup


@dataclass(frozen=True, slots=True)
class Index:
    """`offset` plus a positive multiple of each atom, the largest multiple first."""

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(((atom, 1),)) if atom.size not in (0, 1) else Index()

    @staticmethod
    def combine(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
        """The sum of each index times its weight."""
        terms: dict[Atom, int] = {}
        for index, weight in parts:
            offset += index.offset * weight
            if weight:
                for atom, coefficient in index.terms:
                    terms[atom] = terms.get(atom, 0) + coefficient * weight
        return _join_digits(Index(tuple(sorted(terms.items(), key=lambda term: -hint(term[1]))), offset))

    @property
    def largest(self) -> int:
        return self.offset + sum((atom.size - 1) * coefficient for atom, coefficient in self.terms)

    def coefficient(self, atom: Atom) -> int:
        return next((coefficient for other, coefficient in self.terms if other == atom), 0)

    def atoms(self) -> list[Atom]:
        """Every atom, those inside digits included."""
        found = [atom for atom, _ in self.terms]
        return found + [inner for atom in found if isinstance(atom, Digit) for inner in atom.of.atoms()]

    def substitute(self, variables: Mapping[Variable, Index], scalars: Callable[[Hashable], Hashable]) -> Index:
        def replace(atom: Atom) -> Index:
            if isinstance(atom, Variable):
                return variables[atom]
            if isinstance(atom, Digit):
                return Index.of(atom._replace(of=atom.of.substitute(variables, scalars)))
            return Index.of(atom._replace(scalar=scalars(atom.scalar)))

        return Index.combine(((replace(atom), coefficient) for atom, coefficient in self.terms), self.offset)


def _join_digits(index: Index) -> Index:
    """Puts neighbouring digits of one number together again: `x // 4 * 4 + x % 4` is `x`."""
    digits = [(atom, coefficient) for atom, coefficient in index.terms if isinstance(atom, Digit)]
    for high, high_weight in digits:
        for low, weight in digits:
            if high.of == low.of and high.unit == low.unit * low.size and high_weight == weight * low.size:
                size = high.size * low.size
                complete = low.unit == 1 and is_known_at_most(low.of.largest + 1, size)
                joined = low.of if complete else Index.of(Digit(low.of, low.unit, size))
                rest = Index(tuple(term for term in index.terms if term[0] not in (high, low)), index.offset)
                return Index.combine([(rest, 1), (joined, weight)])
    return index


class _SplitLoop(Exception):
    def __init__(self, variable: Variable, inner: int) -> None:
        self.variable = variable
        self.inner = inner


def divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """The quotient and the remainder. Only for use within `over`."""
    quotient = Index(tuple((a, c // divisor) for a, c in index.terms if c % divisor == 0), index.offset // divisor)
    rest = Index(tuple((a, c) for a, c in index.terms if c % divisor), index.offset % divisor)
    if is_known_at_most(rest.largest + 1, divisor):
        return quotient, rest
    for atom, coefficient in rest.terms:
        inner = divisor // coefficient
        if isinstance(atom, Variable) and divisor % coefficient == 0 and inner != atom.size and atom.size % inner == 0:
            raise _SplitLoop(atom, inner)
    carry = Index.of(Digit(rest, divisor, rest.largest // divisor + 1))
    return Index.combine([(quotient, 1), (carry, 1)]), Index.of(Digit(rest, 1, divisor))


def flatten(indices: Sequence[Index], sizes: Sequence[int]) -> Index:
    """The row-major position of `indices`."""
    if len(indices) == 1:
        return indices[0]
    return Index.combine(zip(indices, dense_strides(sizes), strict=True))


def unflatten(index: Index, sizes: Sequence[int]) -> list[Index]:
    """The inverse of `flatten`. Only for use within `over`."""
    indices = []
    for size in reversed(sizes[1:]):
        index, remainder = divide(index, size)
        indices.append(remainder)
    return [index, *reversed(indices)] if sizes else []


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor with no gaps, whose dimensions lie in memory in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dimensions from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements lie in memory with no gaps and no overlaps, in any order of the dimensions."""
    steps = zip(shape, strides, dense_strides(shape, memory_order(strides)), strict=True)
    return all(size == 1 or step == wanted for size, step, wanted in steps)


def over(shape: Sequence[int], build: Callable[[list[Index]], T]) -> tuple[list[list[Variable]], T]:
    """Calls `build` on an index that runs over `shape`. Returns the loops of each dimension, and what it built."""
    loops = [[Variable(str(dim), size)] if size not in (0, 1) else [] for dim, size in enumerate(shape)]
    while True:
        index = [flatten([Index.of(loop) for loop in dim], [loop.size for loop in dim]) for dim in loops]
        try:
            return loops, build(index)
        except _SplitLoop as split:
            name, size = split.variable
            halves = [Variable(f"{name}.0", size // split.inner), Variable(f"{name}.1", split.inner)]
            loops = [[new for old in dim for new in (halves if old.name == name else [old])] for dim in loops]

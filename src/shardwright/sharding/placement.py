"""Placements: how a tensor is laid out on a mesh.

A placement has an entry for each mesh axis, as in DTensor: `None` (replicate), `Partial`, or a `Split` (shard) of one
factor of one dimension. Axes that split the same factor nest in mesh order. A `Split` is resolved to one tensor's
sizes. A plan stores `FactorSplit`s, which name the factor and hold no sizes: see `factors.py`.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwright.ir import Shape
from shardwright.ir.sizes import derived, divisibility_key, hint, is_known_at_most, is_symbolic

T = TypeVar("T")
Floats = NDArray[np.float64]
Box = tuple[tuple[int, int], ...]
"""A start and a stop for each dimension."""
_MOST_PRINTED = 16


@dataclass(frozen=True, eq=False)
class Shares:
    """The fraction that each device along an axis gets. Build it with `of`, which interns equal shares."""

    fractions: tuple[float, ...]

    @staticmethod
    def of(weights: Iterable[float]) -> Shares:
        weights = list(weights)
        total = sum(weights)
        normalized = weights if abs(total - 1) < 1e-5 * len(weights) else [weight / total for weight in weights]
        return _interned(tuple(round(max(float(fraction), 0.0), 6) for fraction in normalized))

    @staticmethod
    @functools.cache
    def even(count: int) -> Shares:
        return Shares.of([1.0] * count)

    @staticmethod
    def only(owner: int, count: int) -> Shares:
        return Shares.of(float(member == owner) for member in range(count))

    def __repr__(self) -> str:
        """Exact, as the plan cache's keys need, and short however long the axis is."""
        return f"Shares({self.fractions if len(self.fractions) <= _MOST_PRINTED else self._digest})"

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(repr(self.fractions).encode()).hexdigest()

    def __reduce__(self) -> tuple[object, ...]:
        return _interned, (self.fractions,)

    @functools.cache  # noqa: B019  (shares are interned for good)
    def bounds(self, size: int) -> tuple[int, ...]:
        """Where each part of `size` begins, and the last ends. Rounds by largest remainder, so a part may be empty."""
        if is_symbolic(size):
            return (
                0,
                *itertools.accumulate(self._symbolic_part(size, member) for member in range(len(self.fractions))),
            )
        total = sum(self.fractions)
        quotas = [fraction / total * size for fraction in self.fractions]
        parts = [math.floor(quota) for quota in quotas]
        for member in sorted(range(len(parts)), key=lambda m: round(parts[m] - quotas[m], 9))[: size - sum(parts)]:
            parts[member] += 1
        return (0, *itertools.accumulate(parts))

    def _symbolic_part(self, size: int, member: int) -> int:
        """It is dealt anew for each call, and may then be empty."""
        if self.fractions[member] in (0, sum(self.fractions)):
            return size * bool(self.fractions[member])
        return derived(_part, (self, size, member), f"part{member}_{self._digest[:8]}({size})", 0)


def _part(shares: Shares, size: int, member: int) -> int:
    bounds = shares.bounds(size)
    return bounds[member + 1] - bounds[member]


@functools.cache
def _interned(fractions: tuple[float, ...]) -> Shares:
    return Shares(fractions)


ONE_DEVICE = -1
"""The dimension of an implicit factor of size one. To split it is to put the whole tensor on one device."""


class Split(NamedTuple):
    """Views `dim` as `outer` x `size` x the rest, and shards the middle factor in proportion to `shares`."""

    dim: int
    outer: int
    size: int
    shares: Shares

    @property
    def factor(self) -> tuple[int, int, int]:
        return self[:3]

    @property
    def owner(self) -> int:
        """The member that holds the tensor, if `dim` is `ONE_DEVICE`."""
        return self.shares.bounds(1).index(1) - 1

    def inner(self, shape: Shape) -> int:
        """The product of the factors of the dimension that come after this one."""
        return shape[self.dim] // (self.outer * self.size)

    def clashes(self, other: Split) -> bool:
        """Whether the two are different factors of one dimension that no single view of it can have."""
        if self.dim != other.dim or self.factor == other.factor:
            return False
        return bool(other.outer % (self.outer * self.size) and self.outer % (other.outer * other.size))


class Partial(NamedTuple):
    """The tensor is the `reduction` of what the devices hold."""

    reduction: str = "sum"


AxisPlacement = Split | Partial | None
Placement = tuple[AxisPlacement, ...]


def splits(placement: Iterable[object]) -> list[Split]:
    return [entry for entry in placement if isinstance(entry, Split)]


def is_valid(placement: Sequence[object]) -> bool:
    if len({entry for entry in placement if isinstance(entry, Partial)}) > 1:
        return False
    return not any(a.clashes(b) for a, b in itertools.combinations(splits(placement), 2))


def is_valid_for(shape: Shape, placement: Sequence[object]) -> bool:
    def divides(split: Split) -> bool:
        size = 1 if split.dim == ONE_DEVICE else shape[split.dim] if 0 <= split.dim < len(shape) else 0
        return size != 0 and size % (split.outer * split.size) == 0

    return is_valid(placement) and all(map(divides, splits(placement)))


def at_symbolic_sizes(placement: Placement, shape: Shape) -> Placement:
    """For a tensor whose symbolic dimensions are split, if at all, as single factors: its placement at any size."""
    return tuple(
        x._replace(size=shape[x.dim])
        if isinstance(x, Split) and x.dim != ONE_DEVICE and is_symbolic(shape[x.dim])
        else x
        for x in placement
    )


def with_axis(placement: tuple[T, ...], axis: int, entry: T) -> tuple[T, ...]:
    return (*placement[:axis], entry, *placement[axis + 1 :])


def ranges(placement: Sequence[object], coordinates: Sequence[int]) -> dict[tuple[int, int, int], tuple[int, int]]:
    """The part of each split factor that one device holds."""
    held: dict[tuple[int, int, int], tuple[int, int]] = {}
    for entry, coordinate in zip(placement, coordinates, strict=True):
        if isinstance(entry, Split):
            start, stop = held.get(entry.factor, (0, entry.size))
            bounds = entry.shares.bounds(stop - start)
            held[entry.factor] = start + bounds[coordinate], start + bounds[coordinate + 1]
    return held


def local_shape(shape: Shape, placement: Placement, coordinates: Sequence[int]) -> Shape:
    local = list(shape)
    for (dim, _, size), (start, stop) in ranges(placement, coordinates).items():
        if dim != ONE_DEVICE:
            local[dim] = local[dim] // size * (stop - start)
        elif start == stop:
            return (0,)
    return tuple(local)


@dataclass(frozen=True)
class FactorView:
    """A tensor reshaped so that each of some factors is a dimension of its own, and a shard is a box."""

    shape: Shape
    dims: dict[tuple[int, int, int], int]

    @staticmethod
    def of(shape: Shape, *placements: Placement) -> FactorView:
        sizes: list[int] = []
        dims = {}
        found = {split.factor for placement in placements for split in splits(placement)}
        factors = sorted(found, key=lambda factor: [*map(divisibility_key, factor)])
        for dim, extent in [(ONE_DEVICE, 1), *enumerate(shape)]:
            done = 1
            for factor in (factor for factor in factors if factor[0] == dim):
                sizes += [factor[1] // done] if factor[1] != done else []
                dims[factor] = len(sizes)
                sizes.append(factor[2])
                done = factor[1] * factor[2]
            sizes += [extent // done] if extent != done else []
        return FactorView(tuple(sizes), dims)

    def box(self, placement: Placement, coordinates: Sequence[int]) -> Box:
        held = {self.dims[factor]: part for factor, part in ranges(placement, coordinates).items()}
        return tuple(held.get(dim, (0, size)) for dim, size in enumerate(self.shape))


def extents(box: Box) -> Shape:
    return tuple(0 if is_known_at_most(stop, start) else stop - start for start, stop in box)


@functools.lru_cache(maxsize=1 << 16)
def fractions(placement: tuple[object, ...], mesh_shape: Shape) -> Floats:
    """The fraction of the whole that each device holds, in the mesh's row-major order."""
    # Only sizes and shares matter, and which axes split one factor. So most placements can share an array.
    factors = list(dict.fromkeys(split.factor for split in splits(placement)))
    plain = (
        Split(factors.index(x.factor), 1, hint(x.size), x.shares) if isinstance(x, Split) else None for x in placement
    )
    return _fractions(tuple(plain), mesh_shape)


@functools.lru_cache(maxsize=1 << 16)
def _fractions(placement: Placement, mesh_shape: Shape) -> Floats:
    parts: dict[tuple[int, int, int], NDArray[np.int64]] = {}
    for axis, entry in enumerate(placement):
        if isinstance(entry, Split):
            sizes = parts.get(entry.factor, np.full([1] * len(mesh_shape), entry.size))
            sharded = np.array([np.diff(entry.shares.bounds(int(size))) for size in sizes.ravel()])
            parts[entry.factor] = sharded.reshape(*sizes.shape[:axis], -1, *sizes.shape[axis + 1 :])
    held = np.ones(mesh_shape)
    for (_, _, size), sizes in parts.items():
        held = held * sizes / size
    return held.ravel()


def format_placement(placement: Placement, shape: Shape) -> str:
    def one(entry: AxisPlacement) -> str:
        if entry is None:
            return "replicated"
        if isinstance(entry, Partial):
            return f"partial {entry.reduction}"
        if entry.dim == ONE_DEVICE:
            return f"on member {entry.owner}"
        sizes = [
            (size, len(list(run))) for size, run in itertools.groupby(np.diff(entry.shares.bounds(hint(entry.size))))
        ]
        parts = "+".join(f"{count}*{size}" if count > 2 else "+".join([str(size)] * count) for size, count in sizes)
        inner = entry.inner(shape)
        whole = [str(entry.outer)] * (entry.outer != 1) + [f"({parts})"] + [str(inner)] * (inner != 1)
        return f"dim {entry.dim} as {' x '.join(whole)}"

    return "; ".join(map(one, placement))

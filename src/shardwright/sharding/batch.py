"""Local batches, of which each rank passes its own rows: the placements in which they may enter a program."""

import itertools
from collections.abc import Sequence

import numpy as np

from shardwright.cluster import Mesh
from shardwright.ir.bindings import substitute
from shardwright.ir.sizes import hint
from shardwright.ir.structure import Rows
from shardwright.sharding.factors import Factorization
from shardwright.sharding.placement import Placement, Shares, Split, ranges, splits


def row_ranges(counts: Sequence[int]) -> tuple[range, ...]:
    """The rows that each rank passes."""
    return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def shard_ranges(rows: Rows, placement: Placement, mesh: Mesh) -> tuple[range, ...]:
    """The rows that each rank's program takes under a placement. An idle rank takes none."""
    total, parts = sum(rows.counts), [range(0)] * len(rows.counts)
    for rank in mesh.ranks:
        parts[rank] = range(total)
        for (_, _, size), (start, stop) in ranges(substitute(placement, hint), mesh.coordinates(rank)).items():
            parts[rank] = range(start * total // size, stop * total // size)
    return tuple(parts)


def row_placements(rows: Rows, factors: Factorization, shares: Sequence[Sequence[Shares]]) -> tuple[Placement, ...]:
    """Splits the outermost factor of the rows on at least one axis, so that they are gathered only where needed."""
    per_axis: list[list[Split | None]] = [
        [None, *(Split(rows.dim, *factor, x) for factor in factors[:1] for x in options if len(x.fractions) > 1)]
        for options in shares
    ]
    replicated, *sharded = itertools.product(*per_axis)
    return tuple(sharded or [replicated])


def is_row_split(rows: Rows, placement: Placement) -> bool:
    """Whether each device's shard is one contiguous range of rows."""
    factors = {split.factor for split in splits(placement)}
    only_splits = all(entry is None or isinstance(entry, Split) for entry in placement)
    return only_splits and len(factors) <= 1 and all(factor[:2] == (rows.dim, 1) for factor in factors)


def local_batch_shares(rows: Rows, mesh: Mesh) -> tuple[Shares, ...]:
    """On each axis, the shares in which its members pass the rows."""
    grid = np.reshape([rows.counts[rank] for rank in mesh.ranks], mesh.shape)
    sums = [np.moveaxis(grid, axis, 0).reshape(size, -1).sum(axis=1) for axis, size in enumerate(mesh.shape)]
    return tuple(Shares.of(each.tolist()) if each.any() else Shares.even(len(each)) for each in sums)

"""Inputs of which each rank brings its own rows: the placements that they may enter in, and what dealing them costs."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from shardwright.cluster import Mesh
from shardwright.ir import Type
from shardwright.ir.structure import Rows
from shardwright.plan.cost.model import CostModel
from shardwright.sharding.factors import Factorization
from shardwright.sharding.placement import Placement, Shares, Split, ranges, splits


def row_ranges(counts: Sequence[int]) -> tuple[range, ...]:
    """The rows that each rank passes."""
    return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def shard_ranges(rows: Rows, placement: Placement, mesh: Mesh) -> tuple[range, ...]:
    """The rows that each rank's share of the program takes. An idle rank's takes none."""
    total, parts = sum(rows.counts), [range(0)] * len(rows.counts)
    for rank in mesh.ranks:
        parts[rank] = range(total)
        for (_, _, size), (start, stop) in ranges(placement, mesh.coordinates(rank)).items():
            parts[rank] = range(start * total // size, stop * total // size)
    return tuple(parts)


def row_placements(rows: Rows, pieces: Factorization, menus: Sequence[Sequence[Shares]]) -> tuple[Placement, ...]:
    """The outermost factor of the rows, dealt on at least one axis. Only a reader that needs them gathers them all."""
    per_axis: list[list[Split | None]] = [
        [
            None,
            *(Split(rows.dim, *piece, shares) for piece in pieces[:1] for shares in menu if len(shares.fractions) > 1),
        ]
        for menu in menus
    ]
    whole, *dealt = itertools.product(*per_axis)
    return tuple(dealt or [whole])


def is_row_split(rows: Rows, placement: Placement) -> bool:
    """Whether each device's part is one run of rows."""
    factors = {split.factor for split in splits(placement)}
    only_splits = all(entry is None or isinstance(entry, Split) for entry in placement)
    return only_splits and len(factors) <= 1 and all(factor[:2] == (rows.dim, 1) for factor in factors)


def local_batch_shares(rows: Rows, mesh: Mesh) -> tuple[Shares, ...]:
    """On each axis, the shares in which its members bring the rows."""
    grid = np.reshape([rows.counts[rank] for rank in mesh.ranks], mesh.shape)
    sums = [np.moveaxis(grid, axis, 0).reshape(size, -1).sum(axis=1) for axis, size in enumerate(mesh.shape)]
    return tuple(Shares.of(each.tolist()) if each.any() else Shares.even(len(each)) for each in sums)


def redistribution_seconds(costs: CostModel, rows: Rows, type_: Type, placement: Placement) -> float:
    """What passes before the program starts. The rank that sends or receives most sets the pace."""
    starts, stops = np.array([[part.start, part.stop] for part in row_ranges(rows.counts)]).T
    firsts, lasts = np.array([[part.start, part.stop] for part in shard_ranges(rows, placement, costs.mesh)]).T
    kept = np.maximum(np.minimum(stops, lasts) - np.maximum(starts, firsts), 0)
    runs = Counter(zip(firsts.tolist(), lasts.tolist(), strict=True)).items()
    given = sum(takers * (stops.clip(*run) - starts.clip(*run)) for run, takers in runs)
    most = int((np.maximum(given, lasts - firsts) - kept).max())
    row_bytes = math.prod(size for dim, size in enumerate(type_.shape) if dim != rows.dim) * type_.dtype.itemsize
    return costs.among_all.latency + most * row_bytes / costs.among_all.rate("all_to_all") if most else 0.0

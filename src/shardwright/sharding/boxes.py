"""Shards as boxes of the whole tensor. A split of an inner factor gives a rank several."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from shardwright.ir import Shape
from shardwright.sharding.placement import ONE_DEVICE, Box, Placement, extents, ranges

Index = tuple[slice, ...]
Runs = list[list[tuple[int, int]]]

SLAB_BYTES = 4 << 20
"""The most of a tensor that is moved, read or written at a time."""


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def within(piece: Box, box: Box) -> tuple[slice, ...]:
    """The index of a piece in the tensor that holds `box`."""
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(piece, box, strict=True))


def overlap(first: Box, second: Box) -> Box | None:
    box = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))
    return box if all(extents(box)) else None


def held_runs(shape: Shape, placement: Placement, coordinates: Sequence[int]) -> Runs | None:
    """For each dimension, the runs of positions that one device holds, in their order in its shard."""
    runs = [[(0, size)] if size else [] for size in shape]
    for (dim, outer, size), (start, stop) in ranges(placement, coordinates).items():
        if start == stop or 0 in shape:
            return None
        if dim != ONE_DEVICE and stop - start < size:
            inner = shape[dim] // (outer * size)
            held = [((turn * size + start) * inner, (turn * size + stop) * inner) for turn in range(outer)]
            common = (overlap((old,), (new,)) for old in runs[dim] for new in held)
            runs[dim] = [box[0] for box in common if box]
    return runs


def held_boxes(shape: Shape, placement: Placement, coordinates: Sequence[int]) -> list[tuple[Box, Index]]:
    """Each box that one device holds, and its index in that device's shard."""
    runs, sides = held_runs(shape, placement, coordinates), []
    if runs is None:
        return []
    for side in runs:
        ends = [0, *itertools.accumulate(stop - start for start, stop in side)]
        sides.append(list(zip(side, itertools.starmap(slice, itertools.pairwise(ends)), strict=True)))
    return [(tuple(run for run, _ in picks), tuple(at for _, at in picks)) for picks in itertools.product(*sides)]


def slabs(box: Box, most_elements: int) -> Iterator[Box]:
    """Cuts a box along its outer dimensions into parts of a bounded size."""
    if math.prod(extents(box)) <= most_elements:
        yield box
        return
    (start, stop), rest = box[0], box[1:]
    step = max(most_elements // math.prod(extents(rest)), 1)
    for first in range(start, stop, step):
        yield from (((first, min(first + step, stop)), *part) for part in slabs(rest, most_elements))


def tiles(shape: Shape, boxes: Sequence[Box]) -> bool:
    """Whether the boxes hold each element exactly once."""
    if sum(math.prod(extents(box)) for box in boxes) != math.prod(shape):
        return False
    if not shape or not boxes:
        return True
    starts, stops = np.moveaxis(np.array(boxes).reshape(len(boxes), len(shape), 2), 2, 0)
    if (starts < 0).any() or (stops > shape).any():
        return False
    return not any(((starts[:n] < stops[n]) & (starts[n] < stops[:n])).all(1).any() for n in range(1, len(boxes)))

"""Finds how many rows a set of stages can share, and says when sharing them would not pay."""

import itertools
import math
from collections.abc import Sequence

from shardwright.fuse.nest import Buffer
from shardwright.fuse.stages import Stage
from shardwright.ir import Index

_MOST_STAGES = 24
_SMALL = 1 << 13
"""Iterations below which a stage needs no threads, and a row stays in the nearest caches."""
_SHORTEST_LOOP = 8


def common_rows(stages: Sequence[Stage]) -> int:
    """The most rows into which all the stages can be dealt, such that no row reads what another row writes."""
    written = {stage.store.buffer for stage in stages}
    loads = [(stage, buffer, address) for stage in stages for buffer, address in stage.loads if buffer in written]
    shared = {buffer for _, buffer, _ in loads}
    stores = [(stage, stage.store.buffer, stage.store.address) for stage in stages if stage.store.buffer in shared]
    most = math.gcd(*(stage.rows for stage in stages), *itertools.starmap(_local_rows, loads + stores))
    small = [divisor for divisor in range(1, math.isqrt(most) + 1) if most % divisor == 0]
    divisors = [most // divisor for divisor in small] + small[::-1]
    return next(rows for rows in divisors if all(_can_deal(stage, rows) for stage in stages))


def _local_rows(stage: Stage, buffer: Buffer, address: Index) -> int:
    """The most rows for which each row of the stage stays within the same row of the buffer."""
    rows, width, reach = 1, buffer.size, address.largest
    for loop in stage.loops:
        if address.coefficient(loop) * loop.size != width:
            break
        width //= loop.size
        reach -= (loop.size - 1) * width
        if reach >= width:
            break
        rows *= loop.size
    return rows


def _can_deal(stage: Stage, rows: int) -> bool:
    """Whether `rows` is some leading loops and a divisor of the next."""
    for loop in stage.loops:
        if loop.size % rows == 0:
            return True
        if rows % loop.size:
            return False
        rows //= loop.size
    return rows == 1


def objection(first: Sequence[Stage], second: Sequence[Stage], rows: int, workers: int) -> str | None:
    """Why two groups of stages are better left apart than run in `rows` rows, if they are."""
    stages = [*first, *second]
    if len(stages) > _MOST_STAGES:
        return f"a kernel holds at most {_MOST_STAGES} results"
    if any(stage.iterations > _SMALL and rows < min(stage.rows, workers) for stage in stages):
        return "each row needs the results of other rows, so no work would be left to share among threads"
    lesser, greater = sorted((first, second), key=_longest)
    if 8 * _longest(lesser) <= _longest(greater) and _longest(greater) > _SMALL * rows < _SMALL * common_rows(greater):
        return "the smaller of the two would make the rows of the larger too long for the cache"
    # A row that is a single element is vectorised across rows, which takes all stages to be of that kind.
    flat = any(len(stage.loops) == 1 and stage.iterations > _SMALL for stage in stages)
    alike = all(stage.iterations == rows and len(stage.loops) == 1 for stage in stages)
    if flat and not alike and _longest(stages) < _SHORTEST_LOOP * rows:
        return "the shared rows would be too short to vectorise"
    return None


def _longest(stages: Sequence[Stage]) -> int:
    return max(stage.iterations for stage in stages)

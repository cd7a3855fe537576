"""The ways to generate and launch a kernel in C. None of them changes a bit of its results.

| Setting | Meaning |
|---|---|
| `across_rows` | Unroll all that a row does, and vectorise the loop over rows. |
| `tile_rows`, `tile_columns` | Walk the rows and the one loop within them in tiles of this size. |
| `strip` | Strip-mine innermost loops to this many elements a step, and prefetch at each. |
| `width` | Elements to a vector. By default the compiler takes the machine's widest. |
| `threads` | The most threads to use. |
"""

from collections.abc import Callable
from dataclasses import dataclass

from shardwright.backends.backend import Settings
from shardwright.fuse import Buffer, Kernel, LoopNest, Scalar
from shardwright.ir import Index
from shardwright.ir.index import Lookup, Variable
from shardwright.ir.sizes import by_hints, hint, is_known_at_most

_ITERATIONS_PER_THREAD = 1 << 15
_LONGEST_UNROLLED = 8
_STRIP_SIZES = (16, 32)
_TILES = ((16, 1024), (32, 512), (64, 256), (32, 32))
_MOST_TILES = 4

CACHE_LINE = 64
_PREFETCH_DISTANCE = 16 * CACHE_LINE
_SMALLEST_BUFFER = 1 << 22
"""Bytes. A smaller buffer is likely to be in a cache, where prefetching only costs instructions."""
_LONGEST_ROW = 1 << 16
_SHORTEST_LOOP = 128


@by_hints()
def candidates(kernel: Kernel, widest: int, threads: int) -> list[Settings]:
    """The most promising loop schedule, then the others, and then its neighbours in vector width and threads."""
    first, *others = _loop_schedules(kernel)
    default = min(default_threads(kernel), threads)
    counts = sorted({1, max(default // 2, 1), min(4 * default, threads, hint(kernel.row.size) or 1)} - {default})
    # Narrower vectors can win on a short loop, and where the widest ones slow the processor down.
    short = any(nest.loops and nest.loops[-1].size < 4 * widest for nest in kernel.nests)
    narrow = [{**first, "width": widest // 2}] if short or widest > 8 else []
    return [first, *others, *({**first, "threads": count} for count in counts), *narrow]


def default_threads(kernel: Kernel, value_of: Callable[[int], int] = hint) -> int:
    return max(1, min(value_of(kernel.row.size), value_of(kernel.iterations) // _ITERATIONS_PER_THREAD))


def _loop_schedules(kernel: Kernel) -> list[Settings]:
    lengths = [nest.iterations for nest in kernel.nests]
    strips = [*({"strip": size} for size in _STRIP_SIZES if prefetches_of(kernel)), {}]
    if all(length == 1 for length in lengths):
        return [{"across_rows": 1, **strip} for strip in strips]
    if all(is_known_at_most(length, _LONGEST_UNROLLED) for length in lengths) and kernel.row.size > _LONGEST_UNROLLED:
        return [{"across_rows": 1}, {}]
    if _transposes(kernel):
        return [*({"tile_rows": rows, "tile_columns": columns} for rows, columns in _TILES), {}]
    return [*strips]


def runs_across_rows(scalar: Scalar, row: Variable, loop: Variable) -> bool:
    """Whether the scalar is a load that moves to another cache line with each step of the loop, but not of the row."""
    if scalar.buffer is None or scalar.index is None or scalar.inputs:
        return False
    per_line = CACHE_LINE // scalar.dtype.itemsize
    return row in scalar.free_variables and hint(scalar.index.coefficient(row)) < per_line <= hint(
        scalar.index.coefficient(loop)
    )


def _transposes(kernel: Kernel) -> bool:
    """Whether the kernel is one plain loop within its rows, with a few loads that run across them."""
    nest = kernel.nests[0]
    if len(kernel.nests) > 1 or kernel.scratch or len(nest.loops) > 1 or any(s.reduction for s in nest.stores):
        return False
    return 0 < sum(runs_across_rows(scalar, kernel.row, nest.loops[0]) for scalar in nest.scalars) <= _MOST_TILES


@dataclass(frozen=True)
class Prefetch:
    """The element to prefetch is `distance` elements past the `address`.."""

    buffer: Buffer
    address: Index
    distance: int


@by_hints()
def prefetches_of(kernel: Kernel) -> dict[LoopNest, list[Prefetch]]:
    """What each nest prefetches. Of several nests over a row, the costliest fetches the next row.

    The hardware prefetcher stops at each page, and idles while a nest computes on what is in the cache already.
    """
    prefetches: dict[LoopNest, list[Prefetch]] = {}
    flat, seen = not any(nest.loops for nest in kernel.nests), set(kernel.scratch)
    for nest in kernel.nests:
        if not flat and (not nest.loops or nest.loops[-1].size < _SHORTEST_LOOP):
            continue
        loop = kernel.row if flat else nest.loops[-1]
        costliest = max((other for other in kernel.nests if other.loops == nest.loops), key=_cost)
        stores = [(store.buffer, store.address) for store in nest.stores if store.reduction is None]
        for buffer, address in nest.loads + stores:
            regular = address.coefficient(loop) == 1 and not any(isinstance(atom, Lookup) for atom in address.atoms())
            if regular and buffer.nbytes >= _SMALLEST_BUFFER and buffer not in seen:
                seen.add(buffer)
                step, itemsize = address.coefficient(kernel.row), buffer.dtype.itemsize
                by_rows = costliest is not nest and _PREFETCH_DISTANCE <= step * itemsize <= _LONGEST_ROW
                prefetch = Prefetch(buffer, address, step if by_rows else _PREFETCH_DISTANCE // itemsize)
                prefetches.setdefault(costliest if by_rows else nest, []).append(prefetch)
    return prefetches


def _cost(nest: LoopNest) -> int:
    return sum(max(scalar.cost, 1) for scalar in nest.scalars)

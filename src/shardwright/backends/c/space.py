"""The ways to generate and launch a kernel in C. None of them changes a bit of its results.

| Setting | Meaning |
|---|---|
| `across_rows` | Unroll all that a row does, and vectorise the loop over rows. |
| `tile_rows`, `tile_columns` | Walk the rows and the one loop within them in tiles of this size. |
| `stretch` | Unroll innermost loops to this many elements a step, and prefetch at each. |
| `width` | Elements to a vector. By default the compiler takes the machine's widest. |
| `threads` | The most threads to use. |
"""

import math

from shardwright.backends.backend import Settings
from shardwright.backends.c.streams import CACHE_LINE, streams_of
from shardwright.fuse import Kernel, Scalar
from shardwright.ir.index import Variable

_ITERATIONS_PER_THREAD = 1 << 15
_LONGEST_UNROLLED = 8
_STRETCHES = (16, 32)
_TILES = ((16, 1024), (32, 512), (64, 256), (32, 32))
_MOST_TILES = 4


def candidates(kernel: Kernel, widest: int, threads: int) -> list[Settings]:
    """The most promising way to walk the loops, then the others, and then its neighbours in width and threads."""
    first, *others = _walks(kernel)
    usual = min(usual_threads(kernel), threads)
    counts = sorted({1, max(usual // 2, 1), min(4 * usual, threads, kernel.row.size)} - {usual})
    # Narrower vectors can win on a short loop, and where the widest ones slow the processor down.
    short = any(pass_.loops and pass_.loops[-1].size < 4 * widest for pass_ in kernel.passes)
    narrow = [{**first, "width": widest // 2}] if short or widest > 8 else []
    return [first, *others, *({**first, "threads": count} for count in counts), *narrow]


def usual_threads(kernel: Kernel) -> int:
    return max(1, min(kernel.row.size, kernel.iterations // _ITERATIONS_PER_THREAD))


def _walks(kernel: Kernel) -> list[Settings]:
    lengths = [math.prod(loop.size for loop in pass_.loops) for pass_ in kernel.passes]
    stretches = [*({"stretch": size} for size in _STRETCHES if streams_of(kernel)), {}]
    if max(lengths, default=1) == 1:
        return [{"across_rows": 1, **stretch} for stretch in stretches]
    if max(lengths) <= _LONGEST_UNROLLED and kernel.row.size > _LONGEST_UNROLLED:
        return [{"across_rows": 1}, {}]
    if _transposes(kernel):
        return [*({"tile_rows": rows, "tile_columns": columns} for rows, columns in _TILES), {}]
    return [*stretches]


def runs_across_rows(scalar: Scalar, row: Variable, loop: Variable) -> bool:
    """Whether the scalar is a load that moves to another cache line with each step of the loop, but not of the row."""
    if scalar.buffer is None or scalar.index is None or scalar.needs:
        return False
    per_line = CACHE_LINE // scalar.dtype.itemsize
    return row in scalar.varies_with and scalar.index.coefficient(row) < per_line <= scalar.index.coefficient(loop)


def _transposes(kernel: Kernel) -> bool:
    """Whether the kernel is one plain loop within its rows, with a few loads that run across them."""
    pass_ = kernel.passes[0]
    if len(kernel.passes) > 1 or kernel.scratch or len(pass_.loops) > 1 or any(s.reduction for s in pass_.stores):
        return False
    return 0 < sum(runs_across_rows(scalar, kernel.row, pass_.loops[0]) for scalar in pass_.scalars) <= _MOST_TILES

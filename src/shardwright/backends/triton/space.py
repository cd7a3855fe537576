"""The settings that are worth trying for a kernel: `rows` in a tile, a `block` of each row's elements, and `warps`.

The first guess follows the usual rules for memory-bound kernels: eight elements a thread, so that loads are 16 bytes
wide with two in flight, and a row that is read twice held whole in registers.
"""

import math

from shardwright.backends.backend import Settings
from shardwright.backends.triton.tiling import COALESCED, indices_of, padded
from shardwright.fuse import Kernel
from shardwright.ir.index import Atom, Digit, Index, Variable

_USUAL_TILE = 1024
_LONG_ROW_BLOCK = 4096
_LARGEST_TILE = 1 << 14
"""A program has 65,536 registers, so this leaves room for a few values of each element."""
_ELEMENTS_PER_WARP = 8 * 32
_MOST_WARPS = 16


def candidates(kernel: Kernel) -> list[Settings]:
    """The first guess, and then its neighbours."""
    whole = max((math.prod(padded(loop.size) for loop in pass_.loops) for pass_ in kernel.passes), default=1)
    block = _first_block(kernel, whole)
    rows = max(_USUAL_TILE // block, COALESCED if _transposes(kernel) and block <= 4 * COALESCED else 1)
    changes = [(1, 1, 1), (1, 1, 0.5), (1, 1, 2), (2, 1, 1), (0.5, 1, 1), (1, 2, 1), (1, 0.5, 1), (4, 1, 0.5)]
    changes += [(1, 4, 1), (1, 0.25, 1), (4, 0.25, 1), (0.25, 1, 1)]
    found: list[Settings] = []
    for more_rows, more_block, more_warps in changes:
        tile = {
            "rows": _between(rows * more_rows, padded(kernel.row.size)),
            "block": _between(block * more_block, whole),
        }
        elements = math.prod(tile.values())
        warps = _between(_between(elements / _ELEMENTS_PER_WARP, _MOST_WARPS) * more_warps, 2 * _MOST_WARPS)
        if elements <= _LARGEST_TILE and tile | {"warps": warps} not in found:
            found.append(tile | {"warps": warps})
    return found


def _between(wanted: float, most: int) -> int:
    return max(1, min(int(wanted), most))


def _first_block(kernel: Kernel, whole: int) -> int:
    written = {*kernel.writes, *kernel.scratch}
    if any(buffer in written for pass_ in kernel.passes for buffer, _ in pass_.loads):
        innermost = max((padded(loop.size) for pass_ in kernel.passes for loop in pass_.loops[-1:]), default=1)
        fitting = [size for size in (whole, max(innermost, _LONG_ROW_BLOCK)) if size <= _LARGEST_TILE // 2]
        return fitting[0] if fitting else _LONG_ROW_BLOCK
    if _transposes(kernel):
        return min(whole, 2 * COALESCED)
    reduces = any(store.reduction for pass_ in kernel.passes for store in pass_.stores)
    return min(whole, 2 * _USUAL_TILE if reduces else _USUAL_TILE)


def _transposes(kernel: Kernel) -> bool:
    """Whether a row strides through memory in which the next row's elements are the neighbours."""
    return any(
        any(step == 1 and _follows(atom, kernel.row) for atom, step in index.terms)
        and any(index.coefficient(loop) for loop in pass_.loops)
        for pass_ in kernel.passes
        for index in indices_of(pass_)
    )


def _follows(atom: Atom, row: Variable) -> bool:
    return atom == row or (isinstance(atom, Digit) and atom.unit == 1 and atom.of == Index.of(row))

"""Decides which memory a kernel prefetches, in which pass, and how far ahead.

The processor's own prefetcher stops at each page, and idles while a pass computes on what is in the cache already.
"""

from dataclasses import dataclass

from shardwright.fuse import Buffer, Kernel, Pass
from shardwright.ir import Index
from shardwright.ir.index import Lookup

CACHE_LINE = 64
_DISTANCE = 16 * CACHE_LINE
_SMALLEST_BUFFER = 1 << 22
"""Bytes. A smaller buffer is likely to be in a cache, where prefetching only costs instructions."""
_LONGEST_ROW = 1 << 16
_SHORTEST_LOOP = 128


@dataclass(frozen=True)
class Stream:
    """`address` is that of the element to prefetch."""

    buffer: Buffer
    address: Index


def streams_of(kernel: Kernel) -> dict[Pass, list[Stream]]:
    """The streams that each pass prefetches. Of several passes over a row, the costliest fetches the next row."""
    streams: dict[Pass, list[Stream]] = {}
    flat, seen = not any(pass_.loops for pass_ in kernel.passes), set(kernel.scratch)
    for pass_ in kernel.passes:
        if not flat and (not pass_.loops or pass_.loops[-1].size < _SHORTEST_LOOP):
            continue
        loop = kernel.row if flat else pass_.loops[-1]
        costliest = max((other for other in kernel.passes if other.loops == pass_.loops), key=_cost)
        stores = [(store.buffer, store.address) for store in pass_.stores if store.reduction is None]
        for buffer, address in pass_.loads + stores:
            regular = address.coefficient(loop) == 1 and not any(isinstance(atom, Lookup) for atom in address.atoms())
            if regular and buffer.nbytes >= _SMALLEST_BUFFER and buffer not in seen:
                seen.add(buffer)
                step, itemsize = address.coefficient(kernel.row), buffer.dtype.itemsize
                by_rows = costliest is not pass_ and _DISTANCE <= step * itemsize <= _LONGEST_ROW
                ahead = Index.combine([(address, 1)], step if by_rows else _DISTANCE // itemsize)
                streams.setdefault(costliest if by_rows else pass_, []).append(Stream(buffer, ahead))
    return streams


def _cost(pass_: Pass) -> int:
    return sum(getattr(scalar.op, "cost", 1) for scalar in pass_.scalars)

"""Lays out the arena: buffers that are never live at the same time share memory."""

from collections.abc import Mapping

import numpy as np

from shardwright.fuse import Buffer, Kernel

ALIGNMENT = 64

Lives = Mapping[Buffer, tuple[int, int]]


def pack(lives: Lives, kernels: Mapping[int, Kernel]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. A kernel writes over a buffer that dies in it, where that is safe."""
    owners = {buffer: buffer for buffer in lives}
    spans = dict(lives)
    for time, kernel in kernels.items():
        dying = [old for old in kernel.reads if old in lives and lives[old][0] < time == lives[old][1]]
        for new in (buffer for buffer in kernel.writes if buffer in lives and lives[buffer][0] == time):
            alike = (old for old in dying if (old.size, old.dtype) == (new.size, new.dtype))
            old = next((old for old in alike if kernel.can_overwrite(old, new)), None)
            if old is not None:
                dying.remove(old)
                owner = owners[new] = owners[old]
                spans[owner] = spans[owner][0], spans.pop(new)[1]
    offsets, size = _place(spans)
    return {buffer: offsets[owner] for buffer, owner in owners.items()}, size


def _place(lives: Lives) -> tuple[dict[Buffer, int], int]:
    """Places the largest buffers first, each in the lowest gap among those that are live at the same time."""
    buffers = sorted(lives, key=lambda buffer: -buffer.nbytes)
    first, last = np.array([lives[buffer] for buffer in buffers], dtype=np.int64).reshape(-1, 2).T
    low, high = np.zeros(len(buffers), dtype=np.int64), np.zeros(len(buffers), dtype=np.int64)
    for number, buffer in enumerate(buffers):
        size = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        rivals = np.flatnonzero((first[:number] <= last[number]) & (last[:number] >= first[number]))
        rivals = rivals[np.argsort(low[rivals], kind="stable")]
        floors = np.concatenate([[0], np.maximum.accumulate(high[rivals])])
        low[number] = floors[np.argmax(np.append(low[rivals] - floors[:-1] >= size, True))]
        high[number] = low[number] + size
    return dict(zip(buffers, low.tolist(), strict=True)), int(high.max(initial=0))

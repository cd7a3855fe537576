"""Posts point-to-point messages without stalling on Gloo's own thread.

Posting holds a connection's lock. If the peer's answer wakes Gloo's thread on the same core just then, that thread
takes the core and spins on the lock for a time slice, some 3 ms. A thread under Linux's batch policy never takes the
core on waking, so Gloo's is put under it for as long as the posting lasts.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist


def post(messages: Sequence[dist.P2POp]) -> list[Any]:
    """Gives what to wait for."""
    if not messages:
        return []
    threads = _gloo_threads(weakref.ref(messages[0].group))
    try:
        _set_policy(threads, batch=True)
        return dist.batch_isend_irecv(list(messages))
    finally:
        _set_policy(threads, batch=False)


@functools.lru_cache(maxsize=1)
def _gloo_threads(_group: object) -> list[int]:
    """One that the user has given a policy of its own is left alone."""
    threads = []
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            if (task / "comm").read_text() == "gloo_tcp_loop\n":
                threads += [int(task.name)] * (os.sched_getscheduler(int(task.name)) == os.SCHED_OTHER)
    return threads


def _set_policy(threads: Sequence[int], batch: bool) -> None:
    for thread in threads:
        with contextlib.suppress(OSError):  # A sandbox may forbid it, which only costs time.
            os.sched_setscheduler(thread, os.SCHED_BATCH if batch else os.SCHED_OTHER, os.sched_param(0))

"""How much state each rank has room for before there is a plan, and giving freed memory back to the system."""

import ctypes
import weakref
from typing import Any, Protocol

import torch

from shardwright.cluster import Cluster, parse_bytes
from shardwright.cluster.group import WORLD
from shardwright.cluster.memory import fair_parts, memory_pools
from shardwright.plan import Request
from shardwright.sharding.placement import Shares


class Budget(Protocol):
    """What a parallelized function was told of the ranks' memory."""

    cluster: Cluster | None
    request: Request


budgets: weakref.WeakSet[Budget] = weakref.WeakSet()


def shares_by_room() -> Shares:
    """Collective. In proportion to each rank's free memory, or to the least that a living function allows it."""
    rank, size = (WORLD.rank, WORLD.size)
    limits: list[int] = []
    for budget in list(budgets):
        memory = budget.request.memory
        caps: list[Any] = list(memory) if isinstance(memory, list | tuple) else [memory] * size
        if memory is not None and len(caps) == size:
            limits.append(parse_bytes(caps[rank], "memory"))
        if budget.cluster is not None and len(budget.cluster) == size:
            limits.append(budget.cluster.devices[rank].memory)
    everyones, pools = zip(*WORLD.all_gather((limits, memory_pools(torch.device("cpu")))), strict=True)
    rooms = [max(min([free, *theirs]), 1) for free, theirs in zip(fair_parts(pools), everyones, strict=True)]
    return Shares.of(round(room / max(rooms), 2) for room in rooms)


def return_freed_memory() -> None:
    """The GNU C library keeps freed blocks of up to 32 MiB for later, and they count against the process."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

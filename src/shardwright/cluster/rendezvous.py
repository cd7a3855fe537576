"""Joining the job's process group, and leaving it cleanly."""

import atexit
import contextlib
import os
import secrets
import sys
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from shardwright.errors import Error
from shardwright.torch_internals import abort_process_groups

# Long enough for the others to wait while one rank plans or saves. A rank that dies is noticed at once regardless,
# because its connections close.
TIMEOUT = timedelta(minutes=10)

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_WATCHDOG, _END_THE_PROCESS, _END_THE_CALLS = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", "2"
"""What NCCL's watchdog does at a time-out. torchrun asks for the first, which leaves no chance to raise an error."""
_LINGER_SECONDS = 10


def join() -> None:
    """Start the default process group from torchrun's environment, unless there is a group or no such environment."""
    if not dist.is_available() or dist.is_initialized():
        return
    missing = [name for name in _TORCHRUN_VARIABLES if not os.environ.get(name)]
    if missing:
        if os.environ.get("WORLD_SIZE", "") not in ("", "1"):
            raise Error(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but {', '.join(missing)} not set: "
                "launch with torchrun, or unset WORLD_SIZE to run as one process"
            )
        return
    device = local_device()
    has_nccl = device.type == "cuda" and dist.is_nccl_available()
    if device.type == "cuda" and not torch.cuda.memory_allocated():  # Or else `.cuda()` would change its meaning.
        torch.cuda.set_device(device)
    if has_nccl and os.environ.get(_WATCHDOG, _END_THE_PROCESS) == _END_THE_PROCESS:
        os.environ[_WATCHDOG] = _END_THE_CALLS
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    try:
        store, rank, size = next(rendezvous("env://", timeout=TIMEOUT))
        store = PrefixStore(fresh_prefix(store, rank, size), store)
        dist.init_process_group(backend, timeout=TIMEOUT, world_size=size, rank=rank, store=store)
    except (RuntimeError, ValueError) as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise Error(f"rank {os.environ['RANK']} could not join the other ranks at {place}: {error}") from error
    atexit.register(_leave, store, device if has_nccl else None)


def fresh_prefix(store: Store, rank: int, size: int) -> str:
    """A key prefix that all ranks share, and that no earlier attempt has used.

    torchrun keeps its store over a restart, so a rank that comes early would find the addresses of dead ranks there.
    Its count of restarts differs between hosts. So each rank asks under a new name, which no old answer can have.
    """
    token, deadline = secrets.token_hex(8), time.monotonic() + TIMEOUT.total_seconds()
    if rank:
        store.set(f"question of {rank}", token)
        token = str(store.get(f"answer to {token}"), "ascii")
        store.set(f"{token} reached {rank}", "")
        return token
    waiting = list(range(1, size))
    while waiting := [peer for peer in waiting if not store.check([f"{token} reached {peer}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"rank {waiting[0]} has not come")
        for question in (f"question of {peer}" for peer in waiting):
            if store.check([question]):
                store.set(f"answer to {store.get(question).decode()}", token)
        time.sleep(0.01)
    return token


def local_device() -> torch.device:
    """This rank's device: `cuda:LOCAL_RANK` if there is such a GPU, and otherwise the CPU."""
    index = int(os.environ.get("LOCAL_RANK") or 0)
    if torch.cuda.is_available() and index < torch.cuda.device_count():
        return torch.device("cuda", index)
    return torch.device("cpu")


def _leave(store: Store, card: torch.device | None) -> None:
    """A group that is still alive when the interpreter shuts down can abort the process from its worker threads.

    Destroying a group waits, in NCCL, for ranks that may never come. So a rank with a `card` aborts it instead. Unless
    it is ending on an exception, it first gives the others a moment to receive its last messages.
    """
    if not dist.is_initialized():
        return
    rank, size, deadline = dist.get_rank(), dist.get_world_size(), time.monotonic() + _LINGER_SECONDS

    def linger_until(condition: Callable[[], bool]) -> None:
        while card and not hasattr(sys, "last_value") and time.monotonic() < deadline and not condition():
            time.sleep(0.01)

    with contextlib.suppress(RuntimeError):  # The GPU may have failed, and the store may have gone with rank 0.
        linger_until(lambda: torch.cuda.current_stream(card).query())
        if card:
            store.set(f"{rank} is leaving", "")
        linger_until(lambda: store.check([f"{peer} is leaving" for peer in range(size)]))
    if card:
        abort_process_groups()
    else:
        dist.destroy_process_group()

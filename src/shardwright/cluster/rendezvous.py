"""Joining the job's process group, and leaving it cleanly."""

import atexit
import os
import secrets
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from shardwright.errors import Error

# Long enough for the others to wait while one rank plans or saves. A rank that dies is noticed at once regardless,
# because its connections close.
TIMEOUT = timedelta(minutes=10)

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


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
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    try:
        store, rank, size = next(rendezvous("env://", timeout=TIMEOUT))
        store = PrefixStore(fresh_prefix(store, rank, size), store)
        dist.init_process_group(backend, timeout=TIMEOUT, world_size=size, rank=rank, store=store)
    except (RuntimeError, ValueError) as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise Error(f"rank {os.environ['RANK']} could not join the other ranks at {place}: {error}") from error
    atexit.register(_leave)
    without_nccl = torch.tensor(int("nccl" not in backend), device="cpu")
    dist.all_reduce(without_nccl)
    if not without_nccl:
        # NCCL needs every rank in its first call, and a step's first messages may pass between only some.
        dist.all_reduce(torch.zeros(1, device=device))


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


def _leave() -> None:
    """A group that is still alive when the interpreter shuts down can abort the process from its worker threads."""
    if dist.is_initialized():
        dist.destroy_process_group()

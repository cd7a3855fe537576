"""Ranks that have the stand-in's cards, and other process groups for them."""

import contextlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.cuda import run


def start_rank(rank):
    """Rank `n` has `cuda:n`, as under torchrun. Returns the back end of its group."""
    run.install()
    os.environ["LOCAL_RANK"] = str(rank)
    torch.cuda.set_device(rank)
    return "cpu:gloo,cuda:nccl"


@contextlib.contextmanager
def own_group(folder, backend, seconds=60):
    """Collective. In this context the default group is a new one. `folder` is empty, and the same on all ranks."""
    rank, size, timeout = dist.get_rank(), dist.get_world_size(), timedelta(seconds=seconds)
    dist.destroy_process_group()
    dist.init_process_group(backend, f"file://{folder}/own", timeout, size, rank)
    yield
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()
    torch.cuda.set_device(rank)
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{folder}/usual", timedelta(minutes=5), size, rank)

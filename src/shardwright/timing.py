"""Timing work on a device."""

import time
from collections.abc import Callable

import torch

from shardwright.torch_internals import uses_tf32


def library_settings(device: torch.device) -> str:
    """The user's settings on which the speed and the rounding of PyTorch's kernels depend."""
    return f"TF32 {uses_tf32()}" if device.type == "cuda" else str(torch.get_num_threads())


def wait_for(device: torch.device) -> None:
    """Waits until the device has finished all queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def busy_seconds(run: Callable[[], object], device: torch.device) -> float:
    """How long `run` takes. On one CPU thread this is thread time, which other processes on the core do not add to."""
    clock = time.thread_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    wait_for(device)
    start = clock()
    run()
    wait_for(device)
    return max(clock() - start, 1e-9)

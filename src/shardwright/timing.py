"""Timing work on a device."""

import time
from collections.abc import Callable

import torch


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def busy_seconds(run: Callable[[], object], device: torch.device) -> float:
    """On one thread, the time that the thread ran, which other processes on its core do not add to."""
    clock = time.thread_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    wait_for(device)
    start = clock()
    run()
    wait_for(device)
    return max(clock() - start, 1e-9)

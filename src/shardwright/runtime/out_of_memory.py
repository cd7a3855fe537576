"""Finds out before a program's first step, while the state is unharmed, whether every GPU has the memory for it."""

from collections.abc import Callable
from typing import TypeVar

import torch

from shardwright.cluster.group import Group
from shardwright.cluster.units import format_bytes
from shardwright.errors import Error
from shardwright.ir.bindings import Bindings

T = TypeVar("T")

_SHRINK = 0.9
"""The next plan gets at most this part of what the last one needed."""


class OutOfMemory(Error):
    """All ranks raise it together, and none has changed any state."""

    def __init__(self, needs: dict[int, int], limits: dict[int, int], sizes: Bindings) -> None:
        """For each rank that ran out: the bytes of the program's tensors, and how many to plan for instead."""
        super().__init__(needs, limits, sizes)
        self.needs, self.limits, self.sizes = needs, limits, sizes

    def __str__(self) -> str:
        rank, need = next(iter(self.needs.items()))
        return (
            f"Rank {rank} ran out of GPU memory in a step whose tensors take {format_bytes(need)} there. Nothing was "
            "changed. Use a smaller batch or more devices, or free what else the GPU holds."
        )


def free_bytes(device: torch.device) -> int:
    """Includes what PyTorch's allocator has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def unless_out_of_memory(
    work: Callable[[], T], need: int, held: int, sizes: Bindings, device: torch.device, group: Group
) -> T:
    """Collective. Calls `work`, which allocates for a program that needs `need` bytes, and has `held` of them."""

    def attempt() -> tuple[list[T], tuple[int, int] | None]:
        room = held + free_bytes(device) if device.type == "cuda" else need
        if room < need:
            return [], (need, min(room, int(_SHRINK * need)))
        try:
            return [work()], None
        except torch.OutOfMemoryError:
            return [], (need, int(_SHRINK * need))

    results, reports = group.run_and_gather(attempt)
    if short := {rank: report for rank, report in enumerate(reports) if report}:
        raise OutOfMemory({rank: x[0] for rank, x in short.items()}, {rank: x[1] for rank, x in short.items()}, sizes)
    return results[0]

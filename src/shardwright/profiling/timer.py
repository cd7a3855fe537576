"""Notes when a device gets to certain actions of a step, without holding it up."""

import time
from collections.abc import Container
from typing import Any

import torch

from shardwright.schedule.buffers import CollectiveAction, Schedule


class StepTimer:
    """For one run. It is marked before each action at one of the `positions`, and at the end."""

    def __init__(self, device: torch.device, positions: Container[int]) -> None:
        self.positions = positions
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._stream is None:
            self._marks.append(time.perf_counter())
        else:
            self._marks.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))

    def moments(self) -> list[float]:
        """The seconds from the first mark to each."""
        first = self._marks[0]
        if self._stream is None:
            return [mark - first for mark in self._marks]
        self._marks[-1].synchronize()
        return [first.elapsed_time(mark) / 1000 for mark in self._marks]


def stretches(schedule: Schedule) -> dict[int, bool]:
    """Where each stretch of computing, or of communicating, begins, and whether it computes."""
    computes = [not isinstance(action, CollectiveAction) for action in schedule.actions]
    return {at: kind for at, kind in enumerate(computes) if at == 0 or computes[at - 1] != kind}

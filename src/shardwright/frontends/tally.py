"""Counts the programs that a thread runs and the time that they take, so that what lies between them can be told."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")


class _Tally(threading.local):
    programs = 0
    seconds = 0.0

    def run(self, program: Callable[..., R], /, *args: object, **kwargs: object) -> R:
        start = time.perf_counter()
        try:
            return program(*args, **kwargs)
        finally:
            self.programs += 1
            self.seconds += time.perf_counter() - start


TALLY = _Tally()

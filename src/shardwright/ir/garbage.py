"""Keeps Python's garbage collector from going over large programs again and again while they are being built."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS_BETWEEN_COLLECTIONS = 1_000_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    thresholds = gc.get_threshold()
    if thresholds[0]:
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, 3, 3)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)

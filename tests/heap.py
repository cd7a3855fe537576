"""Keeps what is already on the heap out of the collector's way."""

import gc


def set_aside() -> None:
    """Capture and sharding search the heap, and a search of all that the suite has imported takes half a second.

    The frozen objects are still found by a search that needs them, which thaws them.
    """
    gc.collect()
    gc.freeze()

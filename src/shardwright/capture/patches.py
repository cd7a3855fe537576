"""Replaces attributes of PyTorch for the time of a capture. Other threads go on seeing the originals' behaviour."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """On this thread, a call of `owner.name` goes to `replacement`, with the original as its first argument."""
    original, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal thread
        return replacement(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        setattr(owner, name, original)
        thread = -1  # Something may have imported the wrapper meanwhile.

"""Replaces attributes of PyTorch for the time of a capture. Other threads go on seeing the originals' behaviour."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

_ORIGINAL = "_shardwright_original"


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """On this thread, a call of `owner.name` goes to `replacement`, with the original as its first argument."""
    original, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal thread
        return replacement(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    was = vars(owner).get(name)
    vars(wrapper)[_ORIGINAL] = original if was is None else was
    setattr(owner, name, staticmethod(wrapper) if isinstance(was, staticmethod) else wrapper)
    try:
        yield
    finally:
        delattr(owner, name) if was is None else setattr(owner, name, was)
        thread = -1  # Something may have imported the wrapper meanwhile.


def unpatched(value: Any) -> Any:
    """What stood in a patch's place. Anything else is returned as it is."""
    if type(value) is types.FunctionType and value.__globals__ is globals():
        return vars(value).get(_ORIGINAL, value)
    return value

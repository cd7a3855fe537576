"""Iterators, generators of random numbers and arrays: a step that moved one on would do so only while captured."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from shardwright.capture.keys import Path, spell
from shardwright.capture.origins import user_line
from shardwright.errors import Error

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


def is_iterator(value: Any) -> bool:
    """Files are iterators too, but a step that names one is more likely to print to it."""
    return isinstance(value, Iterator) and not (isinstance(value, torch.nn.Module) or hasattr(type(value), "write"))


class HaltedIterator:
    """Stands in for an iterator during capture, since most cannot be wound back."""

    def __init__(self, iterator: Any) -> None:
        self.__wrapped = iterator

    def __iter__(self) -> "HaltedIterator":
        return self

    def __next__(self, *_: Any) -> NoReturn:
        raise Error(
            f"{user_line()}: this advances an iterator, but the Python of a compiled function runs only once, so "
            "every call would get the same item. Take the item outside, and pass it in."
        )

    send = __next__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped, name)


@contextlib.contextmanager
def undisturbed(sources: Sequence[tuple[Any, Path]], function: str) -> Iterator[None]:
    """Puts back the generators and arrays that the block changes, and then raises."""
    watched = [(x, path, _state(x)) for x, path in sources if not isinstance(x, random.SystemRandom)]
    try:
        yield
    finally:
        changed = [(source, path, state) for source, path, state in watched if not _same(state, _state(source))]
        for source, _, state in changed:
            _restore(source, state)
    for source, path, _ in changed:
        if isinstance(source, np.ndarray):
            raise Error(f"{function} writes to the array {spell(path)}, but its Python runs only once. Use a tensor.")
        raise Error(
            f"{function} draws from {spell(path)}, but its Python runs only once, so every call would get the same "
            "draw. Use torch.rand, or draw outside and pass the number in."
        )


def _state(source: Any) -> Any:
    if isinstance(source, np.ndarray):
        return source.copy()
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    return getattr(source, "bit_generator", source).state


def _restore(source: Any, state: Any) -> None:
    if isinstance(source, np.ndarray):
        source[...] = state
    elif isinstance(source, random.Random):
        source.setstate(state)
    elif isinstance(source, np.random.RandomState):
        source.set_state(state)
    else:
        getattr(source, "bit_generator", source).state = state


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return all(_same(part, new[name]) for name, part in old.items())
    return bool(old.tobytes() == new.tobytes() if isinstance(old, np.ndarray) else old == new)

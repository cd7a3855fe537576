"""Iterators, generators of random numbers and arrays: a step that moved one on would do so only while captured."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from shardwright.capture.objects import Category, category_of
from shardwright.capture.origins import user_line
from shardwright.errors import Error


class HaltedIterator:
    """Stands in for an iterator during capture, since most cannot be wound back."""

    _stands_for = Category.ITERATOR

    def __init__(self, original: Any, stop: Callable[[Error], NoReturn]) -> None:
        self.original, self._stop = original, stop

    def __iter__(self) -> "HaltedIterator":
        return self

    def __next__(self, *_: Any) -> NoReturn:
        self._stop(advancing_error())

    send = __next__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def advancing_error() -> Error:
    return Error(
        f"{user_line()}: this advances an iterator, but the Python of a compiled function runs only once, so "
        "every call would get the same item. Take the item outside, and pass it in."
    )


class Sources:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[Any, Any, str]] = {}

    def watch(self, source: Any) -> None:
        """For an array or a generator that the step is about to use."""
        if id(source) not in self._watched and not isinstance(source, random.SystemRandom):
            self._watched[id(source)] = source, _state(source), user_line()

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Puts back the generators and arrays that the block changes, and then raises."""
        try:
            yield
        finally:
            changed = [entry for entry in self._watched.values() if not _same(entry[1], _state(entry[0]))]
            for source, state, _ in reversed(changed):
                _restore(source, state)
        for source, _, line in changed:
            if category_of(source) is Category.ARRAY:
                raise Error(
                    f"{line}: the step writes to this array, but its Python runs only once. Use a tensor instead."
                )
            raise Error(
                f"{line}: this draws from Python's or NumPy's generator, but the Python of a compiled function runs "
                "only once, so every call would get the same draw. Use torch.rand, or draw outside and pass the "
                "number in."
            )


def _state(source: Any) -> Any:
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    return np.array(source) if category_of(source) is Category.ARRAY else getattr(source, "bit_generator", source).state


def _restore(source: Any, state: Any) -> None:
    if isinstance(source, random.Random):
        source.setstate(state)
    elif isinstance(source, np.random.RandomState):
        source.set_state(state)
    elif category_of(source) is not Category.ARRAY:
        getattr(source, "bit_generator", source).state = state
    elif isinstance(source, np.ndarray | memoryview):
        np.asarray(source)[...] = state
    else:
        del source[:]
        source.extend(state.tolist())


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return all(_same(part, new[name]) for name, part in old.items())
    return bool(old.tobytes() == new.tobytes() if isinstance(old, np.ndarray) else old == new)

"""Arguments with other tensors in place of the caller's, and how what a step changes in them gets back."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardwright.compile.leaves import mapped

_ABSENT = object()


class Substitutes:
    """A container that holds a substitute is a copy, so the step stores in the copy and pops from it."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}
        """Each original and its substitute, tensor or container, by the latter's `id`."""
        self._tables: list[tuple[Any, Any, Any]] = []
        """The items or attributes of an original, those of its substitute, and what the latter were at first."""

    def mapped(self, function: Callable[[str, Any], Any], value: Any, name: str) -> Any:
        """`value` with the leaves that `function` gives."""

        def substitute(name: str, leaf: Any) -> Any:
            new = function(name, leaf)
            if new is not leaf and isinstance(new, torch.Tensor):
                self._pairs[id(new)] = leaf, new
            return new

        return mapped(substitute, value, name, self._note)

    def original(self, thing: Any) -> Any:
        return self._pairs[id(thing)][0] if id(thing) in self._pairs else thing

    def pass_back(self, stored: Callable[[Any], Any] = lambda leaf: leaf) -> None:
        """Repeats the changes in the original containers. `stored` gives what to put there for a leaf that is new."""

        def restored(thing: Any) -> Any:
            if id(thing) in self._pairs:
                return self.original(thing)
            return mapped(lambda _, leaf: self.original(leaf) if id(leaf) in self._pairs else stored(leaf), thing)

        for original, substitute, before in self._tables:
            if isinstance(substitute, dict):
                for key in before.keys() - substitute.keys():
                    original.pop(key, None)
                for key, item in substitute.items():
                    if item is not before.get(key, _ABSENT):
                        original[key] = restored(item)
                if list(substitute) != list(before) and list(substitute) != list(original):
                    for key in (key for key in substitute if key in original):
                        original[key] = original.pop(key)
            elif len(substitute) != len(before) or not all(map(operator.is_, substitute, before)):
                items = [restored(item) for item in substitute]
                original.clear()
                original.extend(items)

    def _note(self, original: Any, substitute: Any) -> None:
        if substitute is not original:
            self._pairs[id(substitute)] = original, substitute
            for old, new in zip(_tables_of(original), _tables_of(substitute), strict=False):
                self._tables.append((old, new, dict(new) if isinstance(new, dict) else list(new)))


def _tables_of(container: Any) -> Iterator[Any]:
    if isinstance(container, dict | list | deque):
        yield container
    if hasattr(container, "__dict__"):
        yield vars(container)

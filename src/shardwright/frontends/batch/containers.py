"""The containers around a batch's tensors: naming their leaves, replacing those, and passing changes back."""

import copy
import dataclasses
import operator
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from shardwright.torch_internals import pytree


def named_leaves(value: object, name: str = "") -> dict[str, Any]:
    """The leaves by names such as `batch.input_ids`."""
    found: dict[str, Any] = {}
    map_named(found.setdefault, value, name)
    return found


def outline(value: object) -> list[Any]:
    """Equal for two values that differ only in their leaves."""
    found: list[Any] = []
    names: dict[str, Any] = {}
    map_named(names.setdefault, value, "", lambda container, _: found.append((type(container), len(names))))
    return [*found, *names]


def map_named(
    function: Callable[[str, Any], Any], value: Any, name: str = "", note: Callable[[Any, Any], None] = lambda *_: None
) -> Any:
    """Like `tree_map`, but also enters dataclasses and `UserDict`s such as `BatchEncoding`.

    A container in which nothing changes stays the same object. `note` is told of each, and of what it has become.
    """
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__")
    if (is_record or isinstance(value, UserDict)) and type(value) not in pytree.SUPPORTED_NODES:
        old = vars(value) if is_record else value.data
        new, rebuilt = map_named(function, old, name, note), value
        if new is not old:
            rebuilt = copy.copy(value)
            vars(rebuilt).update(new if is_record else {"data": new})
        note(value, rebuilt)
        return rebuilt
    children, spec = pytree.tree_flatten(value, is_leaf=lambda item: item is not value)
    if spec.is_leaf():
        return function(name, value)
    keys = [*map(str, value if isinstance(value, Mapping) else getattr(value, "_fields", ()))]
    keys = keys if len(set(keys)) == len(children) else [*map(str, range(len(children)))]
    items = [
        map_named(function, child, f"{name}.{key}" if name else key, note)
        for key, child in zip(keys, children, strict=True)
    ]
    rebuilt = value if all(map(operator.is_, items, children)) else pytree.tree_unflatten(items, spec)
    note(value, rebuilt)
    return rebuilt


_ABSENT = object()


class Substitutes:
    """Tracks the tensors that replace the caller's, and the copies of containers that hold them.

    The step stores in those copies and pops from them, and `pass_back` repeats that in the originals.
    """

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}
        """Each original and its substitute, tensor or container, by the latter's `id`."""
        self._tables: list[tuple[Any, Any, Any]] = []
        """The items or attributes of an original, those of its substitute, and what the latter were at first."""

    def map_named(self, function: Callable[[str, Any], Any], value: object, name: str) -> Any:
        """`value` with the leaves that `function` gives."""

        def substitute(name: str, leaf: object) -> Any:
            new = function(name, leaf)
            if new is not leaf and isinstance(new, torch.Tensor):
                self._pairs[id(new)] = leaf, new
            return new

        return map_named(substitute, value, name, self._note)

    def original(self, thing: object) -> Any:
        return self._pairs[id(thing)][0] if id(thing) in self._pairs else thing

    def pass_back(self, stored: Callable[[Any], Any] = lambda leaf: leaf) -> None:
        """Repeats the changes in the original containers. `stored` gives what to put there for a leaf that is new."""

        def restored(thing: object) -> Any:
            if id(thing) in self._pairs:
                return self.original(thing)
            return map_named(lambda _, leaf: self.original(leaf) if id(leaf) in self._pairs else stored(leaf), thing)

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

    def _note(self, original: object, substitute: object) -> None:
        if substitute is not original:
            self._pairs[id(substitute)] = original, substitute
            for old, new in zip(_tables_of(original), _tables_of(substitute), strict=False):
                self._tables.append((old, new, dict(new) if isinstance(new, dict) else list(new)))


def _tables_of(container: object) -> Iterator[Any]:
    if isinstance(container, dict | list | deque):
        yield container
    if hasattr(container, "__dict__"):
        yield vars(container)

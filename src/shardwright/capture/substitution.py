"""Puts other tensors and numbers into what a frame's scopes hold."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright.capture.keys import Site
from shardwright.capture.objects import map_parts, with_parts
from shardwright.capture.scopes import Contents, Scope


def swapped(contents: Contents, twins: Mapping[int, Any]) -> Contents:
    """`twins` goes by `id`. Keys are swapped too, and what lies in tuples, bound methods and weak references."""
    if not contents:
        return {}
    twin = twins.get

    def swap(value: Any) -> Any:
        return twin(id(vars(value)["original"] if hasattr(type(value), "_stands_for") else value), value)

    return {twin(id(key), key): map_parts(swap, value) for key, value in contents.items()}


def with_numbers(contents: Sequence[Contents], sites: Sequence[Site], numbers: Sequence[Any]) -> list[Contents]:
    """`sites` is the frame's `number_sites`."""
    changed = list(contents)
    for scope in {site.scope for site in sites}:
        changed[scope] = dict(changed[scope])
    for (scope, key, within), number in zip(sites, numbers, strict=False):
        changed[scope][key] = _with_item(changed[scope][key], within, number)
    return changed


def _with_item(value: Any, within: Sequence[int], item: Any) -> Any:
    if not within:
        return item
    items = list(value)
    items[within[0]] = _with_item(items[within[0]], within[1:], item)
    return with_parts(value, items)


class Substitution:
    """Other contents for some scopes, which can be put in and taken out again."""

    def __init__(self, scopes: Sequence[Scope], replace: Callable[[list[Contents]], Sequence[Contents]]) -> None:
        saved = [scope.read() for scope in scopes]
        entries = zip(scopes, saved, replace(saved), strict=True)
        self._entries = [(scope, old, new) for scope, old, new in entries if not _are_identical(old, new)]

    def __enter__(self) -> None:
        for scope, old, new in self._entries:
            _exchange(scope, old, new)

    def __exit__(self, *_: object) -> None:
        for scope, old, new in self._entries:
            _exchange(scope, new, old)


def _are_identical(old: Contents, new: Contents) -> bool:
    same_keys = len(old) == len(new) and all(map(operator.is_, old, new))
    return same_keys and all(map(operator.is_, old.values(), new.values()))


def _exchange(scope: Scope, gone: Contents, come: Contents) -> None:
    """What another thread has meanwhile put under any other key stays."""
    if scope.names is None or not scope.keyed:
        scope.write(come)
    else:
        keys = [key for key in gone | come if gone.get(key, gone) is not come.get(key, come)]
        type(scope)(scope.container, keys).write({key: come[key] for key in keys if key in come})

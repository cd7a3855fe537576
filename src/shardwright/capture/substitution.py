"""Puts other tensors and numbers into what a frame's scopes hold."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from shardwright.capture.frame import Frame
from shardwright.capture.scopes import Contents

_WRAPPERS = (tuple, weakref.ref)


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Tuples are not scopes, so one is built anew if an item of it changes."""
    if not isinstance(value, tuple):
        return function(value)
    items = [map_items(function, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def swap_tensors(contents: Contents, twins: Mapping[int, Tensor]) -> Contents:
    """`twins` goes by `id`. Keys are swapped too, and weak references, as recurrent layers keep them."""
    if not contents:
        return {}
    twin = twins.get

    def swap(value: Any) -> Any:
        if isinstance(value, weakref.ref) and id(value()) in twins:
            return weakref.ref(twins[id(value())])
        return twin(id(value), value)

    return {
        twin(id(key), key): map_items(swap, x) if isinstance(x, _WRAPPERS) else twin(id(x), x)
        for key, x in contents.items()
    }


def with_numbers(
    contents: Sequence[Contents], sites: Sequence[tuple[int, Hashable]], numbers: Sequence[Any]
) -> list[Contents]:
    """`sites` is the frame's `number_sites`."""
    by_site: dict[tuple[int, Hashable], list[Any]] = {}
    for site, number in zip(sites, numbers, strict=False):
        by_site.setdefault(site, []).append(number)
    changed = [dict(held) for held in contents]
    for (scope, key), own in by_site.items():
        if not isinstance(key, Tensor) and key in changed[scope]:
            changed[scope][key] = _filled(changed[scope][key], own)
    return changed


def _filled(value: Any, numbers: Sequence[Any]) -> Any:
    rest = iter(numbers)
    return map_items(lambda item: next(rest) if Frame.is_number(item) else item, value)

"""The leaves of a call's arguments, by names such as `batch.input_ids`."""

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils import _pytree as pytree


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(found.setdefault, value, name)
    return found


def outline(value: Any) -> list[Any]:
    """Equal for two values that differ only in their leaves."""
    found: list[Any] = []
    names: dict[str, Any] = {}
    mapped(names.setdefault, value, "", lambda container, _: found.append((type(container), len(names))))
    return [*found, *names]


def mapped(
    function: Callable[[str, Any], Any], value: Any, name: str = "", note: Callable[[Any, Any], None] = lambda *_: None
) -> Any:
    """Like `tree_map`, but also enters dataclasses and `UserDict`s such as `BatchEncoding`.

    A container in which nothing changes stays the same object. `note` is told of each, and of what it has become.
    """
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__")
    if (is_record or isinstance(value, UserDict)) and type(value) not in pytree.SUPPORTED_NODES:
        old = vars(value) if is_record else value.data
        new, rebuilt = mapped(function, old, name, note), value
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
        mapped(function, child, f"{name}.{key}" if name else key, note)
        for key, child in zip(keys, children, strict=True)
    ]
    rebuilt = value if all(map(operator.is_, items, children)) else pytree.tree_unflatten(items, spec)
    note(value, rebuilt)
    return rebuilt

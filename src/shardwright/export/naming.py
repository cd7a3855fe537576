"""Names what lies in nested arguments and results by its path, such as `batch.tokens` or `output.0`."""

import dataclasses
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.capture.pytrees import children
from shardwright.export.portable import NumberSlot


def members(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and items. None for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list | deque):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | NumberSlot):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return list(vars(value).items()) if isinstance(value, types.SimpleNamespace) else children(value)


def named_parts(name: str, value: Any, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The value itself, and all the containers and leaves within it."""
    yield name, value
    for key, item in members(value) or ():
        if id(item) not in (*within, id(value)):
            yield from named_parts(f"{name}.{key}", item, (*within, id(value)))


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    return ((path, part) for path, part in named_parts(name, value) if members(part) is None)

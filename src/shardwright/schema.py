"""Builds typed values, frozen dataclasses among them, from parsed JSON, and names the place of whatever is wrong."""

import dataclasses
import functools
import typing
from typing import Any

from shardwright.errors import Error

_LARGEST_NUMBER = 10**30
_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list"}


def typed(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind` describes it.

    Numbers must be finite and not negative. Unknown keys are ignored, and a field with a default may be absent.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if dataclasses.is_dataclass(kind):
        return _record(kind, _checked(dict, value, where), where)
    if origin is dict:
        return {
            key: typed(arguments[1], item, f"{where}[{key!r}]") for key, item in _checked(dict, value, where).items()
        }
    if origin is tuple:
        return _tuple(arguments, _checked(list, value, where), where)
    if type(None) in arguments:
        return None if value is None else typed(arguments[0], value, where)
    if kind in (int, float):
        return _number(kind, value, where)
    return _checked(kind, value, where)


def _checked(kind: type, value: Any, where: str) -> Any:
    if type(value) is not kind:
        raise Error(f"{where} is not {_NAMES.get(kind, 'an object')}")
    return value


def _number(kind: type, value: Any, where: str) -> Any:
    number = value if type(value) is int else _checked(kind, value, where)
    if not 0 <= number <= _LARGEST_NUMBER:
        raise Error(f"{where} is out of range")
    return kind(number)


def _tuple(arguments: tuple[Any, ...], items: list[Any], where: str) -> tuple[Any, ...]:
    kinds = arguments[:1] * len(items) if arguments[-1] is ... else arguments
    if len(kinds) != len(items):
        raise Error(f"{where} has {len(items)} entries, but needs {len(kinds)}")
    return tuple(typed(kinds[index], item, f"{where}[{index}]") for index, item in enumerate(items))


def _record(kind: Any, members: dict[str, Any], where: str) -> Any:
    fields = {}
    for field in dataclasses.fields(kind):
        place = f"{where}.{field.name}".removeprefix(".")
        if field.name in members:
            fields[field.name] = typed(_annotations(kind)[field.name], members[field.name], place)
        elif field.default is dataclasses.MISSING:
            raise Error(f"{place} is missing")
    return kind(**fields)


_annotations = functools.cache(typing.get_type_hints)

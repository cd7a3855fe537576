"""Converts parsed JSON to typed values with msgspec, and names the place of whatever is wrong."""

import contextlib
import dataclasses
import functools
import re
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import msgspec

from shardwright.errors import Error

_LARGEST_NUMBER = 10**30

# msgspec's messages, and what we say after the place instead.
_WORDING = {
    r"Object missing required field `(.*)`": r".\1 is missing",
    r"Expected `array` of length (\d+), got (\d+)": r" has \2 entries, but needs \1",
    r"Expected `int( \| null)?`, got .*": " is not a whole number",
    r"Expected `float( \| null)?`, got .*": " is not a number",
    r"Expected `str( \| null)?`, got .*": " is not text",
    r"Expected `bool( \| null)?`, got .*": " is not true or false",
    r"Expected `array( \| null)?`, got .*": " is not a list",
    r"Expected `object( \| null)?`, got .*": " is not an object",
    r".* out of range": " is out of range",
    r"(?s)(.*)": r": \1",
}

_field_types: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


class Mismatch(NamedTuple):
    """An error of `msgspec.convert`, which gives its parts only as text. A `path` looks like `.hosts[0].link`."""

    path: str
    problem: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        match = re.fullmatch(r"(.*) - at (?:`key` in )?`\$(.*)`", str(error), re.DOTALL)
        return cls(match[2], match[1]) if match else cls("", str(error))

    @property
    def field(self) -> str:
        """The last field on the path, without its indices."""
        return self.path.rpartition(".")[2].partition("[")[0]

    @property
    def unknown_key(self) -> str | None:
        match = re.fullmatch(r"(?:Object contains unknown field|Invalid enum value) .(.*).", self.problem, re.DOTALL)
        return match[1] if match else None

    @property
    def missing_key(self) -> str | None:
        match = re.fullmatch(r"Object missing required field `(.*)`", self.problem)
        return match[1] if match else None

    def value_in(self, document: Any) -> object:
        """The offending value."""
        for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", self.path):
            document = document[name or int(index)]
        return document


def typed(kind: Any, value: object, where: str) -> Any:
    """`value` as the annotation `kind` describes it: a dataclass, a Struct, or any other type that msgspec knows.

    Numbers must be finite and not negative, except in a field whose annotation contains `Any`. Unknown keys are
    ignored, and a field with a default may be absent. An `Error` names the place, starting from `where`.
    """
    try:
        converted = msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        path, problem = Mismatch.of(error)
        _raise_for_dict_entry(kind, value, path, where)
        wording = next(m.expand(text) for pattern, text in _WORDING.items() if (m := re.fullmatch(pattern, problem)))
        raise Error(f"{where}{path}{wording}".lstrip(".: ")) from None
    if not _contains_any(kind):
        _check_numbers(converted, where)
    return converted


def _raise_for_dict_entry(kind: Any, value: Any, path: str, where: str) -> None:
    """msgspec writes `[...]` for the key of a dict's entry. Converting the entries one by one finds the key."""
    to_dict, found, _ = path.partition("[...]")
    if found:
        with contextlib.suppress(LookupError, TypeError):  # The path to the dict does not consist of fields alone.
            for name in to_dict.split(".")[1:]:
                kind, value = _field_types(kind)[name], value[name]
            for key, item in value.items():
                typed(typing.get_args(kind)[1], item, f"{where}{to_dict}[{key!r}]")


@functools.cache
def _contains_any(kind: object) -> bool:
    return kind is Any or any(map(_contains_any, typing.get_args(kind)))


def _check_numbers(value: object, where: str) -> None:
    if isinstance(value, int | float):
        if not 0 <= value <= _LARGEST_NUMBER:
            raise Error(f"{where} is out of range".lstrip("."))
    elif isinstance(value, tuple | list | frozenset | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_numbers(item, f"{where}[{key!r}]")
    elif isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        for name, kind in _field_types(type(value)).items():
            if not _contains_any(kind):
                _check_numbers(getattr(value, name), f"{where}.{name}")

"""Typed values from parsed JSON, and the place that each error names."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec
import pytest

from shardwright.errors import Error
from shardwright.schema import typed


class Part(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    span: tuple[int, float] | None = None


@dataclass(frozen=True)
class Document:
    parts: dict[str, Part]
    extra: dict[str, Any] | None = None


def test_values_take_their_annotated_types():
    members = {"parts": {"w": {"shape": [2], "span": [0, 1]}}, "extra": {"shift": -1}, "unknown": 0}
    assert typed(Document, members, "") == Document({"w": Part((2,), (0, 1.0))}, {"shift": -1})


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ([], "parts['w'] is not an object"),
        ({}, "parts['w'].shape is missing"),
        ({"shape": "2"}, "parts['w'].shape is not a list"),
        ({"shape": [1, True]}, "parts['w'].shape[1] is not a whole number"),
        ({"shape": [-1]}, "parts['w'].shape[0] is out of range"),
        ({"shape": [], "span": [1]}, "parts['w'].span has 1 entries, but needs 2"),
        ({"shape": [], "span": [1, float("nan")]}, "parts['w'].span[1] is out of range"),
        ({"shape": [], "span": [1, 10**400]}, "parts['w'].span[1] is out of range"),
    ],
)
def test_an_error_names_the_place(part, message):
    with pytest.raises(Error, match=f"^{re.escape(message)}$"):
        typed(Document, {"parts": {"v": {"shape": []}, "w": part}}, "")

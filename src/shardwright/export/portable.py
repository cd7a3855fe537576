"""A function as plain data: what an export holds, whichever version it was stored in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwright.capture.dynamic.host_scalars import Tape
from shardwright.ir import Number, Program, Type


@dataclass(frozen=True)
class TensorSlot:
    """Stands in the result for one of the program's outputs."""

    position: int


@dataclass(frozen=True)
class NumberSlot:
    """Stands in the result for a number on the tape."""

    position: int


@dataclass(frozen=True, eq=False)
class Portable:
    """The program takes the `inputs`, `weights`, `constants` and `scalars` and, if `random`, a seed.

    It gives the `outputs`, and then its updates.
    """

    program: Program
    arguments: tuple[str, ...]
    """The names that positional arguments take."""
    inputs: Mapping[str, Type]
    weights: Mapping[str, Type]
    constants: Mapping[str, Type]
    fixed: Mapping[str, Any]
    """The plain arguments, such as flags, for which the program was captured."""
    numbers: Mapping[str, Number]
    """The tape's inputs."""
    tape: Tape
    scalars: tuple[int, ...]
    """The positions on the tape of the numbers that the program reads."""
    counters: Mapping[str, int]
    """For each number that a call changes, the position on the tape of its next value."""
    random: bool
    outputs: tuple[str, ...]
    result: Any
    """Tuples, lists and dictionaries of slots and plain values."""


def map_result(function: Callable[[Any], Any], result: Any) -> Any:
    if isinstance(result, dict):
        return {key: map_result(function, item) for key, item in result.items()}
    if isinstance(result, tuple | list):
        return type(result)(map_result(function, item) for item in result)
    return function(result)

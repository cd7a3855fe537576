"""Which of a program's inputs and outputs are state, which lives on between calls and may stay split."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Rows(NamedTuple):
    """An input of which each rank passes a part: so many rows along `dim`, in rank order."""

    dim: int
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Boundary:
    """Any other input but the `rows` arrives whole on every rank, and any other output leaves whole."""

    state: frozenset[int] = frozenset()
    """The positions of the inputs that are state."""
    created: Mapping[int, str] = field(default_factory=dict)
    """The name of each output that becomes state, by position."""
    gradients: frozenset[str] = frozenset()
    """The names of the state that is a gradient. Only that may be a partial sum between calls."""
    rows: Mapping[int, Rows] = field(default_factory=dict)
    """The inputs that arrive split, by position. A plan is made for these counts, and serves any with their sum."""


def owner_of(name: str) -> str:
    """The module that owns a tensor of state: `m` for `m.bias`, `m.bias.grad` and `sgd.state[m.bias].momentum`."""
    return (name.partition("[")[2].partition("]")[0] or name.removesuffix(".grad")).rpartition(".")[0]

"""The one problem that the solvers know: a choice for each node, at least cost, within limits on usage."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Edge:
    """Costs `costs[i, j]` when `source` takes choice `i` and `target` takes choice `j`. Repeated edges add up."""

    source: int
    target: int
    costs: Floats


@dataclass(frozen=True)
class Usage:
    """Holds `amounts[i, r]` of resource `r` from time `start` up to `stop` when `node` takes choice `i`."""

    node: int
    start: int
    stop: int
    amounts: Floats


@dataclass(frozen=True)
class Problem:
    """Pick one choice per node for the least sum of node and edge costs. An infinite cost forbids a choice.

    At every time, the usages of each resource add up to at most its entry in `limits`. Nodes with the same
    entry in `ties` have equally many choices and must take the same one.
    """

    costs: Sequence[Floats]
    edges: Sequence[Edge] = ()
    usages: Sequence[Usage] = ()
    limits: Floats = field(default_factory=lambda: np.zeros(0))
    ties: Sequence[int] | None = None


@dataclass(frozen=True)
class Solution:
    """The best choices found. No choices cost less than `lower_bound`.

    If nothing that fits was found, `feasible` is false and `choices` are those that came closest to fitting.
    """

    choices: tuple[int, ...]
    cost: float
    lower_bound: float
    feasible: bool

"""The decisions that make up a plan, for one program on one mesh."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.ir import Node, Value
from shardwright.plan.strategies import Strategy
from shardwright.sharding.placement import Placement


@dataclass(frozen=True)
class Choices:
    inputs: tuple[Placement, ...]
    strategies: Mapping[Node, Strategy]
    """For every node but the followers."""
    held: Mapping[Value, Placement]
    """Values that are converted once and kept so for all their readers. A reader that needs another placement
    converts again, and that copy lasts for one phase at most."""
    outputs: tuple[Placement, ...]

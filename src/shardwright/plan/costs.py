"""Forwards to the present names for tests/ops, which does not import them yet."""

from shardwright.plan.cost.model import CostModel
from shardwright.sharding.distributed import collective_name

Costs = CostModel
__all__ = ["Costs", "collective_name"]

"""Forwards to the present names for tests/ops, which does not import them yet."""

from shardwright.plan.cost.model import CostModel

Costs = CostModel

"""Forwards to the present names for tests/ops, which does not import them yet."""

from shardwright.sharding.strategies import Linear, enumerate_strategies, linear_choices, placements

__all__ = ["Linear", "enumerate_strategies", "linear_choices", "placements"]

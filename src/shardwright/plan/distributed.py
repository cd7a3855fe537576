"""Forwards to the present names for tests/ops, which does not import them yet."""

from shardwright.sharding.distributed import DistributedBuilder, LocalReshard, Reshard

Builder, Keep, Move = DistributedBuilder, LocalReshard, Reshard

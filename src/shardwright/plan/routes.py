"""Forwards to the present names for tests/ops, which does not import them yet."""

from shardwright.sharding.resharding import Payload, Resharder

Cargo, Routes = Payload, Resharder

"""From the distributed program to one rank's own, with local shapes and explicit collectives."""

from shardwright.partition.exchange import Exchange, Transfer
from shardwright.partition.local import partition

__all__ = ["Exchange", "Transfer", "partition"]

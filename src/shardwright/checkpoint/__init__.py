"""Saves and loads state shard by shard, whatever the plan and the number of ranks."""

from shardwright.checkpoint.full_state import save_adapter, state_dict
from shardwright.checkpoint.loading import load
from shardwright.checkpoint.saving import save

__all__ = ["load", "save", "save_adapter", "state_dict"]

"""Loading and saving with PEFT's adapters. This package imports peft, so it is itself imported only when needed."""

from shardwright.checkpoint.adapters.loading import changes_for
from shardwright.checkpoint.adapters.saving import needed_tensors, write_adapter

__all__ = ["changes_for", "needed_tensors", "write_adapter"]

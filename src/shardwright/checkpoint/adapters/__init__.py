"""Loading and saving with PEFT's adapters. This package imports peft, so it is itself imported only when needed."""

from shardwright.checkpoint.adapters.loading import plan_adapter_load
from shardwright.checkpoint.adapters.saving import needed_tensors, write_adapter

__all__ = ["needed_tensors", "plan_adapter_load", "write_adapter"]

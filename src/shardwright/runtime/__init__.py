"""Runs one rank's kernels and collectives, and keeps its shards of the state."""

from shardwright.runtime.executable import Arena, Executable
from shardwright.runtime.schedule import Schedule, schedule

__all__ = ["Arena", "Executable", "Schedule", "schedule"]

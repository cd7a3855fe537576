"""Runs one rank's schedule, and keeps that rank's shards of the state."""

from shardwright.runtime.executable import Arena, Executable

__all__ = ["Arena", "Executable"]

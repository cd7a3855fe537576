"""Turns loop nests into machine code."""

from shardwright.backends.backend import Backend, Launcher, Memory, Settings
from shardwright.backends.choice import BACKENDS, backend_for

__all__ = ["BACKENDS", "Backend", "Launcher", "Memory", "Settings", "backend_for"]

"""Turns loop nests into machine code."""

from shardwright.backends.backend import Backend, Launcher, backend_for

__all__ = ["Backend", "Launcher", "backend_for"]

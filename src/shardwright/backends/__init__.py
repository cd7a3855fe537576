"""Turns loop nests into machine code."""

from shardwright.backends.backend import Backend, BufferTable, Launcher, Settings
from shardwright.backends.selection import BACKENDS, backend_for
from shardwright.backends.tuning import Budget, Choices, tune

__all__ = ["BACKENDS", "Backend", "Budget", "BufferTable", "Choices", "Launcher", "Settings", "backend_for", "tune"]

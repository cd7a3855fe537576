"""Turns loop nests into machine code."""

from shardwright.backends.backend import Backend, Launcher, Memory, Settings
from shardwright.backends.choice import BACKENDS, backend_for
from shardwright.backends.tuning import Budget, Choices, tune

__all__ = ["BACKENDS", "Backend", "Budget", "Choices", "Launcher", "Memory", "Settings", "backend_for", "tune"]

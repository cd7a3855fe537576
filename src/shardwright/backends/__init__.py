"""Turns loop nests into machine code."""

from shardwright.backends.backend import Backend, BufferTable, Launcher, Settings
from shardwright.backends.selection import BACKENDS, backend_for
from shardwright.backends.tuning import TuningBudget, TuningResult, tune

__all__ = [
    "BACKENDS",
    "Backend",
    "BufferTable",
    "Launcher",
    "Settings",
    "TuningBudget",
    "TuningResult",
    "backend_for",
    "tune",
]

"""Shardwright: a compiler for PyTorch training steps."""

from shardwright.errors import Error

__all__ = ["Error"]

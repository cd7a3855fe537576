"""Forwards to the present names for tests/ops, which does not import them yet."""

from shardwright.ir.program import format_program

__all__ = ["format_program"]

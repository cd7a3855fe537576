"""The `shardwright` command. Each subcommand is a module with a `run`, imported only once it is chosen."""

from shardwright.command.cli import main

__all__ = ["main"]

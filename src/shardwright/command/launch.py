"""Runs a subcommand, and turns the way that it ends into a message and an exit status."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from shardwright.command.options import parser
from shardwright.errors import Error

FAILED = 1
INTERRUPTED = 128 + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        importlib.import_module(f"shardwright.command.{options.command}").run(options)
        sys.stdout.flush()
    except Error as error:
        print(f"shardwright {options.command}: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print(f"shardwright {options.command}: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # A reader such as `head` has left. Python flushes once more as it exits, and must not fail again then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    return 0

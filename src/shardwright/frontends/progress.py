"""Tells the user, on stderr, which stage a slow call is in, and then what it has come to.

Lines are held back until the call has compiled for a while, so a quick one says nothing. They are plain, and read the
same on a terminal, in a log file and between the lines of other ranks.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from contextvars import ContextVar

from shardwright.cluster import format_seconds
from shardwright.cluster.group import Group
from shardwright.plan import Plan
from shardwright.plan.report.sections import one_line
from shardwright.solve import Progress

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_BOUNDS = 5.0

_current: ContextVar[CallProgress | None] = ContextVar("progress", default=None)


class CallProgress:
    """Surrounds a call. It costs next to nothing until a stage is announced, which starts its clock."""

    def __init__(self, function: str, group: Group) -> None:
        self._function, self._group = function, group
        self._log: _Log | None = None

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        if self._log is not None:
            self._log.close()

    def log(self) -> _Log | None:
        """None if this process says nothing. Without a process group, torchrun's variable tells the rank."""
        if self._log is None and os.environ.get("SHARDWRIGHT_PROGRESS") != "0":
            is_first = self._group.rank == 0 if self._group.process_group else os.environ.get("RANK", "0") == "0"
            self._log = _Log(self._function) if is_first else None
        return self._log


class _Log:
    def __init__(self, function: str) -> None:
        self._function, self._stream, self._lock = function, sys.stderr, threading.Lock()
        self._started = self._latest = time.monotonic()
        self._text = ""
        self._held: list[str] | None = []
        """None once lines are written as they come."""
        # A stage may last for minutes, so it takes a thread to end the silence in the midst of one.
        self._timer = threading.Timer(_QUIET_SECONDS, self._release)
        self._timer.daemon = True
        with contextlib.suppress(RuntimeError):  # The process may not start threads.
            self._timer.start()

    def say(self, text: str, after: float = 0.0) -> None:
        """Does nothing if the latest line is the same, or is not yet `after` seconds old."""
        now = time.monotonic()
        if text == self._text or now - self._latest < after:
            return
        self._text, self._latest = text, now
        line = f"[shardwright {now - self._started:5.1f} s] {self._function}: {text}\n"
        if now - self._started >= _QUIET_SECONDS:
            self._release()
        with self._lock:
            if self._held is None:
                self._write(line)
            else:
                self._held.append(line)

    def close(self) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()

    def _release(self) -> None:
        with self._lock:
            held, self._held = self._held, None
            if held:
                self._write("".join(held))

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # A closed or absent stderr fails no step.
            self._stream.write(text)
            self._stream.flush()


def announce(stage: str, after: float = 0.0) -> None:
    """Says that the running call is now in this stage, such as "fusing"."""
    if (call := _current.get()) and (log := call.log()):
        log.say(stage, after)


def announce_bounds(what: str, solver: Progress) -> None:
    """Now and then in a long search, says where the solver stands."""
    found = format_seconds(solver.cost) if solver.cost < math.inf else "none yet"
    bound = format_seconds(max(solver.lower_bound, 0))
    announce(f"planning {what}: best {found}, at least {bound}", _SECONDS_BETWEEN_BOUNDS)


def announce_ready(plan: Plan | None) -> None:
    announce(f"ready. {one_line(plan.report)}" if plan else "ready")

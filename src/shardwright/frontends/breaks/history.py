"""The graph breaks that a function or a prepared loop has met, and what they cost, in a form for a person to read."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from shardwright.cluster import format_seconds
from shardwright.frontends.tally import TALLY
from shardwright.plan.report.render import as_text
from shardwright.plan.report.sections import Section, counted

_MOST_BREAKS = 1024


@dataclass
class BreakRecord:
    calls: int = 0
    programs: int = 0
    """Those that ran during the latest call."""
    seconds: float = math.inf
    """Outside programs, in the quickest call, which is one that compiled nothing."""


class BreakHistory:
    def __init__(self) -> None:
        self.records: dict[tuple[str, str], BreakRecord] = {}
        """By what runs in Python, and why."""

    @contextlib.contextmanager
    def measuring(self, name: str, reason: str) -> Iterator[None]:
        """Surrounds a call that runs in Python."""
        record = self.records.setdefault((name, reason), BreakRecord())
        if len(self.records) > _MOST_BREAKS:
            del self.records[next(iter(self.records))]
        programs, start = TALLY.programs, time.perf_counter() - TALLY.seconds
        try:
            yield
        finally:
            record.calls, record.programs = record.calls + 1, TALLY.programs - programs
            record.seconds = min(record.seconds, time.perf_counter() - TALLY.seconds - start)

    def __str__(self) -> str:
        lines = []
        for (name, reason), record in self.records.items():
            if record.calls:
                cost = f"{format_seconds(record.seconds)} outside {counted(record.programs, 'program')}"
                lines += [
                    f"{name} has run in Python {counted(record.calls, 'time')}, with {cost} a call",
                    f"  {reason}",
                ]
        return as_text(Section("Graph breaks", tuple(lines))) if lines else "No graph breaks"

"""What a prepared loop has run, and where it had to gather a large tensor, in a form for a person to read."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass

from shardwright.cluster import format_bytes, format_seconds
from shardwright.frontends.breaks.history import BreakHistory
from shardwright.frontends.deferred.tasks import TaskKind
from shardwright.frontends.deferred.wiring import Wiring
from shardwright.plan import Plan
from shardwright.plan.report.render import as_text
from shardwright.plan.report.sections import Section, Table, counted

_NAMES = {TaskKind.CALL: "forward", TaskKind.BACKWARD: "backward", TaskKind.STEP: "step"}


@dataclass
class ProgramRecord:
    plan: Plan
    contents: str
    line: str
    """The line that first needed it to run."""
    has_backward: bool
    runs: int = 0

    @staticmethod
    def of(plan: Plan, wiring: Wiring, line: str) -> ProgramRecord:
        parts = [
            "forward again, backward" if task.kind is TaskKind.BACKWARD and forward is None else _NAMES[task.kind]
            for task, forward in zip(wiring.tasks, wiring.forwards, strict=True)
            if task.kind is not TaskKind.OP
        ]
        ops = len(wiring.tasks) - len(parts)
        runs = [(part, len(list(same))) for part, same in itertools.groupby(parts)]
        words = [part if count == 1 else f"{count} x {part}" for part, count in runs] + [counted(ops, "op")] * (ops > 0)
        return ProgramRecord(plan, ", ".join(words), line, any(x.kind is TaskKind.BACKWARD for x in wiring.tasks))


class LoopHistory:
    def __init__(self) -> None:
        self.programs: dict[int, ProgramRecord] = {}
        """By the runner's number."""
        self.breaks = BreakHistory()
        self._gathers: Counter[str] = Counter()
        self._gathered_bytes: Counter[str] = Counter()

    def note_gather(self, line: str, nbytes: int) -> None:
        self._gathers[line] += 1
        self._gathered_bytes[line] += nbytes

    @property
    def main_plan(self) -> Plan | None:
        """That of the program with a backward pass, if any has one, that has run most often. The latest wins a tie."""
        records = reversed(self.programs.values())
        best = max(records, key=lambda record: (record.has_backward, record.runs), default=None)
        return best.plan if best else None

    def __str__(self) -> str:
        programs = tuple(
            (x.contents, x.line, str(x.runs), format_seconds(x.plan.step_time), format_bytes(max(x.plan.peak_memory)))
            for x in self.programs.values()
        )
        header = "Holds", "First needed at", "Runs", "Predicted time", "Predicted peak"
        sections = [Section("Programs of the loop", (), Table(header, programs, 2))]
        if self._gathers:
            rows = tuple((line, str(self._gathers[line]), format_bytes(x)) for line, x in self._gathered_bytes.items())
            title = "Large tensors that were gathered, to be read or for an op that runs eagerly"
            sections.append(Section(title, (), Table(("Line", "Times", "In all"), rows, 1)))
        return "\n\n".join(map(as_text, sections))

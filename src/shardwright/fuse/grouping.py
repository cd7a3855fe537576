"""Groups stages into kernels.

Stages share a kernel if their loops can be dealt into the same number of rows, such that no row reads what another
row writes. Elementwise chains, normalizations and siblings that read one input are all cases of that one rule.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardwright.fuse.nest import Buffer, Call
from shardwright.fuse.rows import common_rows, objection
from shardwright.fuse.stages import Stage
from shardwright.ir import Kind, Node


@dataclass(eq=False)
class Group:
    stages: list[Stage]
    rows: int
    refusals: dict["Group | Call", str] = field(default_factory=dict)

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for stage in self.stages for buffer, _ in stage.loads))

    @property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(stage.store.buffer for stage in self.stages))


class Grouper:
    """Takes stages and calls in an order that works, and keeps it working: no merge can make a cycle."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._clock = itertools.count()
        self._times: dict[Group | Call, int] = {}
        self._writers: dict[Buffer, dict[Group | Call, None]] = defaultdict(dict)
        self._readers: dict[Buffer, dict[Group | Call, None]] = defaultdict(dict)
        self._last_call = self._last_collective = -1

    def steps(self) -> list[Group | Call]:
        return sorted(self._times, key=self._times.__getitem__)

    def add_call(self, call: Call) -> None:
        self._last_call = self._enter(call, next(self._clock))
        if call.node.op.kind is Kind.COLLECTIVE:
            self._last_collective = self._last_call

    def add_stage(self, stage: Stage) -> None:
        """The stage begins as a group of its own, which merges with the makers of its inputs and then its siblings."""
        group = Group([stage], stage.rows)
        sources = self._latest_first(writer for buffer in group.reads for writer in self._writers[buffer])
        large = [buffer for buffer in group.reads if 4 * buffer.size >= stage.iterations > 1]
        siblings = [reader for buffer in large for reader in list(self._readers[buffer])[-2:]]
        siblings += list(self._writers[stage.store.buffer])[-1:]
        self._enter(group, next(self._clock))
        for other in dict.fromkeys([*sources, *self._latest_first(siblings)]):
            if isinstance(other, Group):
                group = self._merge(other, group, may_sink=other in sources)
            elif other in sources:
                group.refusals[other] = f"{_describe(other.node)} is not a loop nest"

    def _latest_first(self, steps: Iterable[Group | Call]) -> list[Group | Call]:
        return sorted(dict.fromkeys(steps), key=lambda step: -self._times[step])

    def _enter(self, step: Group | Call, time: int) -> int:
        self._times[step] = time
        for table, buffers in ((self._readers, step.reads), (self._writers, step.writes)):
            for buffer in buffers:
                table[buffer][step] = None
        return time

    def _leave(self, group: Group) -> None:
        del self._times[group]
        for table, buffers in ((self._readers, group.reads), (self._writers, group.writes)):
            for buffer in buffers:
                del table[buffer][group]

    def _merge(self, other: Group, group: Group, may_sink: bool) -> Group:
        """The group that now holds the stages of `group`."""
        first, second = sorted((other, group), key=self._times.__getitem__)
        time, rows = self._meeting_time(first, second, may_sink), 0
        # Across a library call, a value would be kept where the later phase meant to compute it again.
        phases = first.stages[-1].node.origin.phase, second.stages[0].node.origin.phase
        if phases[0] != phases[1] and self._times[first] < self._last_call:
            reason: str | None = f"it belongs to the {other.stages[-1].node.origin.phase} pass, with calls in between"
        elif time is None:
            reason = "another step has to run between the two"
        else:
            rows = common_rows(first.stages + second.stages)
            reason = objection(first.stages, second.stages, rows, self._workers)
        if reason is not None or time is None:
            group.refusals[other] = f"{_describe(other.stages[-1].node)}: {reason}"
            return group
        self._leave(first)
        self._leave(second)
        first.stages += second.stages
        first.rows = rows
        first.refusals = {s: why for s, why in (first.refusals | second.refusals).items() if s not in (first, second)}
        self._enter(first, time)
        return first

    def _meeting_time(self, first: Group, second: Group, may_sink: bool) -> int | None:
        """The second can come up to the first if its inputs are ready by then. Or else the first can come down to
        the second, if nothing in between needs it."""
        early, late = self._times[first], self._times[second]
        writers = (writer for buffer in second.reads for writer in self._writers[buffer])
        if not any(early < self._times[writer] < late for writer in writers):
            return early
        readers = (reader for buffer in first.writes for reader in self._readers[buffer])
        if may_sink and early > self._last_collective and not any(early < self._times[r] < late for r in readers):
            return late
        return None


def _describe(node: Node) -> str:
    return node.op.name + (f" at {node.origin.line}" if node.origin.line else "")

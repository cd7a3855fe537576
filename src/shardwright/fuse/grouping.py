"""Groups stages into kernels.

Stages share a kernel if their loops can be dealt into the same number of rows, such that no row reads what another
row writes. Elementwise chains, normalizations and siblings that read one input are all cases of that one rule.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shardwright.fuse.nest import Buffer, Call
from shardwright.fuse.stages import Stage
from shardwright.ir import Index, Kind

_MOST_STAGES = 24
_SMALL = 1 << 13
"""Iterations below which a stage needs no threads."""
_FEWEST_ROWS = 4


@dataclass(eq=False)
class Group:
    stages: list[Stage] = field(default_factory=list)
    rows: int = 0


def _local_rows(stage: Stage, buffer: Buffer, address: Index) -> int:
    """The most rows for which each row of the stage stays within the same row of the buffer."""
    rows, width, reach = 1, buffer.size, address.largest
    for loop in stage.loops:
        if address.coefficient(loop) * loop.size != width:
            break
        width //= loop.size
        reach -= (loop.size - 1) * width
        if reach >= width:
            break
        rows *= loop.size
    return rows


def _can_deal(stage: Stage, rows: int) -> bool:
    """Whether `rows` is some leading loops and a divisor of the next."""
    for loop in stage.loops:
        if loop.size % rows == 0:
            return True
        if rows % loop.size:
            return False
        rows //= loop.size
    return rows == 1


def _common_rows(stages: Sequence[Stage]) -> int:
    written = {stage.store.buffer for stage in stages}
    loads = [(stage, buffer, address) for stage in stages for buffer, address in stage.loads if buffer in written]
    shared = {buffer for _, buffer, _ in loads}
    stores = [(stage, stage.store.buffer, stage.store.address) for stage in stages if stage.store.buffer in shared]
    most = math.gcd(*(stage.rows for stage in stages), *itertools.starmap(_local_rows, loads + stores))
    small = [divisor for divisor in range(1, math.isqrt(most) + 1) if most % divisor == 0]
    divisors = [most // divisor for divisor in small] + small[::-1]
    return next(rows for rows in divisors if all(_can_deal(stage, rows) for stage in stages))


class Grouper:
    """Takes stages and calls in an order that works, and keeps it working: no merge can make a cycle."""

    def __init__(self) -> None:
        self._clock = itertools.count()
        self._times: dict[Group | Call, int] = {}
        self._writers: dict[Buffer, list[Group | Call]] = defaultdict(list)
        self._readers: dict[Buffer, list[Group | Call]] = defaultdict(list)
        self._last_collective = -1

    def steps(self) -> list[Group | Call]:
        return sorted(self._times, key=self._times.__getitem__)

    def add_call(self, call: Call) -> None:
        self._times[call] = next(self._clock)
        if call.node.op.kind is Kind.COLLECTIVE:
            self._last_collective = self._times[call]
        self._note(call, call.reads, call.writes)

    def add_stage(self, stage: Stage) -> None:
        reads = list(dict.fromkeys(buffer for buffer, _ in stage.loads))
        sources = [writer for buffer in reads for writer in self._writers[buffer]]
        ready = max((self._times[source] for source in sources), default=-1)
        for group in dict.fromkeys(self._candidates(stage, reads, sources)):
            # The stage can join a group where that stands, if its inputs are ready by then. Or else the group can
            # come down to the stage, if nothing in between needs it.
            in_time = ready <= self._times[group]
            if in_time or (group in sources and self._can_sink(group)):
                rows = self._rows_with(group, stage)
                if rows:
                    self._times[group] = self._times[group] if in_time else next(self._clock)
                    break
        else:
            group, rows = Group(), stage.rows
            self._times[group] = next(self._clock)
        group.stages.append(stage)
        group.rows = rows
        self._note(group, reads, [stage.store.buffer])

    def _note(self, step: Group | Call, reads: Iterable[Buffer], writes: Iterable[Buffer]) -> None:
        for table, buffers in ((self._readers, reads), (self._writers, writes)):
            for buffer in buffers:
                if step not in table[buffer][-1:]:
                    table[buffer].append(step)

    def _candidates(self, stage: Stage, reads: Sequence[Buffer], sources: Sequence[Group | Call]) -> Iterator[Group]:
        """The producers of the stage's inputs, latest first, and then its siblings.

        Only groups of the stage's own phase count, or a value would be kept where it was to be computed again.
        """
        large = [buffer for buffer in reads if 4 * buffer.size >= stage.iterations > 1]
        siblings = self._writers[stage.store.buffer][-1:] + [r for buffer in large for r in self._readers[buffer][-2:]]
        for steps in (sources, siblings):
            for step in sorted(steps, key=lambda step: -self._times[step]):
                if isinstance(step, Group) and step.stages[-1].node.origin.phase == stage.node.origin.phase:
                    yield step

    def _can_sink(self, group: Group) -> bool:
        readers = (reader for stage in group.stages for reader in self._readers[stage.store.buffer])
        return self._times[group] > self._last_collective and all(reader is group for reader in readers)

    def _rows_with(self, group: Group, stage: Stage) -> int:
        """The rows of the group with the stage added, or 0 if the two are better left apart."""
        stages = [*group.stages, stage]
        if len(stages) > _MOST_STAGES:
            return 0
        rows = _common_rows(stages)
        starved = any(s.iterations > _SMALL and rows < min(s.rows, _FEWEST_ROWS) for s in stages)
        # A row that is a single element is vectorised across rows, which takes all stages to be of that kind.
        flat = [len(s.loops) == 1 and s.iterations > _SMALL and s.iterations < 8 * rows for s in stages]
        scalar = any(flat) and not all(s.iterations == rows and len(s.loops) == 1 for s in stages)
        return 0 if starved or (scalar and max(s.iterations for s in stages) < 8 * rows) else rows

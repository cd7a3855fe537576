"""How the tasks of one run feed each other, in a form that is cheap to build, to compare and to send to other ranks."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwright.frontends.agreement import checksum
from shardwright.frontends.deferred.tasks import Future, Home, Task, facts_of
from shardwright.ir import Phase, State

Wire = int
"""Numbers the tasks' outputs in order, from zero. The input at position `n` is `~n`."""
Kept = Mapping[Wire, State | None]
"""The values that outlast a run. One with a `State` stays sharded."""


class _Outline(NamedTuple):
    """What the linked program depends on, of one task."""

    program: str
    phase: Phase | None
    operands: tuple[Wire | None, ...]
    entering: tuple[str | None, ...]
    """The names of the inputs that this task is the first to read. A whole one has none."""
    forward: int | None


class Wiring:
    def __init__(self, tasks: Sequence[Task]) -> None:
        """A whole tensor is an input of its own for each reader, since another rank may have been given copies."""
        self.tasks, self.inputs, self.made = tasks, list[Future](), list[Future]()
        self.wires: dict[Future, Wire] = {}
        self.operands: list[tuple[Wire | None, ...]] = []
        self.outlines: list[_Outline] = []
        positions = {task: position for position, task in enumerate(tasks)}
        self.forwards = [positions.get(task.forward) if task.forward else None for task in tasks]
        """For a backward pass, the position of its call, if that is among the tasks."""
        for task, forward in zip(tasks, self.forwards, strict=True):
            first = len(self.inputs)
            self.operands.append(tuple([None if x is None else self._wire(x) for x in task.inputs]))
            program, entering = facts_of(task.captured).identity, _names(self.inputs[first:])
            self.outlines.append(_Outline(program, task.phase, self.operands[-1], entering, forward))
            self.wires.update(zip(task.outputs, range(len(self.made), 1 << 62), strict=False))
            self.made += task.outputs
        self.homes: dict[Home, Future] = {home: future for task in tasks for home, future in task.writes}
        """The last value that is written to each."""
        self.updates = {self.wires[x]: ~self._wire(home.stored) for home, x in self.homes.items() if home.stored}
        self.created = {self.wires[x]: home.state for home, x in self.homes.items() if home.stored is None}
        self._first_idle = len(self.inputs)

    def _wire(self, future: Future) -> Wire:
        if (wire := self.wires.get(future)) is None:
            wire = ~len(self.inputs)
            self.inputs.append(future)
            if future.state is not None:
                self.wires[future] = wire
        return wire

    def add_idle(self, state: Iterable[Future]) -> None:
        """State that no task reads takes memory all the same, which a plan has to know."""
        for future in state:
            self._wire(future)

    def future_at(self, wire: Wire) -> Future:
        return self.made[wire] if wire >= 0 else self.inputs[~wire]

    def key(self, kept: Kept) -> Hashable:
        """Equal for runs that one program serves, as far as their sizes allow."""
        ends = tuple(self.updates.items()), tuple(self.created.items()), tuple(sorted(kept.items()))
        devices = tuple([x.device for x in self.inputs])
        return tuple(self.outlines), _names(self.inputs[self._first_idle :]), devices, ends

    def digests(self) -> list[tuple[int, int]]:
        """For each task, a checksum of what it computes, and one of the whole tensors and numbers that it is given."""
        found = []
        for task, outline in zip(self.tasks, self.outlines, strict=True):
            tensors = [checksum(x.tensor) for x in task.inputs if x and x.tensor is not None and x.state is None]
            found.append((crc(outline), crc((tensors, [task.numbers[n] for n in task.captured.numbers]))))
        return found


def _names(futures: Sequence[Future]) -> tuple[str | None, ...]:
    return tuple([x.state.name if x.state else None for x in futures])


def crc(thing: object) -> int:
    return zlib.crc32(repr(thing).encode())

"""Gives every buffer its memory: an input's, an output's, or a place in one arena that is planned ahead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shardwright.fuse import Buffer, Call, Fused, Kernel, Window
from shardwright.ir import Strides, verified
from shardwright.ir.index import dense_strides
from shardwright.runtime.messages import Round, round_for
from shardwright.sharding.distributed import Wait
from shardwright.sharding.partition import Exchange


@dataclass(frozen=True, eq=False)
class Copy:
    source: Window
    target: Window

    @property
    def reads(self) -> list[Buffer]:
        return [self.source.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.target.buffer]


@dataclass(frozen=True, eq=False)
class CollectiveAction:
    """The start of a round of messages, or its end. Both touch all of its memory."""

    call: Call
    round: Round
    staging: Window
    starts: bool

    @property
    def reads(self) -> list[Buffer]:
        return self.call.reads

    @property
    def writes(self) -> list[Buffer]:
        return [*self.call.writes, self.staging.buffer]


Action = Kernel | Call | Copy | CollectiveAction


@dataclass(frozen=True)
class Schedule:
    """The caller provides the `external` tensors: the inputs, and then the outputs that are not updates."""

    actions: tuple[Action, ...]
    external: tuple[Window, ...]
    homes: Mapping[Buffer, int]
    """The external tensor in whose memory a buffer lies."""
    offsets: Mapping[Buffer, int]
    """Where in the arena any other buffer lies."""
    lives: Mapping[Buffer, tuple[int, int]]
    """The first and the last action that touch each buffer of the arena."""
    arena_bytes: int
    first_overwrite: int
    """No action before this one changes an input."""

    @property
    def peak_bytes(self) -> int:
        """Includes the results that a library makes in its own memory, before they are copied into the arena."""
        calls = [action for action in self.actions if isinstance(action, Call) and action.node.op.allocates]
        loose = max((sum(buffer.nbytes for buffer in call.writes) for call in calls), default=0)
        return sum(window.buffer.nbytes for window in self.external) + self.arena_bytes + loose

    def verify(self) -> None:
        """Raises `ValueError` unless all that is touched has memory, and all that is read has been written."""
        written = set(self.homes)
        for position, action in enumerate(self.actions):
            # A library call can be handed a constant, but a kernel takes only addresses.
            needed = {x for x in action.reads + action.writes if x.constant is None or isinstance(action, Kernel)}
            if any(buffer not in self.homes and buffer not in self.offsets for buffer in needed):
                raise ValueError(f"action {position} touches a buffer that has no memory")
            written.update(action.writes if isinstance(action, Kernel) else ())
            if any(buffer.size and buffer in needed and buffer not in written for buffer in action.reads):
                raise ValueError(f"action {position} reads a buffer that nothing has written")
            written.update(action.writes)


@verified(Schedule.verify)
def schedule(
    fused: Fused, updates: Mapping[int, int], output_strides: Sequence[Strides], through_host: bool = False
) -> Schedule:
    actions = _with_rounds(fused, through_host)
    external = list(fused.inputs)
    homes = {window.buffer: position for position, window in enumerate(external)}
    first_write: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    last_read: dict[Buffer, int] = {}
    for time, action in enumerate(actions):
        last_read.update(dict.fromkeys(action.reads, time))
        for buffer in action.writes if not (isinstance(action, Call) and action.node.op.passes_through) else ():
            first_write.setdefault(buffer, time)
            last_write[buffer] = time
    checked = max((t for t, a in enumerate(actions) if isinstance(a, Call) and a.node.op.may_raise), default=-1)
    overwritten = {fused.inputs[target].buffer for target in updates.values()}
    after: dict[int, list[Copy]] = {}
    for position, source in enumerate(fused.outputs):
        if position in updates:
            home = updates[position]
        else:
            home = len(external)
            external.append(Window.fresh(source.shape, output_strides[position], source.buffer.dtype))
        target = external[home]
        homes[target.buffer] = home
        if source == target or not all(source.shape):
            continue
        if source.buffer in overwritten:  # An input's old value is an output: it is saved before anything runs.
            saved = Window.fresh(source.shape, dense_strides(source.shape), source.buffer.dtype)
            after.setdefault(-2, []).append(Copy(source, saved))
            source = saved
        # An input may be overwritten once it has been read for the last time, and every check has passed.
        free = max(last_read.get(target.buffer, -1), checked) if position in updates else -1
        start = first_write.get(source.buffer)
        if (
            start is not None
            and source.buffer not in homes
            and source.fills(target.strides)
            and target.fills(target.strides)
        ):
            writer = actions[start]
            if free < start or (
                free == start and isinstance(writer, Kernel) and writer.can_overwrite(target.buffer, source.buffer)
            ):
                homes[source.buffer] = home
                continue
        after.setdefault(max(free, last_write.get(source.buffer, -1)), []).append(Copy(source, target))
    ordered: list[Action] = [*after.get(-2, ()), *after.get(-1, ())]
    for time, action in enumerate(actions):
        ordered += [action, *after.get(time, ())]
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, action in enumerate(ordered):
        for buffer in action.reads + action.writes:
            if buffer not in homes and buffer.constant is None:
                lives[buffer] = lives.get(buffer, (time, time))[0], time
    offsets, size = pack(lives, {time: action for time, action in enumerate(ordered) if isinstance(action, Kernel)})
    inputs = set(updates.values())
    overwrites = (t for t, a in enumerate(ordered) if any(homes.get(b) in inputs for b in a.writes) and t > checked)
    return Schedule(tuple(ordered), tuple(external), homes, offsets, lives, size, next(overwrites, len(ordered)))


def _with_rounds(fused: Fused, through_host: bool) -> list[Action]:
    actions: list[Action] = []
    started: dict[Buffer, CollectiveAction] = {}
    for step in fused.steps:
        if isinstance(step, Call) and isinstance(step.node.op, Exchange):
            round_ = round_for(step.node.op, step.operands, step.results, through_host)
            start = CollectiveAction(step, round_, Window.fresh((round_.staging_bytes,), (1,), torch.uint8), True)
            started[step.results[0].buffer] = start
            actions.append(start)
        elif isinstance(step, Call) and isinstance(step.node.op, Wait):
            start = started.pop(step.operands[0].buffer)
            actions.append(CollectiveAction(start.call, start.round, start.staging, False))
        else:
            actions.append(step)
    return actions


ALIGNMENT = 64

Lives = Mapping[Buffer, tuple[int, int]]


def pack(lives: Lives, kernels: Mapping[int, Kernel]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. A kernel writes over a buffer that dies in it, where that is safe."""
    owners = {buffer: buffer for buffer in lives}
    spans = dict(lives)
    for time, kernel in kernels.items():
        dying = [old for old in kernel.reads if old in lives and lives[old][0] < time == lives[old][1]]
        for new in (buffer for buffer in kernel.writes if buffer in lives and lives[buffer][0] == time):
            alike = (old for old in dying if (old.size, old.dtype) == (new.size, new.dtype))
            old = next((old for old in alike if kernel.can_overwrite(old, new)), None)
            if old is not None:
                dying.remove(old)
                owner = owners[new] = owners[old]
                spans[owner] = spans[owner][0], spans.pop(new)[1]
    offsets, size = _place(spans)
    return {buffer: offsets[owner] for buffer, owner in owners.items()}, size


def _place(lives: Lives) -> tuple[dict[Buffer, int], int]:
    """Places the largest buffers first, each in the lowest gap among those that are live at the same time."""
    buffers = sorted(lives, key=lambda buffer: -buffer.nbytes)
    first, last = np.array([lives[buffer] for buffer in buffers], dtype=np.int64).reshape(-1, 2).T
    low, high = np.zeros(len(buffers), dtype=np.int64), np.zeros(len(buffers), dtype=np.int64)
    for number, buffer in enumerate(buffers):
        size = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        rivals = np.flatnonzero((first[:number] <= last[number]) & (last[:number] >= first[number]))
        rivals = rivals[np.argsort(low[rivals], kind="stable")]
        floors = np.concatenate([[0], np.maximum.accumulate(high[rivals])])
        low[number] = floors[np.argmax(np.append(low[rivals] - floors[:-1] >= size, True))]
        high[number] = low[number] + size
    return dict(zip(buffers, low.tolist(), strict=True)), int(high.max(initial=0))

"""Buffer assignment: gives every buffer the memory of an input, of an output, or a place in one arena."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from shardwright.fuse import Buffer, FusedProgram, Kernel, LibraryCall, StridedView
from shardwright.ir import Strides, verified
from shardwright.ir.index import dense_strides
from shardwright.ops.checks import CheckStatus
from shardwright.schedule.actions import Action, ActionEffect, CollectiveAction, Copy, Download, Schedule, Synchronize
from shardwright.schedule.messages import aligned, plan_round
from shardwright.sharding.distributed import Wait
from shardwright.sharding.partition import Exchange

LiveRanges = Mapping[Buffer, tuple[int, int]]


@verified(Schedule.verify)
def schedule(
    fused: FusedProgram,
    updates: Mapping[int, int],
    output_strides: Sequence[Strides],
    through_host: bool = False,
    to_host: Collection[int] = (),
) -> Schedule:
    """The fused steps keep their order. `updates` is the program's, and `through_host` is for every `Round`.

    The outputs at the positions `to_host` are downloaded from the GPU as soon as they are complete.
    """
    actions, external, aliases = _place_outputs(_with_rounds(fused, through_host), fused, updates, output_strides)
    updated = set(updates.values())

    def writes_state(action: Action) -> bool:
        return any(aliases.get(buffer) in updated for buffer in _changed_by(action))

    actions = _with_downloads(actions, [external[len(fused.inputs) + n] for n in to_host], aliases, writes_state)
    effects: dict[int, ActionEffect] = {}
    live_ranges: dict[Buffer, tuple[int, int]] = {}
    for time, action in enumerate(actions):
        if _is_check(action):
            effects[time] = ActionEffect.CHECK
        elif writes_state(action):
            effects[time] = ActionEffect.STATE_WRITE
        for buffer in action.reads + action.writes:
            if buffer not in aliases and buffer.constant is None:
                live_ranges[buffer] = live_ranges.get(buffer, (time, time))[0], time
    offsets, size = _pack_arena(live_ranges, actions)
    return Schedule(tuple(actions), effects, tuple(external), aliases, offsets, live_ranges, size)


def _is_check(action: Action) -> bool:
    if isinstance(action, Synchronize):
        return any(download.status for download in action.downloads)
    return isinstance(action, LibraryCall) and action.node.op.may_raise


def _changed_by(action: Action) -> list[Buffer]:
    return [] if isinstance(action, LibraryCall) and action.node.op.passes_through else action.writes


def _with_rounds(fused: FusedProgram, through_host: bool) -> list[Action]:
    actions: list[Action] = []
    started: dict[Buffer, CollectiveAction] = {}
    for step in fused.steps:
        if isinstance(step, LibraryCall) and isinstance(step.node.op, Exchange):
            round_ = plan_round(step.node.op, step.operands, step.results, through_host)
            staging = StridedView.fresh((0 if through_host else round_.staging_bytes,), (1,), torch.uint8)
            start = started[step.results[0].buffer] = CollectiveAction(step, round_, staging, starts=True)
            actions.append(start)
        elif isinstance(step, LibraryCall) and isinstance(step.node.op, Wait):
            actions.append(replace(started.pop(step.operands[0].buffer), starts=False))
        else:
            actions.append(step)
    return actions


def _with_downloads(
    actions: Sequence[Action],
    outputs: Sequence[StridedView],
    aliases: Mapping[Buffer, int],
    writes_state: Callable[[Action], bool],
) -> list[Action]:
    """Downloads start early, and the host waits as late as it can: before an action that a failed check must prevent.

    By then it has queued the work in between, so the GPU is not idle, and one wait usually serves for all downloads.
    """
    complete = {aliases.get(buffer): time for time, action in enumerate(actions) for buffer in action.writes}
    after: dict[int, list[Download]] = defaultdict(list)
    for output in outputs:
        after[complete.get(aliases[output.buffer], len(actions) - 1)].append(Download(output))
    ordered: list[Action] = []
    pending: list[Download] = []
    for time, action in enumerate(actions):
        op = action.node.op if isinstance(action, LibraryCall) else None
        if isinstance(action, LibraryCall) and isinstance(op, CheckStatus):
            after[time].insert(0, Download(action.operands[0], op))
        else:
            if any(download.status for download in pending) and (writes_state(action) or (op and op.effectful)):
                ordered.append(Synchronize(tuple(pending)))
                pending = []
            ordered.append(action)
        ordered += after[time]
        pending += after[time]
    return [*ordered, Synchronize(tuple(pending))] if pending else ordered


def _place_outputs(
    actions: Sequence[Action], fused: FusedProgram, updates: Mapping[int, int], output_strides: Sequence[Strides]
) -> tuple[list[Action], list[StridedView], dict[Buffer, int]]:
    """Has each output computed straight into its external tensor where that is safe, and copied there otherwise.

    Returns the actions with those copies, the external tensors, and the buffers that alias them.
    """
    external = list(fused.inputs)
    aliases = {window.buffer: position for position, window in enumerate(external)}
    last_read = {buffer: time for time, action in enumerate(actions) for buffer in action.reads}
    writes = [(buffer, time) for time, action in enumerate(actions) for buffer in _changed_by(action)]
    first_write, last_write = dict(reversed(writes)), dict(writes)
    last_check = max((time for time, action in enumerate(actions) if _is_check(action)), default=-1)
    overwritten = {fused.inputs[target].buffer for target in updates.values()}
    ordered: list[Action] = []
    copies_after: dict[int, list[Copy]] = defaultdict(list)
    for position, source in enumerate(fused.outputs):
        slot = updates.get(position, len(external))
        if position not in updates:
            external.append(StridedView.fresh(source.shape, output_strides[position], source.buffer.dtype))
        target = external[slot]
        aliases[target.buffer] = slot
        if source == target or not all(source.shape):
            continue
        if source.buffer in overwritten:  # An input's old value is an output, so it is saved before anything runs.
            saved = StridedView.fresh(source.shape, dense_strides(source.shape), source.buffer.dtype)
            ordered.append(Copy(source, saved))
            source = saved
        # An input may be overwritten once it has been read for the last time, and every check has passed.
        free = max(last_read.get(target.buffer, -1), last_check) if position in updates else -1
        start = first_write.get(source.buffer) if source.buffer not in aliases else None
        if start is not None and source.fills(target.strides) and target.fills(target.strides):
            writer = actions[start]
            if free < start or (
                free == start and isinstance(writer, Kernel) and writer.can_overwrite(target.buffer, source.buffer)
            ):
                aliases[source.buffer] = slot
                continue
        copies_after[max(free, last_write.get(source.buffer, -1))].append(Copy(source, target))
    ordered += copies_after[-1]
    for time, action in enumerate(actions):
        ordered += [action, *copies_after[time]]
    return ordered, external, aliases


def _pack_arena(ranges: LiveRanges, actions: Sequence[Action]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. A kernel writes over a buffer that dies in it, where that is safe."""
    owners = {buffer: buffer for buffer in ranges}
    merged = dict(ranges)
    for time, kernel in enumerate(actions):
        if not isinstance(kernel, Kernel):
            continue
        dying = [old for old in kernel.reads if old in ranges and ranges[old][0] < time == ranges[old][1]]
        for new in (buffer for buffer in kernel.writes if buffer in ranges and ranges[buffer][0] == time):
            same_size = (old for old in dying if (old.size, old.dtype) == (new.size, new.dtype))
            old = next((old for old in same_size if kernel.can_overwrite(old, new)), None)
            if old is not None:
                dying.remove(old)
                owner = owners[new] = owners[old]
                merged[owner] = merged[owner][0], merged.pop(new)[1]
    offsets, size = _first_fit(merged)
    return {buffer: offsets[owner] for buffer, owner in owners.items()}, size


def _first_fit(ranges: LiveRanges) -> tuple[dict[Buffer, int], int]:
    """Places the largest buffers first, each in the lowest gap among those that are live at the same time."""
    buffers = sorted(ranges, key=lambda buffer: -buffer.nbytes)
    first, last = np.array([ranges[buffer] for buffer in buffers], dtype=np.int64).reshape(-1, 2).T
    low, high = np.zeros(len(buffers), dtype=np.int64), np.zeros(len(buffers), dtype=np.int64)
    for number, buffer in enumerate(buffers):
        size = aligned(buffer.nbytes)
        live = np.flatnonzero((first[:number] <= last[number]) & (last[:number] >= first[number]))
        live = live[np.argsort(low[live], kind="stable")]
        floors = np.concatenate([[0], np.maximum.accumulate(high[live])])
        low[number] = floors[np.argmax(np.append(low[live] - floors[:-1] >= size, True))]
        high[number] = low[number] + size
    return dict(zip(buffers, low.tolist(), strict=True)), int(high.max(initial=0))

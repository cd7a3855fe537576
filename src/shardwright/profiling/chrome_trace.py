"""Writes steps as a Chrome trace: a track for each rank as it ran, and one as its plan predicts."""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwright.cluster.group import WORLD
from shardwright.files import replace_file
from shardwright.frontends.entry import CacheEntry
from shardwright.fuse import Kernel
from shardwright.ir import Kind, Origin
from shardwright.plan.cost.estimate import estimate
from shardwright.plan.cost.model import CostModel
from shardwright.plan.plan import carry_out
from shardwright.profiling.timer import StepTimer
from shardwright.schedule.buffers import Action, CollectiveAction, Copy
from shardwright.schedule.printer import action_labels
from shardwright.sharding.distributed import Wait

Span = tuple[str, str, float, float]
"""A name, a category, and the seconds from the start of a step to its start and its end."""


class ChromeTrace:
    """Hosts' clocks differ, so every rank's steps are drawn from where rank 0's begin. They do begin together."""

    def __init__(self) -> None:
        self._steps: list[tuple[CacheEntry, StepTimer, float]] = []

    def stopwatch(self, entry: CacheEntry) -> StepTimer:
        actions = entry.local.schedule.actions if entry.local else ()
        self._steps.append((entry, StepTimer(entry.target.device, range(len(actions))), time.perf_counter()))
        return self._steps[-1][1]

    def write(self, path: Path) -> None:
        """Collective if any step was split. Rank 0 writes."""
        predictions = {entry: list(_predicted(entry)) for entry in {entry for entry, _, _ in self._steps}}
        own = [(start, list(_measured(entry, watch)), predictions[entry]) for entry, watch, start in self._steps]
        if not any(entry.target.plan for entry, _, _ in self._steps) or WORLD.size == 1:
            _save(path, [own])
            return
        everyone = WORLD.all_gather(own)
        WORLD.run(lambda: _save(path, everyone) if WORLD.rank == 0 else None)


def _measured(entry: CacheEntry, stopwatch: StepTimer) -> Iterator[Span]:
    if entry.local is not None:
        schedule = entry.local.schedule
        labels, times = action_labels(schedule, entry.local.choices.routes), itertools.pairwise(stopwatch.moments())
        for action, label, (start, stop) in zip(schedule.actions, labels, times, strict=False):
            origin = _origin(action)
            category = "communication" if isinstance(action, CollectiveAction) else origin.phase.value
            yield f"{label} {origin.module}".rstrip(), category, start, stop


def _origin(action: Action) -> Origin:
    if isinstance(action, Copy):
        return Origin()
    if isinstance(action, Kernel):
        return action.nodes[-1].origin
    return (action.call if isinstance(action, CollectiveAction) else action).node.origin


def _predicted(entry: CacheEntry) -> Iterator[Span]:
    """Ops that are likely to share a kernel are one span."""
    plan, captured = entry.target.plan, entry.captured
    if plan is None or entry.local is None:
        return
    distributed = carry_out(plan, captured.program, captured.boundary, entry.target.broadcast_replicas)
    predicted = estimate(distributed, CostModel(plan.cluster, plan.mesh))
    ends = predicted.finish[:, predicted.columns[plan.mesh.ranks.index(entry.target.rank)]].tolist()
    spans = []
    for node, start, stop in zip(distributed.program.nodes, [0.0, *ends], ends, strict=False):
        if node.op.kind is Kind.COLLECTIVE:
            name, category = "wait" if isinstance(node.op, Wait) else "start", "communication"
        else:
            name, category = node.op.name if node.op.kind is Kind.LIBRARY else "kernel", node.origin.phase.value
        spans += [(f"{name} {node.origin.module}".rstrip(), category, start, stop)] if stop > start else []
    for (name, category), run in itertools.groupby(spans, key=lambda span: span[:2]):
        alike = list(run)
        yield name, category, alike[0][2], alike[-1][3]


def _save(path: Path, everyone: list[list[tuple[float, list[Span], list[Span]]]]) -> None:
    events: list[dict[str, Any]] = []
    starts = [start - everyone[0][0][0] for start, _, _ in everyone[0]]
    for process, title in enumerate(("measured", "predicted")):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        for rank, steps in enumerate(everyone):
            track = {"pid": process, "tid": rank}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": f"rank {rank}"}} | track)
            for offset, (_, *spans) in zip(starts, steps, strict=True):
                for name, category, start, stop in spans[process]:
                    times = {"ts": round((offset + start) * 1e6, 3), "dur": round((stop - start) * 1e6, 3)}
                    events.append({"ph": "X", "name": name, "cat": category} | times | track)
    replace_file(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), "trace", _is_trace)


def _is_trace(path: Path) -> bool:
    opening = b'{"traceEvents": [{"ph": "M", "name": "process_name"'
    with path.open("rb") as file:
        return file.read(len(opening)) == opening

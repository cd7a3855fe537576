"""Order and memory: what is live when, what is overwritten, and how it is shown."""

import dataclasses
import io
import itertools
import pickle
import types

import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from benchmarks.workloads import train_step
from shardwright.ir import Op
from shardwright.schedule.actions import ActionEffect, CollectiveAction
from shardwright.schedule.printer import format_schedule
from shardwright.sharding.partition import Exchange
from tests.fuse.compare import actions, random, same_as_eager
from tests.oracle import cluster

WIDTH = 128


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6))

    def forward(self, x, labels):
        for layer in self.layers:
            x = layer(x).tanh()
        return {"loss": F.cross_entropy(x, labels)}


@pytest.fixture
def training():
    model = Stack()
    return model, torch.optim.AdamW(model.parameters()), {"x": torch.randn(4, WIDTH), "labels": torch.arange(4)}


def test_a_kernel_overwrites_what_dies_in_it():
    lowered = same_as_eager(lambda x, w: (x @ w).tanh() @ w, random(64, 32), random(32, 32))
    assert lowered._local.schedule.arena_bytes == 64 * 32 * 8


def test_it_spares_what_it_reads_elsewhere():
    lowered = same_as_eager(lambda x: ((y := x @ x) + y.T) @ x, random(32, 32))
    assert lowered._local.schedule.arena_bytes == 2 * 32 * 32 * 8


def test_each_gradient_is_consumed_before_the_next_is_made(training):
    lowered = sw.jit(train_step).lower(*training)
    assert lowered._local.schedule.arena_bytes < 2 * WIDTH * WIDTH * 4
    assert "copy" not in actions(lowered)


def test_buffers_that_are_live_together_do_not_overlap(training):
    schedule = sw.jit(train_step).lower(*training)._local.schedule
    for first, second in itertools.permutations(schedule.live_ranges, 2):
        (born, dies), (start, stop) = schedule.live_ranges[first], schedule.live_ranges[second]
        if born <= start <= dies and 0 <= schedule.offsets[second] - schedule.offsets[first] < first.nbytes:
            assert start == dies and schedule.actions[start].can_overwrite(first, second)
        assert stop < len(schedule.actions)


def test_a_steady_step_allocates_next_to_nothing(training):
    step = sw.jit(train_step)
    for _ in range(2):
        step(*training)
    with torch.profiler.profile(profile_memory=True) as profile:
        step(*training)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 1024


def test_a_failed_check_leaves_the_state_alone():
    def update(weight, gradient, table, picks):
        weight -= gradient @ gradient
        return table[picks]

    weight = random(8, 8)
    before = weight.clone()
    with pytest.raises(IndexError):
        sw.jit(update)(weight, random(8, 8), random(4), torch.tensor([1, 4]))
    assert torch.equal(weight, before)


def test_the_schedule_declares_its_checks_and_puts_them_before_its_writes_to_state(training):
    schedule = sw.jit(train_step).lower(*training)._local.schedule
    effects = [effect for _, effect in sorted(schedule.effects.items())]
    assert [effect for effect, _ in itertools.groupby(effects)] == [ActionEffect.CHECK, ActionEffect.STATE_WRITE]
    late_check = {**schedule.effects, len(schedule.actions) - 1: ActionEffect.CHECK}
    with pytest.raises(ValueError, match="is a check, but state has been written"):
        dataclasses.replace(schedule, effects=late_check).verify()


def test_a_schedule_is_pure_data_that_survives_pickling(training):
    """The primitive ops are the compiler's vocabulary, and are stored by reference."""
    ops, file = [], io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing):
            assert not isinstance(thing, torch.Tensor | torch.distributed.ProcessGroup | types.MethodType)
            if isinstance(thing, Op) and not isinstance(thing, Exchange):
                ops.append(thing)
                return len(ops) - 1
            return None

    class Unpickler(pickle.Unpickler):
        persistent_load = ops.__getitem__

    def rounds(schedule):
        return [action.round for action in schedule.actions if isinstance(action, CollectiveAction)]

    schedule = sw.parallelize(train_step, cluster=cluster([2, 1])).lower(*training)._local.schedule
    Pickler(file).dump(schedule)
    restored = Unpickler(io.BytesIO(file.getvalue())).load()
    restored.verify()
    assert rounds(restored) == rounds(schedule) != []
    assert restored.effects == schedule.effects
    assert format_schedule(restored, {}, []) == format_schedule(schedule, {}, [])


def test_the_schedule_reads_in_order_with_the_live_bytes():
    lowered = sw.jit(lambda x, w: (x.exp() @ w).sum(1)).lower(torch.empty(32, 16), torch.empty(16, 8))
    assert [" ".join(line.split()) for line in lowered.schedule.splitlines()[1:]] == [
        "allocate t0: float32[512] at 0",
        "2 KiB kernel 0 (x) -> (t0)",
        "allocate t1: float32[256] at 2048",
        "3 KiB call matmul (t0, w) -> (t1)",
        "free t0",
        "1 KiB kernel 1 (t1) -> (output0)",
        "free t1",
    ]
    assert "output0[row] += t1[8 * row + i0]" in str(lowered.kernels)
    assert lowered.kernels[1] in str(lowered.kernels)

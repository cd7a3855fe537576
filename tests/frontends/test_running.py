"""What happens around a step on real ranks: a failure on one of them, a change of speed, and a trace."""

import json
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.profiling.speeds import WINDOW
from shardwright.profiling.timer import StepTimer
from shardwright.schedule.actions import CollectiveAction
from tests.frontends.test_ranks import message_of, parallelize, set_up, train_step
from tests.oracle import assert_same, cluster, our_generator, state_of


def break_one_rank(when):
    """Rank 1 runs out of memory at its first action or its last."""
    model, optimizer, tokens = set_up()
    step = parallelize(train_step)
    for _ in range(2):
        step(model, optimizer, tokens)
    executable = step._runners[-1].executable
    computing = [
        at for at, action in enumerate(executable.schedule.actions) if not isinstance(action, CollectiveAction)
    ]
    if dist.get_rank() == 1:
        executable._runners[computing[when]] = mock.Mock(side_effect=MemoryError("no room left"))
    cause = message_of(lambda: step(model, optimizer, tokens), MemoryError if dist.get_rank() == 1 else sw.Error)
    later = [message_of(lambda: step(model, optimizer, tokens)), message_of(lambda: sw.gather(model))]
    return cause, later, parallelize(train_step)(*set_up()).item()


@pytest.mark.parametrize("when", [0, -1], ids=["early", "late"])
def test_a_failure_on_one_rank_reaches_all_and_leaves_them_in_step(ranks, when):
    with our_generator():
        expected = train_step(*set_up()).item()
    for cause, later, loss in ranks(3).run(break_one_rank, when):
        assert "no room left" in cause
        assert all("half updated" in message for message in later)
        assert loss == pytest.approx(expected, rel=1e-9)


def train_while_slowing(wrap, steps):
    model, optimizer, tokens = set_up(rows=60)
    step, sizes = wrap(train_step), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(steps):
            with torch.enable_grad() if step is not train_step else our_generator():
                step(model, optimizer, tokens)
            if step is not train_step and number in (steps - 3, steps - 1):
                sizes.append(sum(state["exp_avg"].shard.local.numel() for state in optimizer.state.values()))
                plan = step.rebalance()
                assert plan.flops[2] < 0.6 * plan.flops[0] or number == steps - 1
    sw.gather(model, optimizer)
    return state_of(model, optimizer), sizes, [str(warning.message) for warning in caught]


def slow_last_rank(steps):
    """Each stretch of the step seems to take a fixed time, which is four times as long on rank 2."""
    pace = 4 if dist.get_rank() == 2 else 1
    with mock.patch.object(StepTimer, "moments", lambda self: [pace * n for n in range(len(self._times))]):
        return train_while_slowing(sw.parallelize(cluster=cluster([5, 5, 5]), backend="reference"), steps)


def test_rebalancing_moves_the_state_to_the_faster_ranks_and_training_goes_on(ranks):
    steps = 2 * WINDOW + 3
    expected, _, _ = train_while_slowing(lambda step: step, steps)
    states, sizes, said = zip(*ranks(3).run(slow_last_rank, steps), strict=True)
    for state in states:
        assert_same(state, expected)
    assert sizes[2][1] < 0.6 * sizes[2][0] and sizes[0][1] > sizes[0][0]
    (drift,) = said[0]
    assert "rank 2 computes" in drift and "train_step.rebalance()" in drift and not any(said[1:])


def test_there_is_nothing_to_rebalance_in_one_process():
    assert sw.parallelize(train_step).rebalance() is None


def record(path):
    arguments, step = set_up(), parallelize(train_step)
    assert "has run none" in message_of(step.rebalance)
    step(*arguments)
    with step.trace(path):
        step(*arguments)
        step(*arguments)
    return len(step._runners[-1].local.schedule.actions), step._runners[-1].target.plan.step_time


def test_a_trace_has_a_measured_and_a_predicted_track_for_each_rank(ranks, tmp_path):
    results = ranks(3).run(record, tmp_path / "trace.json")
    events = [x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["ph"] == "X"]
    for rank, (actions, _) in enumerate(results):
        measured = [x for x in events if (x["pid"], x["tid"]) == (0, rank)]
        assert len(measured) == 2 * actions
        assert {x["cat"] for x in measured} == {"forward", "backward", "optimizer", "communication"}
        assert any("model.1" in x["name"] for x in measured)
    predicted = [x for x in events if x["pid"] == 1]
    assert {x["tid"] for x in predicted} == {0, 1, 2}
    longest = max(sum(x["dur"] for x in predicted if x["tid"] == rank) for rank in range(3))
    assert longest == pytest.approx(2e6 * results[0][1], rel=1e-3)


def test_one_device_can_be_traced_too(tmp_path):
    square = sw.jit(torch.square, backend="reference")
    with square.trace(tmp_path / "trace.json"):
        square(torch.ones(3))
    assert [x["pid"] for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["ph"] == "X"] == [0]


def test_a_trace_replaces_a_trace_and_no_other_file(tmp_path):
    square, file = sw.jit(torch.square, backend="reference"), tmp_path / "trace.json"
    for calls in (1, 2):
        with square.trace(file):
            for _ in range(calls):
                square(torch.ones(3))
        assert sum(x["ph"] == "X" for x in json.loads(file.read_text())["traceEvents"]) == calls
    file.write_text('{"losses": [3, 2]}')
    with pytest.raises(sw.Error, match="is not a trace"), square.trace(file):
        square(torch.ones(3))
    assert file.read_text() == '{"losses": [3, 2]}'

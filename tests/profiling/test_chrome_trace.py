"""Traces of what each rank did, beside what its plan predicted."""

import json

import pytest
import torch

import shardwright as sw
from tests.frontends.test_ranks import message_of, parallelize, set_up, train_step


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

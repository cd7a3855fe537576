"""A call that looks like the one before is checked in bulk, and refused for the same reasons."""

import sys

import pytest
import torch

import shardwright as sw


def add_first(tensors):
    for tensor in tensors[1:]:
        tensor += tensors[0]


def warm(count):
    step, tensors = sw.jit(add_first, backend="reference", fullgraph=True), [torch.ones(4) for _ in range(count)]
    for _ in range(2):
        step(tensors)
    return step, tensors


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda: list(torch.ones(6).unfold(0, 4, 2)), "share memory"),
        (lambda: [torch.ones(4), torch.ones(4, device="meta")], "meta device"),
        (lambda: [torch.ones(4), torch._neg_view(torch.ones(4))], "negation pending"),
    ],
)
def test_a_steady_call_is_still_refused(spoil, words):
    step, tensors = warm(12)
    with pytest.raises(sw.Error, match=words):
        step([*tensors[:10], *spoil()])
    assert tensors[1].tolist() == [3] * 4


def lines_run_to_admit(count):
    (step, tensors), lines = warm(count), []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        step._runners[-1].checks.check(tensors)
    finally:
        sys.settrace(before)
    return len(lines)


def test_a_steady_call_runs_no_python_for_each_tensor():
    assert lines_run_to_admit(12) == lines_run_to_admit(40)

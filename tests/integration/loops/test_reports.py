"""What a loop is told: why its step keeps compiling, and which logging belongs outside."""

import math
import types
import warnings

import numpy as np
import pytest
import torch

import shardwright as sw
from shardwright.frontends import function as functions
from tests.integration.loops.rig import batch, loss_of, network
from tests.oracle import assert_same, state_of

jit = sw.jit(backend="reference", fullgraph=True)
SETTINGS = types.SimpleNamespace(weight=0.0)
COUNTER = 0


def scaled(model, batch, number):
    return model(batch["x"][: int(number)]) * SETTINGS.weight + COUNTER


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda n, call: call["batch"].update(x=torch.ones(n, 2)),
            r"shape of batch.x.* from \[8, 2\] to \[9, 2\].*Pad",
        ),
        (lambda n, call: call.update(number=n), r"because of number, .*int\(\)"),
        (lambda n, call: setattr(SETTINGS, "weight", n / 2), r"SETTINGS.weight.* from 4.0 to 4.5.*as an argument"),
        (lambda n, call: globals().update(COUNTER=n), "because of COUNTER, which now went from 8 to 9"),
        (lambda n, call: setattr(call["model"], "negative_slope", n), "model.negative_slope.* from 8 to 9"),
    ],
)
def test_frequent_compiling_is_reported_once_with_its_cause(change, cause):
    step, call = (
        jit(scaled, dynamic=False),
        {"model": torch.nn.LeakyReLU(), "batch": {"x": torch.ones(2, 2)}, "number": 1},
    )
    with pytest.warns(UserWarning, match=f"scaled has been compiled again 8 times.*{cause}") as told:
        for number in range(1, 12):
            change(number, call)
            assert torch.equal(step(**call), scaled(**call))
    assert len(told) == 1


def test_sizes_that_come_back_are_not_reported_and_old_programs_are_dropped(monkeypatch):
    monkeypatch.setattr(functions, "MOST_PROGRAMS", 3)
    double = jit(lambda x: x * 2, dynamic=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for size in [1, 2, 3, 4, 5] * 4:
            assert torch.equal(double(torch.ones(size)), torch.full((size,), 2.0))
    assert len(double._runners) == 3


def test_functions_of_math_do_not_fix_a_number():
    def function(x, step):
        return x * math.cos(math.pi * step / 9) / math.sqrt(1 - math.pow(0.9, step))

    compiled, x = jit(function), batch(0)[0]
    for step in range(1, 5):
        assert torch.equal(compiled(x, step), function(x, step))
    assert len(compiled._runners) == 1
    with pytest.raises(ValueError, match="math domain"):
        compiled(x, -1)


class Meter:
    def __init__(self):
        self.total, self.values = 0.0, []


@pytest.mark.parametrize(
    "log",
    [
        lambda loss, meter: loss.expand(99).tolist(),
        lambda loss, meter: loss.detach().cpu().numpy(),
        lambda loss, meter: np.asarray(loss.detach()),
        lambda loss, meter: print(f"{loss}".ljust(30)),
        lambda loss, meter: print(len(f"{loss:.3f}")),
    ],
)
def test_a_log_that_needs_a_value_at_once_is_a_break_that_says_to_return_it(log):
    def step(model, optimizer, meter, x, labels):
        loss = loss_of(model, x, labels)
        loss.backward()
        optimizer.step()
        log(loss, meter)

    model, meter = network(), Meter()
    before = state_of(model)
    with pytest.raises(sw.Error, match=r"test_reports.py:\d+.*[Rr]eturn the value"):
        jit(step)(model, torch.optim.SGD(model.parameters()), meter, *batch(0))
    assert_same(state_of(model), before, tolerance=0)
    assert vars(meter) == vars(Meter())


def test_a_running_total_and_a_latest_value_may_be_kept_inside():
    def step(model, meter, latest, x, labels):
        latest["loss"] = loss_of(model, x, labels).detach()
        meter.total += latest["loss"]

    results, compiled = [], jit(step)
    for function in (compiled, step):
        model, meter, latest = network(), Meter(), {}
        for number in range(4):
            function(model, meter, latest, *batch(number))
        results.append(latest | {"total": meter.total})
    assert_same(*results)
    assert len(compiled._runners) == 2


def test_an_exception_that_shows_a_tensor_stays_what_it_is():
    def function(x):
        raise ValueError(f"bad input {x}")

    with pytest.raises(ValueError, match=r"bad input <tensor of shape \[2\]"):
        jit(function)(torch.ones(2))

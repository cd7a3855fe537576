"""`sw.verify` accepts rounding, finds a wrong number, and changes nothing."""

import functools
import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.verification.comparison import judge
from tests.frontends.test_ranks import UNEQUAL, message_of, set_up, train_step
from tests.oracle import assert_same, state_of

jit = sw.jit(backend="reference")


class Mixed(nn.Module):
    """Under Adam, the biases that a norm or a softmax cancels move by rounding errors alone."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.ReLU())
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.3, batch_first=True)

    def forward(self, x):
        x = checkpoint(nn.Dropout(0.2), self.stem(x + torch.randn_like(x)), use_reentrant=False)
        return self.attention(x, x, x, need_weights=False)[0][torch.randperm(len(x))].cumsum(0)


@pytest.mark.parametrize("narrow", [False, True], ids=["float32", "autocast"])
def test_rounding_and_randomness_are_no_difference_and_nothing_changes(narrow):
    torch.manual_seed(0)
    model, x = Mixed(), torch.randn(6, 5, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    @jit
    def step(x, scheduler):
        with torch.autocast("cpu", enabled=narrow):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        return {"loss": loss.detach()}

    before, parameters, random = state_of(model, optimizer), list(model.parameters()), torch.get_rng_state()
    report = sw.verify(step, x, scheduler)
    assert report, report
    found = {each.name: each for each in report.differences}
    assert found["result.loss"].allowed < (0.5 if narrow else 1e-4) and "matches eager" in str(report)
    assert {"model.stem.1.running_var", "model.stem.0.weight.grad", "optimizer.param_groups.0.lr"} < found.keys()
    assert_same(state_of(model, optimizer), before, tolerance=0)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), random) and scheduler.get_last_lr() == [1e-3] and not optimizer.state


@torch.library.custom_op("verification::drifting", mutates_args=())
def drifting(x: torch.Tensor) -> torch.Tensor:
    """A stand-in for a faulty kernel: it is a little off, but only in compiled code."""
    return x * (1 if os.environ.get("SHARDWRIGHT_DISABLE") == "1" else 1.001)


drifting.register_fake(torch.empty_like)


def test_a_small_error_in_a_small_update_is_found_and_named():
    def step(model, x):
        model(x).square().sum().backward()
        with torch.no_grad():
            model.weight -= 1e-3 * drifting(model.weight.grad)
            model.bias -= 1e-3 * model.bias.grad

    torch.manual_seed(0)
    report = sw.verify(jit(step), nn.Linear(9, 7), x=torch.randn(5, 9))
    worst, *others = report.differences
    assert not report and "DIFFERS from eager PyTorch in 1 of" in str(report)
    assert worst.name == "model.weight" and worst.found == pytest.approx(1e-3, rel=0.05)
    assert all(each.found <= each.allowed for each in others)


@pytest.mark.parametrize(
    "ours",
    [{}, {"x": torch.tensor([math.nan] * 3)}, {"x": torch.tensor([1, math.nan, 0])}, {"x": torch.ones(3).double()}],
    ids=["absent", "nan", "finite", "dtype"],
)
def test_what_is_absent_or_not_finite_has_to_agree(ours):
    eager = {"x": torch.tensor([1, math.nan, -math.inf])}
    assert judge(eager, eager, {}, {}, 1e-6) and not judge(ours, eager, {}, {"x": math.inf}, 1e-6)


@functools.cache
def tally():
    return torch.zeros(2)


def test_methods_hooks_nested_functions_and_hidden_tensors():
    class Trainer:
        model, double = nn.Linear(3, 2), jit(lambda x: x * 2)

        @jit
        def step(self, model, *rows):
            tally().add_(1)
            model(Trainer.double(torch.cat(rows))).sum().backward()
            return tally() + model.bias.grad

    Trainer.model.bias.register_hook(lambda gradient: gradient * 3)
    tally()
    report = sw.verify(Trainer().step, Trainer.model, torch.randn(1, 3).expand(2, 3), torch.randn(3, 4).T)
    assert report, report
    assert tally().tolist() == [0, 0] and Trainer.model.bias.grad is None


def test_a_bad_call_is_explained(monkeypatch):
    assert "under sw.jit or sw.parallelize" in message_of(lambda: sw.verify(train_step, *set_up()))
    assert "meta device" in message_of(lambda: sw.verify(jit(torch.square), torch.ones(2, device="meta")))
    monkeypatch.setenv("SHARDWRIGHT_DISABLE", "1")
    assert "no compiled step" in message_of(lambda: sw.verify(jit(train_step), *set_up()))


def train_and_verify():
    step, states = sw.parallelize(train_step, cluster=UNEQUAL, backend="reference", batch="local"), []
    for verifies in (True, False):
        model, optimizer, tokens = set_up()
        rows = tokens.split([4, 1, 2])[dist.get_rank()]
        for _ in range(2):
            report = sw.verify(step, model, optimizer, rows) if verifies else None
            assert not verifies or (report and report.differences[0].allowed < 1e-9), report
            step(model, optimizer, rows)
        sw.gather(model, optimizer)
        states.append(state_of(model, optimizer))
    return states


def test_whole_and_split_state_are_verified_and_the_run_goes_on_as_without(ranks):
    for verified, plain in ranks(3).run(train_and_verify):
        assert_same(verified, plain, tolerance=0)

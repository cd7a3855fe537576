"""A prepared loop takes batches of any size with few programs, and models whose shapes depend on values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.frontends.prepare.rig import adamw, check, programs_of, unprepared
from tests.integration.loops.rig import batch, network
from tests.sampling import sample


def with_varying_rows(prepare):
    model = network()
    model, optimizer = prepare(model, adamw(model))
    log, kept = [], []
    for number, rows in enumerate([7, 9, 4, 12, 8, 11, 1, 2]):
        x, labels = batch(number, rows)
        kept.append(logits := model(x))
        loss = F.cross_entropy(logits, labels, reduction="sum") / rows + logits[:, 1:].reshape(rows * 4).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log.append(loss.item())
        if rows == 11 and prepare is not unprepared:
            assert len(programs_of(model)) <= 3 and "gathered" not in sw.loop_of(model).explain().split("Plan for")[0]
    return [*log, *(logits.detach() * 2 for logits in kept)], (model, optimizer)


def reading_before_the_backward_pass(prepare):
    model = network()
    model, optimizer = prepare(model, adamw(model), dynamic=True)
    log = []
    for number, rows in enumerate([7, 9, 4]):
        x, labels = batch(number, rows)
        log.append((loss := F.cross_entropy(model(x), labels)).item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return log, (model, optimizer)


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x, mask):
        return self.layers(x[mask])


def returning_a_selection(prepare):
    model = Selecting()
    model, optimizer = prepare(model, adamw(model))
    log = []
    for number, count in enumerate([4, 3, 6, 1, 0, 5]):
        x, labels = batch(number)
        logits = model(x, torch.arange(7) < count)
        assert logits.shape == (count, 5)
        F.cross_entropy(logits, labels[:count], reduction="sum").backward()
        optimizer.step()
        optimizer.zero_grad()
        log.append(logits)
    return log, (model, optimizer)


class Routed(nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.skips, self.experts = skips, nn.ModuleList(network(seed=seed) for seed in range(2))

    def forward(self, x, routes):
        result = x.new_zeros(len(x), 5)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(routes == number)
            if not (self.skips and rows.numel() == 0):
                result.index_add_(0, rows, expert(x[rows]))
        return result


def routing(prepare, skips=False):
    """The two calls of a step have different counts."""
    model = Routed(skips)
    model, optimizer = prepare(model, adamw(model))
    log = []
    for number, count in enumerate([2, 0, 5]):
        x, labels = batch(number)
        logits = model(x, (torch.arange(7) < count).long()) + model(-x, (torch.arange(7) < 2 * count).long())
        (loss := F.cross_entropy(logits, labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        log.append(loss.item())
    return log, (model, optimizer)


def skipping_idle_experts(prepare):
    return routing(prepare, skips=True)


LOOPS = [with_varying_rows, reading_before_the_backward_pass, returning_a_selection, routing, skipping_idle_experts]


@pytest.mark.parametrize("loop", sample(LOOPS, [with_varying_rows, routing]))
def test_in_one_process(loop):
    check(loop)


@pytest.mark.parametrize("loop", sample(LOOPS, []))
def test_on_unequal_ranks(ranks, loop):
    check(loop, ranks)

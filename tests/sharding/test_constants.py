"""Constants, ranges and Python numbers in any operand of any op give eager's result, however the op is split."""

import dataclasses
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.ops.opinfos import NAMES, trials_of
from tests.ops.trials import BREADTH, Trial, _run_all, _tensors, difference
from tests.oracle import assert_same, cluster, state_of
from tests.simulate import at_random, on_simulated_ranks

MESHES = [(3,), (2, 2)]
FACTORIES = {
    "zeros": lambda x: torch.zeros(x.shape, dtype=x.dtype),
    "ones": lambda x: torch.ones_like(x, memory_format=torch.contiguous_format),
    "range": lambda x: (torch.arange(x.numel()) & 1).view(x.shape).to(x.dtype),
}
CHECKED = {
    "cross entropy": (F.cross_entropy, [(7, 5)], (7,)),
    "weighted classes": (lambda x, w, y: F.cross_entropy(x, y, w), [(7, 5), (5,)], (7,)),
    "embedding": (lambda table, ids: F.embedding(ids, table), [(5, 4)], (2, 3)),
    "gather": (lambda x, at: x.gather(1, at), [(6, 5)], (6, 2)),
    "index": (lambda x, at: x[at], [(6, 5)], (4,)),
    "index by one": (lambda x, at: x.index_select(0, at), [(6, 5)], ()),
    "index add": (lambda x, y, at: x.index_add(0, at, y), [(6, 5), (4, 5)], (4,)),
    "scatter": (lambda x, y, at: x.scatter(1, at, y), [(6, 5), (6, 1)], (6, 1)),
    "quotient": (lambda x, by: (x * 9).long() // by, [(6, 5)], (6, 5)),
}
"""Ops that check their last operand, with the shapes of the others and of that one."""


def with_factory(trial, position, name):
    """The trial with one of its tensors made inside the function."""

    def function(*args, **kwargs):
        return trial.function(*args[:position], FACTORIES[name](args[position]), *args[position + 1 :], **kwargs)

    return dataclasses.replace(trial, label=f"{trial.label} with {name} as argument {position}", function=function)


def faults(trials, seed, backend):
    trials = [trial for trial in trials if trial.expected is not None]
    assert trials, "eager PyTorch refuses every trial"
    inputs, shape = [trial.inputs() for trial in trials], MESHES[seed % len(MESHES)]
    distributor = at_random(cluster([1] * torch.Size(shape).numel()), shape, seed)
    with warnings.catch_warnings(action="ignore"):
        outcomes = on_simulated_ranks(functools.partial(_run_all, trials), {"inputs": inputs}, distributor, backend)
    found = []
    for trial, outcome, own in zip(trials, outcomes, inputs, strict=True):
        # The simulator puts shards together densely, so strides tell nothing here.
        alike = [torch.empty_like(x).copy_(y) for x, y in zip(trial.expected, outcome + _tensors(own), strict=True)]
        found += [f"{trial.label}: {fault}"] if (fault := difference(trial, alike, [])) else []
    return found


def variants(names, count):
    """Each tensor of each sample takes its turn to be made inside, by the factories in rotation."""
    samples = [trial for name in names for trial in trials_of(name, count) if "plain" in trial.label]
    places = [(t, n) for t in samples for n, x in enumerate(t.args) if isinstance(x, torch.Tensor) and x.numel()]
    return [with_factory(*place, list(FACTORIES)[turn % len(FACTORIES)]) for turn, place in enumerate(places)]


@pytest.mark.parametrize("seed", range(2 * BREADTH))
def test_a_constant_that_has_been_checked_reaches_a_kernel(seed):
    trials = [
        Trial(label, op, (*(torch.randn(s).double() for s in shapes), torch.zeros(last).long()), backward=True)
        for label, (op, shapes, last) in CHECKED.items()
    ]
    name = list(FACTORIES)[(1 + 2 * seed) % len(FACTORIES)]
    assert faults([with_factory(trial, len(trial.args) - 1, name) for trial in trials], seed, "c") == []


@pytest.mark.parametrize("turn", range(min(2 * BREADTH, 20)))
def test_a_factory_in_each_operand_of_pytorchs_samples(turn):
    assert faults(variants(NAMES[turn::20], BREADTH), turn, "reference") == []


def constant_state(model, x):
    """Leaves constants in parameters, gradients and buffers, and returns some."""
    linear, norm = model
    linear.weight.grad, linear.bias.grad = torch.ones_like(linear.weight), torch.arange(5.0).double()
    labels = torch.zeros(len(x), dtype=torch.long)
    loss = F.cross_entropy(norm(linear(x)), labels) + linear(torch.ones(9, 6).double()).square().mean()
    (loss + 0 * norm.bias.sum()).backward()
    with torch.no_grad():
        norm.weight.fill_(0.5), norm.running_mean.zero_(), norm.num_batches_tracked.zero_(), norm.weight.grad.zero_()
    return {"loss": loss.detach(), "labels": labels, "one": torch.ones(()), "total": torch.ones(6, 5).sum(0)}


def leave_constants(decorate):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)).double(), torch.randn(12, 6).double()
    step = decorate(constant_state)
    results = [step(model, x) for _ in range(2)][-1]
    sw.gather(model)
    return results | state_of(model)


def on_a_rank():
    return leave_constants(sw.parallelize(cluster=cluster([5, 3, 2]), tune=0))


def test_constants_as_state_and_as_results(ranks):
    expected = leave_constants(lambda step: step)
    for results in ranks(3).run(on_a_rank):
        assert_same(results, expected)

"""Runs one training script three ways: eagerly, under `sw.jit` and on three unequal ranks.

A script takes the decorator, and returns the tensors to compare, by name.
"""

import functools
import warnings

import torch
from torch import nn

import shardwright as sw
from tests.oracle import assert_same, cluster, our_generator

UNEQUAL = cluster([5, 3, 2])


def eager(function):
    @functools.wraps(function)
    def step(*args, **kwargs):
        with our_generator():
            return function(*args, **kwargs)

    return step


def network(dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 5)).to(dtype)


def batch(number, rows=7, dtype=torch.float64):
    generator = torch.Generator().manual_seed(number)
    return torch.randn(rows, 6, generator=generator).to(dtype), torch.randint(5, (rows,), generator=generator)


def loss_of(model, x, labels):
    return nn.functional.cross_entropy(model(x), labels)


def train_step(model, optimizer, x, labels):
    loss = loss_of(model, x, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def strictly(script, decorator, *args):
    """A warning, such as a scheduler's about the order of calls, counts as a failure."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return script(decorator, *args)


def _on_rank(script, backend, args):
    return strictly(script, sw.parallelize(cluster=UNEQUAL, backend=backend, tune=0), *args)


def compiled(script, *args, ranks=None, backend="reference"):
    """What the script gives on each of the ranks, if they are given, and otherwise under `sw.jit`."""
    if ranks is None:
        return [strictly(script, sw.jit(backend=backend, tune=0), *args)]
    return ranks(3).run(_on_rank, script, backend, args)


def check(script, *args, tolerance=1e-9, **options):
    """Returns eager's results."""
    expected, everyone = script(eager, *args), compiled(script, *args, **options)
    for results in everyone:
        assert_same(_comparable(results), _comparable(expected), tolerance)
        assert_same(_comparable(results), _comparable(everyone[0]), 0)
    return expected


def _comparable(results):
    """NaN stands for itself."""
    return {name: torch.as_tensor(x).detach().nan_to_num(123.0) for name, x in results.items()}

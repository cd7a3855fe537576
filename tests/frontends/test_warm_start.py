"""A second run of a script finds all that the first has measured, planned, tuned and compiled."""

import contextlib
import gc
from unittest import mock

import torch

import shardwright as sw
from shardwright.backends import tuning
from shardwright.backends.c import toolchain
from shardwright.plan.search import mesh
from tests.cluster.test_reuse import machine
from tests.ranks import RankPool

COSTLY = {"compiler": (toolchain, "_run"), "timer": (tuning, "busy_seconds"), "solver": (mesh, "solve")}


def train_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def script(folder):
    """The losses, and what this rank had to call for them."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh())
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), torch.randn(2048, 256)
    step = sw.parallelize(train_step)
    with contextlib.ExitStack() as stack:
        spies = {"measuring": stack.enter_context(machine(folder))}
        for name, (module, function) in COSTLY.items():
            spies[name] = stack.enter_context(mock.patch.object(module, function, wraps=getattr(module, function)))
        losses = [step(model, optimizer, x).item() for _ in range(3)]
    return losses, {name for name, spy in spies.items() if spy.called}


def in_new_processes(folder):
    with contextlib.closing(RankPool(2)) as pool:
        (losses, first), (_, second) = pool.run(script, folder)
    return losses, first | second


def test_a_second_run_neither_measures_nor_solves_nor_tunes_nor_compiles(tmp_path):
    losses, called = in_new_processes(tmp_path)
    assert called == {"measuring", *COSTLY}
    assert in_new_processes(tmp_path) == (losses, set())


def test_capturing_a_step_that_creates_state_does_not_collect_the_whole_heap():
    model = torch.nn.Linear(3, 2)
    with mock.patch.object(gc, "collect", wraps=gc.collect) as collect:
        sw.jit(train_step).lower(model, torch.optim.AdamW(model.parameters()), torch.ones(4, 3))
    assert mock.call() not in collect.call_args_list

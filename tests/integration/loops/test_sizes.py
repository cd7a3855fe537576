"""A short last batch and other sequence lengths capture again, but move no state and reuse what they can."""

import torch
from torch import nn

import shardwright as sw
from shardwright.backends.c.toolchain import Toolchain
from tests.integration.loops.rig import UNEQUAL, batch, eager, network, train_step
from tests.oracle import assert_same, state_of

SIZES = [(4, 3), (9, 6), (2, 5)]


def tokens(rows, length):
    x, labels = batch(rows, rows * length)
    return x.view(rows, length, 6), labels.view(rows, length)


class Tagging(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mT


def varying(on_ranks):
    model = Tagging(*network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step = sw.parallelize(train_step, cluster=UNEQUAL, backend="reference") if on_ranks else eager(train_step)
    largest = step.lower(model, optimizer, *tokens(9, 6)).plan if on_ranks else None
    addresses = set()
    for size in SIZES:
        step(model, optimizer, *tokens(*size))
        if on_ranks:
            state = [x for weight in model.parameters() for x in (weight, optimizer.state[weight]["momentum_buffer"])]
            assert all(x.shard.placement == largest.decisions.state[x.shard.name][1] for x in state)
            addresses.add(tuple(x.shard.local.data_ptr() for x in state))
    assert len(addresses) == on_ranks
    sw.gather(model, optimizer)
    return state_of(model, optimizer)


def test_lowering_the_largest_batch_places_the_state_for_all_sizes(ranks):
    for results in ranks(3).run(varying, True):
        assert_same(results, varying(False))


def test_a_short_batch_reuses_the_kernels_that_differ_only_in_their_rows(monkeypatch):
    built, build = [], Toolchain.build
    monkeypatch.setattr(Toolchain, "build", lambda self, sources: built.append({*sources}) or build(self, sources))
    model, predict = network(), sw.jit(torch.no_grad()(lambda model, x: model(x).softmax(1)), tune=0)
    for rows in (4000, 3001):
        torch.testing.assert_close(predict(model, batch(0, rows)[0]), model(batch(0, rows)[0]).softmax(1))
    assert built[0] and built[0] == built[1]

"""A result can stay sharded, and a later call takes it where it lies."""

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.runtime.state.tensor import ShardedTensor
from tests.oracle import cluster

parallelize = sw.parallelize(cluster=cluster([5, 3, 2]), backend="reference")


def features(layer, x):
    hidden = layer(x).tanh()
    return hidden, hidden.mean()


def energy(hidden):
    return hidden.square().sum()


@torch.no_grad()
def pass_on_a_result():
    torch.manual_seed(0)
    layer, produce, consume = nn.Linear(64, 60).double(), parallelize(features), parallelize(energy)
    produce._compiler.planning.keeps_results = True
    inputs = torch.randn(2, 30, 64, dtype=torch.float64)
    expected = [features(layer, x) for x in inputs]
    results = [produce(layer, x) for x in inputs]
    held = results[0][0].shard.local.numel()
    for (hidden, mean), (whole, whole_mean) in zip(results, expected, strict=True):
        assert isinstance(hidden, ShardedTensor)
        torch.testing.assert_close(mean, whole_mean)
        with pytest.raises(sw.Error, match=r"sw\.gather"):
            hidden + 1
        torch.testing.assert_close(consume(hidden), energy(whole))
        assert hidden.shard.local.numel() == held

        torch.testing.assert_close(consume(whole), energy(whole))
        assert type(whole) is torch.Tensor
        sw.gather(hidden)
        torch.testing.assert_close(hidden, whole)
    return held, len(consume._runners)


def test_a_result_stays_sharded_until_it_is_gathered(ranks):
    held, programs = zip(*ranks(3).run(pass_on_a_result), strict=True)
    assert sum(held) == 30 * 60
    assert held[0] > held[2] > 0
    assert programs == (2, 2, 2)

"""A job can run on some of its ranks, while the others take no part."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from tests.oracle import assert_same, cluster, state_of


def set_up():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 4)).double()
    return model, torch.optim.AdamW(model.parameters(), lr=0.01), torch.randn(10, 12, dtype=torch.float64)


def train_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def train_without_rank_0(folder, batch):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(sw.Error, match="a process group that this rank is a member of"):
            sw.parallelize(train_step, group=group)
        return None
    model, optimizer, x = set_up()
    step = sw.parallelize(train_step, group=group, cluster=cluster([3, 2]), batch=batch, backend="reference")
    rows = {"same": x, "local": x.split([4, 6])[group.rank()], "rank0": x * (1 - group.rank())}[batch]
    step(model, optimizer, rows)
    assert "split over the ranks" in repr(model[0].weight)
    sw.save(folder, model=model, optimizer=optimizer)

    with torch.device("meta"):
        model, optimizer, _ = set_up()
    sw.load(folder, model=model, optimizer=optimizer, group=group)
    step(model, optimizer, rows)
    assert bool(sw.state_dict(model)) == (group.rank() == 0)
    with pytest.raises(sw.Error, match="another process group"):
        sw.state_dict(model, group=dist.group.WORLD)
    sw.gather(model, optimizer)
    return state_of(model, optimizer)


@pytest.mark.parametrize("batch", ["same", "local", "rank0"])
def test_training_saving_and_loading_on_a_subgroup(ranks, tmp_path, batch):
    model, optimizer, x = set_up()
    for _ in range(2):
        train_step(model, optimizer, x)
    outsider, *members = ranks(3).run(train_without_rank_0, tmp_path / "checkpoint", batch)
    assert outsider is None
    for state in members:
        assert_same(state, state_of(model, optimizer))

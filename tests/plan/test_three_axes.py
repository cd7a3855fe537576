"""Training on eight simulated ranks, on a mesh of three axes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwright.sharding.distributed import Reshard
from tests.oracle import assert_same, cluster, state_of
from tests.simulate import at_random, on_simulated_ranks, planned

EIGHT = cluster([5, 5, 4, 4, 3, 3, 2, 1])


def train_step(model, optimizer, tokens, labels):
    loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def set_up():
    """After one plain step, so that the optimizer has its state."""
    model = nn.Sequential(nn.Embedding(11, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 11, bias=False)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    arguments = {"model": model, "optimizer": optimizer} | {x: torch.randint(11, (7, 5)) for x in ("tokens", "labels")}
    train_step(**arguments)
    return arguments


def check(distributor, backend):
    ours = set_up()
    plain = copy.deepcopy(ours)
    loss, expected = on_simulated_ranks(train_step, ours, distributor, backend), train_step(**plain)
    assert_same(
        state_of(ours["model"], ours["optimizer"]) | {"loss": loss},
        state_of(plain["model"], plain["optimizer"]) | {"loss": expected},
    )


def test_the_planners_step_is_eagers_and_uses_every_axis():
    check(planned(EIGHT, plans := [], shares=[(2, 1), (1, 1), (3, 2)]), "reference")
    ((program, boundary, plan),) = plans
    moves = [node.op for node in plan.distribute(program, boundary).program.nodes if isinstance(node.op, Reshard)]
    assert {move.axis for move in moves} == {0, 1, 2}
    assert min(plan.flops) > 0
    assert max(plan.flops) < 0.4 * sum(node.op.flops(node) for node in program.nodes)


@pytest.mark.parametrize("seed", range(2))
def test_so_is_a_step_with_any_strategies(seed):
    check(at_random(EIGHT, (2, 2, 2), seed), None)

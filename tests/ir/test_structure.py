"""Capture records repeated blocks and the role of each tensor of state as data."""

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.ir import Phase, QualifiedName, StateRole


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
        self.add_module("head[0]", nn.Linear(4, 4))
        self.grad = nn.Parameter(torch.ones(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return getattr(self, "head[0]")(x) * self.grad


def step(model, sgd, x):
    model(x).square().sum().backward()
    sgd.step()


@pytest.fixture(scope="module")
def lowered():
    model = Model()
    return sw.jit(step).lower(model, torch.optim.SGD(model.parameters(), momentum=0.9), torch.randn(3, 4))


@pytest.mark.parametrize(
    ("name", "role", "owner", "slot"),
    [
        ("model.layers.1.0.bias", StateRole.PARAMETER, ("model", "layers", 1, 0, "bias"), ""),
        ("model.layers.1.0.bias.grad", StateRole.GRADIENT, ("model", "layers", 1, 0, "bias"), "grad"),
        ("sgd.state[model.grad].momentum_buffer", StateRole.OPTIMIZER, ("model", "grad"), "momentum_buffer"),
        ("model.layers.0.1.running_mean", StateRole.BUFFER, ("model", "layers", 0, 1, "running_mean"), ""),
        ("model.grad", StateRole.PARAMETER, ("model", "grad"), ""),
        ("model.head[0].weight", StateRole.PARAMETER, ("model", "head[0]", "weight"), ""),
    ],
)
def test_state_has_its_role_and_belongs_to_its_parameters_module_whatever_it_is_called(
    lowered, name, role, owner, slot
):
    (state,) = (state for state in lowered._captured.boundary.state.values() if state.name == name)
    assert (state.role, state.owner, state.module, state.slot) == (role, owner, owner[:-1], slot)


def test_the_state_that_a_first_step_creates_is_described_as_later_steps_find_it(lowered):
    created = set(lowered._first.boundary.created.values())
    assert {state.role for state in created} == {StateRole.GRADIENT, StateRole.OPTIMIZER}
    assert created <= set(lowered._captured.boundary.state.values())


@pytest.mark.parametrize("phase", Phase)
def test_nodes_know_their_blocks(lowered, phase):
    blocks = {node.origin.path.block for node in lowered.program.nodes if node.origin.phase is phase}
    assert blocks == {(), ("model", "layers", 0), ("model", "layers", 1)}


def test_the_same_part_of_each_block_has_one_pattern():
    first, second, other = (
        QualifiedName(("h", block, "experts", expert)) for block, expert in [(0, 3), (1, 3), (1, 4)]
    )
    assert first.pattern == second.pattern != other.pattern
    assert str(first) == "h.0.experts.3"

"""A small training run with dropout, tied weights, buffers and a schedule, which can stop and go on anywhere."""

import contextlib
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

import shardwright as sw
from tests.oracle import cluster, state_of

UNEQUAL = (5, 3, 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 6), nn.Linear(6, 5)
        self.body = nn.Sequential(nn.Linear(6, 10, bias=False), nn.BatchNorm1d(10), nn.Dropout(0.2), nn.Linear(10, 6))
        self.unused = nn.Linear(2, 2)
        self.head.weight = self.embedding.weight
        self.register_buffer("scale", torch.linspace(1, 2, 6), persistent=False)

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens) * self.scale))


def set_up(seed=0, device="cpu"):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    with torch.device(device):
        model = Model().double()
    optimizer, order = torch.optim.AdamW(model.parameters(), lr=0.05), torch.Generator().manual_seed(seed)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "order": order}


def accumulate(model, tokens):
    nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()


def train_step(model, optimizer, tokens):
    accumulate(model, tokens)
    optimizer.step()
    optimizer.zero_grad()


@functools.cache
def step_for(speeds, function=train_step, **options):
    """Ranks outlive a test, so later ones need not compile again."""
    if len(speeds) == 1:
        return sw.jit(function, backend="reference")
    return sw.parallelize(function, cluster=cluster(speeds), backend="reference", **options)


def batch(state):
    return (torch.randint(5, (7,), generator=state["order"]) + random.randrange(5) + np.random.randint(5)) % 5


def train(step, state, steps, around=contextlib.nullcontext):
    for _ in range(steps):
        tokens = batch(state)
        with around():
            step(state["model"], state["optimizer"], tokens)
        state["scheduler"].step()


def whole_state(state):
    sw.gather(state["model"], state["optimizer"])
    return state_of(state["model"], state["optimizer"]) | {"lr": torch.tensor(state["optimizer"].param_groups[0]["lr"])}


def message_of(call):
    with pytest.raises(sw.Error) as caught:
        call()
    return str(caught.value)

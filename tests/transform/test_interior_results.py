"""A result that others are computed from has a part of its gradient within the call, so a look at it is refused."""

import pytest
import torch
from torch import nn

import shardwright as sw


class WithHidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden).sum(), hidden


LOOKS = {
    "hook": lambda loss, hidden: (hidden.register_hook(torch.neg), loss.backward()),
    "retained": lambda loss, hidden: (hidden.retain_grad(), loss.backward()),
    "asked for": lambda loss, hidden: torch.autograd.grad(loss + hidden.sum(), hidden),
    "asked for, unused outside": lambda loss, hidden: torch.autograd.grad(loss, hidden, allow_unused=True),
}


@pytest.mark.parametrize("wrap", [sw.jit, sw.parallelize, sw.prepare])
def test_only_a_look_at_the_gradient_is_refused(wrap):
    model, x = WithHidden(), torch.randn(2, 3)

    def gradient(function):
        loss, hidden = function(x)
        return torch.autograd.grad(loss + hidden.sum(), model.first.bias)[0].tolist()

    expected, compiled = gradient(model), wrap(model, backend="reference")
    assert gradient(compiled) == pytest.approx(expected)
    for look in LOOKS.values():
        with pytest.raises(sw.Error, match="stays within"):
            look(*compiled(x))

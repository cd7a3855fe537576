"""Hooks that a step registers itself, as transformers does on the first call that asks for hidden states."""

import pytest
import torch
from torch import nn

import shardwright as sw


class HooksItself(nn.Sequential):
    def forward(self, x):
        if not getattr(self, "is_hooked", False):
            self[0].register_forward_hook(lambda _, args, kwargs, output: output * 2, with_kwargs=True)
            self.is_hooked = True
        return super().forward(x)


def test_a_hook_that_the_first_call_registers_is_there_once():
    forward, x = sw.jit(torch.no_grad()(lambda model, x: model(x)), backend="reference"), torch.randn(2, 3)
    for model in (HooksItself(nn.Linear(3, 3)), HooksItself(nn.Linear(3, 3))):
        expected = model[0](x) * 2
        forward.lower(model, x)
        assert not model[0]._forward_hooks
        for call in (forward, forward, forward, nn.Module.__call__):
            torch.testing.assert_close(call(model, x), expected)


def test_a_hook_may_come_and_go_but_not_pile_up():
    def forward(model, x, removes):
        handle = model.register_forward_pre_hook(lambda _, args: args[0] + 1)
        result = model(x)
        if removes:
            handle.remove()
        return result

    model, x = nn.Tanh(), torch.randn(3)
    torch.testing.assert_close(sw.jit(forward, backend="reference")(model, x, True), (x + 1).tanh())
    with pytest.raises(sw.Error, match=r"changes model\._forward_pre_hooks.* on every call"):
        sw.jit(forward, backend="reference", fullgraph=True)(model, x, False)
    assert not model._forward_pre_hooks

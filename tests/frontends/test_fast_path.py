"""A small function that is called again and again skips most of its guards' work, and still misses no change."""

import pytest
import torch

import shardwright as sw

SCALE = 2.0


def warmed(function, *args):
    compiled = sw.jit(function, tune=0)
    for _ in range(3):
        compiled(*args)
    assert compiled._fast_path is not None
    return compiled


def test_it_follows_changed_arguments():
    def plain(x, y, power):
        return [x * power if power > 0 else x.exp(), (y, x is y)]

    x, y = torch.randn(2, 3, 3).unbind()
    changes = (x + 1, y, 3), (x, y, -1), (x, y, 2.5), (x.T, y, 2), (x[:2], y, 2), (x.double(), y, 2), (x, x, 2)
    for arguments in changes:
        result = warmed(plain, x, y, 2)(*arguments)
        torch.testing.assert_close(result, plain(*arguments))
        assert type(result) is list and type(result[1]) is tuple and result[1][0] is arguments[1]


def test_it_follows_globals_closures_and_modes(monkeypatch):
    shift, x = [torch.ones(3)], torch.randn(3, 3)

    def plain(x):
        return x @ x * SCALE + shift[0]

    changes = (lambda: monkeypatch.setitem(globals(), "SCALE", -1.0), shift[0].exp_, lambda: shift.insert(0, x[:1]))
    for change in changes:
        compiled = warmed(plain, x)
        change()
        torch.testing.assert_close(compiled(x), plain(x))
    square = warmed(lambda x: x @ x, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert square(x).dtype == torch.bfloat16


def test_gradients_and_refusals_still_happen():
    x = torch.randn(3)
    variable = x.clone().requires_grad_()
    warmed(lambda x: x.sin(), x)(variable).sum().backward()
    torch.testing.assert_close(variable.grad, x.cos())
    torch.testing.assert_close(torch.func.jvp(warmed(lambda x: x.sin(), x), (x,), (x,))[1], x * x.cos())
    torch.testing.assert_close(torch.func.vmap(warmed(lambda x: x.sin(), x))(x.expand(2, 3))[1], x.sin())
    with pytest.raises(sw.Error, match="negation pending"):
        warmed(lambda x: x.sin(), x)(torch._neg_view(x))
    with pytest.raises(IndexError):
        warmed(lambda x, at: x[at], x, torch.tensor([1]))(x, torch.tensor([3]))

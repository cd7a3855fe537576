"""`torch.compile(backend="shardwright")` against eager PyTorch, in float64."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwright.frontends import dynamo
from tests.export.launches import launches
from tests.oracle import assert_same, state_of


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def compiled(function, kernels=False, **keywords):
    options = {"tune": 0} if kernels else {"backend": "reference"}
    return torch.compile(function, backend="shardwright", options=options, **keywords)


def reals(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_like_eager(function, fast, *tensors):
    outcomes = []
    for run in (function, fast):
        inputs = [x.clone().requires_grad_() for x in tensors]
        result = run(*inputs)
        outcomes.append((result, torch.autograd.grad(result.square().sum(), inputs)))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-9, atol=1e-9)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Flatten())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.image(x))


def test_training_runs_generated_kernels_forward_and_backward():
    eager = Net().double()
    model = copy.deepcopy(eager)
    fast, optimizers = compiled(model, kernels=True), [torch.optim.SGD(m.parameters(), 0.1) for m in (eager, model)]
    for _ in range(2):
        x, labels = reals(5, 1, 4, 4), torch.randint(3, (5,))
        F.cross_entropy(eager(x), labels).backward()
        with launches() as forward:
            loss = F.cross_entropy(fast(x), labels)
        with launches() as backward:
            loss.backward()
        assert forward and backward
        for optimizer in optimizers:
            optimizer.step()
        assert_same(state_of(model), state_of(eager))


def test_a_branch_on_values_takes_both_sides_in_generated_kernels():
    def function(x):
        y = x.sin() + x
        return y.tanh() * 3 if y.sum() > 0 else y.exp() - 1

    fast = compiled(function, kernels=True)
    with torch.no_grad():
        for x in (reals(4).abs(), -reals(4).abs()):
            with launches() as launched:
                torch.testing.assert_close(fast(x), function(x))
            assert len(set(launched)) >= 2


def loop(x):
    while x.abs().sum() < 40:
        x = x * 2 + x.sin()
    return x


def masked(x):
    kept = x[x > 0].sqrt()
    return kept.sin() * int((x < 0).sum()) + x.exp().mean()


def conditional(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)).exp()


@pytest.mark.parametrize(("function", "whole"), [(loop, False), (masked, True), (conditional, True)])
def test_control_flow_and_shapes_that_depend_on_values(function, whole):
    fast, x = compiled(function, fullgraph=whole), torch.tensor([1.5, -0.25, 2.0, 3.0, -1.0], dtype=torch.float64)
    for signed in (x, -x):
        assert_like_eager(function, fast, signed)


def test_dynamic_sizes_share_one_graph():
    def function(x, w):
        return (x.view(x.shape[0] * 2, -1) @ w).softmax(0)[1:] / x.shape[0]

    with mock.patch.object(dynamo, "differentiated", wraps=dynamo.differentiated) as graphs:
        fast = compiled(function, dynamic=True)
        for rows in (5, 7, 5):
            assert_like_eager(function, fast, reals(rows, 4), reals(2, 3))
    assert graphs.call_count == 1


def test_sizes_beyond_the_limit_run_through_pytorch(monkeypatch):
    monkeypatch.setattr(dynamo, "MOST_PROGRAMS", 1)
    fast, x = compiled(torch.sin, dynamic=True), reals(3)
    with warnings.catch_warnings(action="error", category=UserWarning):
        torch.testing.assert_close(fast(x), x.sin())
    with pytest.warns(UserWarning, match="Pad the inputs"):
        torch.testing.assert_close(fast(x[:2].clone()), x[:2].sin())


def test_views_stay_views_and_writes_reach_the_caller():
    def function(x, y):
        y[1:].mul_(x[0])
        z = (x + y).t()
        return z[1:], z, x[2:, 1], y.as_strided((2,), (2,), 4) * 2

    outcomes = []
    for run in (function, compiled(function)):
        torch.manual_seed(1)
        x, y = reals(4, 3)[1:], reals(4, 3)[1:]
        results = run(x, y)
        results[0].add_(1)
        results[2].zero_()
        outcomes.append((results, x, y, [result.stride() for result in results]))
    torch.testing.assert_close(outcomes[1], outcomes[0])


def test_recomputed_dropout_has_one_mask():
    def function(x):
        return checkpoint(lambda x: F.dropout(x, 0.5).sin(), F.dropout(x, 0.25), use_reentrant=False)

    x = (reals(64) / 10).requires_grad_()
    y = compiled(function)(x)
    y.sum().backward()
    assert 10 < y.count_nonzero() < 40
    torch.testing.assert_close(x.grad, (y != 0) * (x * 8 / 3).cos() * 8 / 3)


@pytest.mark.parametrize(
    ("keywords", "message"), [({"options": {"tunes": 1}}, "no option 'tunes'"), ({"mode": "max-autotune"}, "no mode")]
)
def test_unknown_options_are_refused(keywords, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="shardwright", **keywords)(reals(2))

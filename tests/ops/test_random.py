"""The random ops have the right distributions, are independent of one another, and follow `torch.manual_seed`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import shardwright as sw
from shardwright.ops.random import threefry

COUNT = 100_000
UNLIKELY = 1e-4
"""The seed is fixed, so a p-value below this is a fault and not bad luck."""

CONTINUOUS = {
    "rand": (lambda x: torch.rand(x.shape), stats.uniform()),
    "rand_like": (lambda x: torch.rand_like(x, dtype=torch.float64), stats.uniform()),
    "uniform_": (lambda x: x.clone().uniform_(-2, 3), stats.uniform(-2, 5)),
    "randn": (lambda x: torch.randn(x.shape, dtype=torch.float64), stats.norm()),
    "randn_like": (torch.randn_like, stats.norm()),
    "normal_": (lambda x: x.clone().normal_(1, 3), stats.norm(1, 3)),
    "exponential_": (lambda x: x.clone().exponential_(2), stats.expon(scale=0.5)),
    "normal": (lambda x: torch.normal(x, 2.0), stats.norm(1, 2)),
}
DISCRETE = {
    "randint": (lambda x: torch.randint(7, x.shape), stats.randint(0, 7)),
    "randint from": (lambda x: torch.randint(-3, 2, x.shape), stats.randint(-3, 2)),
    "randint_like": (lambda x: torch.randint_like(x, 5), stats.randint(0, 5)),
    "randint_like from": (lambda x: torch.randint_like(x, 2, 5), stats.randint(2, 5)),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.3), stats.bernoulli(0.3)),
    "bernoulli_": (lambda x: x.clone().bernoulli_(0.9), stats.bernoulli(0.9)),
    "bernoulli_ by tensor": (lambda x: x.clone().bernoulli_(x[:1] * 0.6), stats.bernoulli(0.6)),
    "dropout": (lambda x: F.dropout(x, 0.75) / 4, stats.bernoulli(0.25)),
    "native_dropout": (lambda x: torch.native_dropout(x, 0.75, True)[0] / 4, stats.bernoulli(0.25)),
    "bfloat16": (lambda x: torch.rand_like(x, dtype=torch.bfloat16).float() * 256, stats.randint(0, 256)),
}


def draw_all(x):
    return {name: draw(x) for name, (draw, _) in (CONTINUOUS | DISCRETE).items()}


@functools.cache
def compiled(backend):
    return sw.jit(draw_all, backend=backend)


@functools.cache
def drawn(backend="c", seed=0):
    torch.manual_seed(seed)
    return compiled(backend)(torch.ones(COUNT))


def test_the_generator_gives_threefrys_known_answers():
    assert threefry(torch.tensor(0), torch.tensor(0)) == 0x9D1C5EC6
    assert threefry(torch.tensor(-1), torch.tensor(-1)) == 0xFD36D048


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name):
    assert stats.kstest(drawn()[name].numpy(), CONTINUOUS[name][1].cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions(name):
    distribution, (values, counts) = DISCRETE[name][1], drawn()[name].unique(return_counts=True)
    low, high = distribution.support()
    assert values.tolist() == list(range(low, high + 1))
    assert stats.chisquare(counts.numpy(), distribution.pmf(values.numpy()) * COUNT).pvalue > UNLIKELY


def test_draws_are_uncorrelated_across_ops_neighbours_and_seeds():
    series = [x.double() for seed in (0, 1) for x in drawn(seed=seed).values()]
    correlations = torch.corrcoef(torch.stack(series + [x.roll(1) for x in series])).fill_diagonal_(0)
    assert correlations.abs().max() < 5 / COUNT**0.5


def test_the_seed_decides_and_the_back_end_does_not():
    torch.testing.assert_close(drawn("reference"), drawn("c"), rtol=1e-5, atol=1e-5)
    torch.manual_seed(0)
    first, second = (compiled("c")(torch.ones(COUNT)) for _ in range(2))
    assert all(torch.equal(first[name], x) and not torch.equal(second[name], x) for name, x in drawn().items())


def test_certain_events():
    def certain(x):
        return x.clone().bernoulli_(0), x.clone().bernoulli_(1), torch.bernoulli(x), F.dropout(x, 1.0)

    x = torch.arange(COUNT).float() % 2
    torch.testing.assert_close(sw.jit(certain, backend="reference")(x), certain(x))


def test_native_dropout_draws_the_mask_that_dropout_draws():
    def with_gradient(dropout, x):
        x = x.detach().requires_grad_()
        y = dropout(x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), x)

    outcomes = []
    for dropout in (lambda x: F.dropout(x, 0.3), lambda x: torch.native_dropout(x, 0.3, True)[0]):
        torch.manual_seed(0)
        outcomes.append(sw.jit(functools.partial(with_gradient, dropout), backend="reference")(torch.arange(1.0, 99)))
    torch.testing.assert_close(*outcomes)
    assert 0 < outcomes[0][0].count_nonzero() < 98

"""The kinds of wrong answer that fusing compilers are known for."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from tests.fuse.compare import random, same_as_eager, threads


def shift_down(x):
    x[1:] = x[:-1].clone()


def shift_left(x):
    x[:, :-1] = x[:, 1:].clone() + 1


def transpose(x):
    x.copy_(x.T.clone() * 2)


def subtract_first_row(x):
    x -= x[0].clone()


def normalize(x):
    x /= x.sum(1, keepdim=True).abs() + 1


def keep_the_old_value(x):
    old = x.clone()
    x.mul_(2)
    return old, old.T + x


@pytest.mark.parametrize(
    "function", [shift_down, shift_left, transpose, subtract_first_row, normalize, keep_the_old_value]
)
def test_no_kernel_overwrites_what_it_still_needs(function):
    with threads(2):
        same_as_eager(function, random(520, 520))


def test_two_inputs_can_swap():
    def swap(x, y):
        old = x.clone()
        x.copy_(y + 1)
        y.copy_(old)

    same_as_eager(swap, random(40, 30), random(40, 30))


@pytest.mark.parametrize("columns", [1, 7, 33, 66])
def test_a_vector_tail_leaves_its_neighbours_alone(columns):
    def update(x):
        x.copy_(x.softmax(-1) + x)

    whole = random(7, columns, dtype=torch.float32)
    expected = whole.clone()
    sw.jit(update)(whole[1:6])
    update(expected[1:6])
    torch.testing.assert_close(whole, expected)
    assert torch.equal(whole[::6], expected[::6])


def test_strides_are_checked_on_each_call():
    function = sw.jit(lambda x: (x * 2).sum(1))
    row = random(1, 12)
    for x in (random(12, 12), row.expand(12, 12), random(12, 12).T, random(12, 30)[:, 3:27:2], row.T.expand(12, 12)):
        torch.testing.assert_close(function(x), (x * 2).sum(1))


def test_a_long_sum_keeps_its_precision():
    x = torch.rand(10**4) + 0.5
    means = sw.jit(lambda x: (x.mean(), x.mean(0)[0], x.T.mean(0)[0]))(x.expand(10**4, 10**4))
    expected = x.double().mean(), x[0].double(), x.double().mean()
    torch.testing.assert_close([mean.double() for mean in means], expected, rtol=1e-6, atol=0)


def test_softmax_of_a_large_scaled_input_is_finite():
    x = random(9, 70, dtype=torch.float32) * 1e12
    result = sw.jit(lambda x: (x * 0.3 + 0.7).softmax(-1))(x)
    assert torch.equal(result, F.one_hot(x.argmax(-1), 70).float())


def test_recomputed_dropout_has_one_mask():
    def step(x, weight):
        y = checkpoint(lambda x: F.dropout(x.exp(), 0.5) @ weight, x, use_reentrant=False)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    result, gradient = sw.jit(step)(random(30, 40, grad=True), torch.eye(40, dtype=torch.float64))
    assert 0.4 < (result == 0).double().mean() < 0.6
    torch.testing.assert_close(gradient, result)


def test_a_gradient_penalty():
    def step(x, weight):
        (slope,) = torch.autograd.grad(F.softplus(x * weight).softmax(-1).square().sum(), x, create_graph=True)
        return torch.autograd.grad((slope.norm(dim=1) - 1).square().mean(), (x, weight))

    same_as_eager(step, random(70, 33, grad=True), random(33, grad=True))


@pytest.mark.parametrize("length", [3, 9, 40, 4200])
def test_extremes_keep_nan_wherever_it_stands(length):
    x = random(4, length, dtype=torch.float32)
    x[0, 0] = x[1, length // 2] = x[2, -1] = torch.nan
    same_as_eager(lambda x: (x.amax(1), x.amin(1), x.amax(0)), x)

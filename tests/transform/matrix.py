"""Every transformation, as a map from a function of one tensor to another such function, so that any two compose."""

import contextlib
from unittest import mock

import torch
from torch import func
from torch.autograd import forward_ad

from shardwright.backends.c import backend


@contextlib.contextmanager
def kernel_launches():
    """Lists each launch of a generated kernel, of the programs that first run within the block."""
    launches, bind = [], backend._bind

    def counting(*args):
        launch = bind(*args)
        return lambda: launches.append(launch())

    with mock.patch.object(backend, "_bind", counting):
        yield launches


def pattern(like, phase=0.0):
    """Distinct values of mixed sign, without a draw."""
    return (torch.arange(like.numel(), dtype=like.dtype) * 1.7 + 0.3 + phase).sin().view(like.shape)


def scalar(f):
    def weighted(x):
        y = f(x)
        return (y * pattern(y)).sum()

    return weighted


def with_value(f):
    def both(x):
        gradient, value = func.grad_and_value(scalar(f))(x)
        return gradient * value

    return both


def pulled_back(f):
    def pull(x):
        y, back = func.vjp(f, x)
        return back(y.cos())[0]

    return pull


def pushed_forward(f):
    def push(x):
        y, tangent = func.jvp(f, (x,), (x.cos(),))
        return tangent + y

    return push


def linearized(f):
    def twice(x):
        y, linear = func.linearize(f, x)
        return y + linear(pattern(x)) * linear(x.cos())

    return twice


def dual(f):
    def push(x):
        with forward_ad.dual_level():
            y, tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos())))
        return tangent + y

    return push


def backward(f):
    def differentiate(x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(scalar(f)(x), x, create_graph=True)[0]

    return differentiate


TRANSFORMATIONS = {
    "grad": lambda f: func.grad(scalar(f)),
    "grad_and_value": with_value,
    "vjp": pulled_back,
    "jvp": pushed_forward,
    "linearize": linearized,
    "vmap": lambda f: lambda x: func.vmap(f, in_dims=-1)(torch.stack([x, x.cos(), -x], -1)),
    "jacfwd": func.jacfwd,
    "jacrev": func.jacrev,
    "hessian": lambda f: func.hessian(scalar(f)),
    "dual": dual,
    "backward": backward,
}

PLACES = {
    "around": lambda jit, outer, inner, f: jit(outer(inner(f))),
    "between": lambda jit, outer, inner, f: outer(jit(inner(f))),
    "within": lambda jit, outer, inner, f: outer(inner(jit(f))),
}
"""Where `jit` stands among two transformations."""


def function(x):
    return (x * x.sum()).sin() + x.flip(0).exp() * x


def point():
    return torch.tensor([0.4, -0.7], dtype=torch.float64)

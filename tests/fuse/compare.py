"""Runs a function compiled and eagerly, and compares the two."""

import contextlib
import copy

import pytest
import torch

import shardwright as sw
from shardwright import cache
from shardwright.backends import tuning


def random(*shape, dtype=torch.float64, grad=False):
    """Distinct values of mixed sign."""

    return torch.randn(shape, dtype=torch.float64).to(dtype).requires_grad_(grad)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def preferring(word):
    """Has the tuner find, without timing anything, that the candidates with this word in their names are fastest."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "_WORTH_TUNING", 0)
        patch.setattr(tuning, "_measure", lambda _, __, others, *___: {str(x): 0.5 for x in others if word in str(x)})
        patch.setattr(tuning, "_key", lambda *arguments, key=tuning._key: cache.digest(key(*arguments), word))
        yield


def with_gradients(function):
    """Takes a cotangent first, and gives the result and the gradient of each input that requires one."""

    def both(cotangent, *inputs):
        result = function(*inputs)
        return result.detach(), *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], cotangent)

    return both


def same_as_eager(function, *inputs, tolerance=1e-9, **options):
    """Checks the results, and what becomes of the inputs. Returns the lowered function."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    compiled = sw.jit(function, **options)
    actual, expected = compiled(*ours), function(*theirs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    return compiled.lower(*inputs)


def actions(lowered):
    """What the schedule does, such as ["kernel", "call matmul", "copy"]."""
    labels = [line[12:].partition(" (")[0] for line in lowered.schedule.splitlines()[1:] if line[:12].strip()]
    return ["kernel" if label.startswith("kernel") else label for label in labels]


def passes_over(lowered, name):
    """How many kernels read the input of that name."""
    return sum(f"{name}[" in nest for nest in lowered.kernels.nests)

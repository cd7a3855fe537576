"""Compares many small calls with eager PyTorch, all in one compiled function, since each build has a fixed cost."""

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

import shardwright as sw

BREADTH = int(os.environ.get("SHARDWRIGHT_TEST_BREADTH", "1"))
"""Multiplies the number of samples, wherever a test tries a fixed selection of many."""

_MISSTATED = {"2.11": ("fft.",), "2.14": ("native_group_norm",)}.get(torch.__version__[:4], ())
"""The ops whose fake kernels, from which we take the strides, disagree with their real ones in some release."""
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True, eq=False)
class Trial:
    """Its outcome is the results, the gradients if asked for, and the arguments as they are afterwards."""

    label: str
    function: Callable[..., Any]
    args: tuple
    kwargs: dict = field(default_factory=dict)
    backward: bool = False
    variable_numbers: bool = False
    """Whether floats among the arguments are inputs of the compiled function, and not constants."""

    @functools.cached_property
    def _flat(self):
        return pytree.tree_flatten((self.args, self.kwargs), is_leaf=lambda x: isinstance(x, torch.Size))

    def _is_input(self, leaf):
        return isinstance(leaf, torch.Tensor) or (self.variable_numbers and type(leaf) is float)

    def inputs(self, widened=False):
        return [_copy(leaf, widened) for leaf in self._flat[0] if self._is_input(leaf)]

    def run(self, inputs):
        if self.backward:
            inputs = [x.detach().requires_grad_() if _is_smooth(x) else x for x in inputs]
        given, (leaves, spec) = iter(inputs), self._flat
        args, kwargs = pytree.tree_unflatten([next(given) if self._is_input(x) else x for x in leaves], spec)
        results = [x for x in pytree.tree_leaves(self.function(*args, **kwargs)) if isinstance(x, torch.Tensor)]
        smooth = [x for x in results if x.requires_grad]
        gradients = []
        if smooth:
            wanting = [x for x in inputs if _is_smooth(x)]
            gradients = torch.autograd.grad(smooth, wanting, [*map(_weights, smooth)], allow_unused=True)
        return [x.detach() for x in results] + [x.detach().contiguous() for x in gradients if x is not None]

    def eager(self, widened=False):
        inputs = self.inputs(widened)
        with warnings.catch_warnings(action="ignore"):
            return self.run(inputs) + _tensors(inputs)

    @functools.cached_property
    def expected(self):
        """None if eager PyTorch refuses the call."""
        try:
            return self.eager()
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None


def _is_smooth(x):
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _tensors(inputs):
    return [x for x in inputs if isinstance(x, torch.Tensor)]


def _weights(like):
    """Of mixed sign, and exact in any dtype."""
    return ((torch.arange(like.numel()) * 5 & 15) - 6.5).view(like.shape).to(like.dtype)


def _copy(x, widened):
    """Keeps the strides."""
    if not isinstance(x, torch.Tensor):
        return x
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    memory = x.detach().as_strided((span,), (1,)).clone()
    return (memory.double() if widened and x.is_floating_point() else memory).as_strided(x.shape, x.stride())


def _run_all(trials, inputs):
    return [trial.run(own) for trial, own in zip(trials, inputs, strict=True)]


def faults(trials, backend):
    """A line for each trial whose outcome differs from eager's. Trials that eager refuses are left out."""
    trials = [trial for trial in trials if trial.expected is not None]
    inputs = [trial.inputs() for trial in trials]
    try:
        with warnings.catch_warnings(action="ignore"):
            outcomes = sw.jit(functools.partial(_run_all, trials), backend=backend)(inputs)
    except Exception as error:
        if len(trials) == 1:
            return [f"{trials[0].label}: {type(error).__name__}: {error}"]
        halves = faults(trials[: len(trials) // 2], backend) + faults(trials[len(trials) // 2 :], backend)
        return halves or [f"{[trial.label for trial in trials]} fail only together: {error!r}"]
    found = zip(trials, outcomes, inputs, strict=True)
    return [f"{t.label}: {fault}" for t, outcome, own in found if (fault := difference(t, outcome, own))]


def difference(trial, results, inputs):
    """How a call's results, and its inputs afterwards, differ from eager's. None if they do not."""
    outcome = results + _tensors(inputs)
    if len(outcome) != len(trial.expected):
        return f"{len(outcome)} tensors in place of {len(trial.expected)}"
    for position, (actual, expected) in enumerate(zip(outcome, trial.expected, strict=True)):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return f"tensor {position} is {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
        if _is_dense(expected) and _steps(actual) != _steps(expected) and not trial.label.startswith(_MISSTATED):
            return f"tensor {position} of {actual.shape} has strides {actual.stride()}, not {expected.stride()}"
        tolerance = max(_TOLERANCES.get(x.real.dtype, 0) for x in trial.expected) if _is_smooth(actual) else 0
        wrong = ~_near(actual, expected, tolerance)
        if wrong.any() and tolerance > _TOLERANCES[torch.float64] and not actual.is_complex():
            wrong &= ~_as_good_as_eager(trial, position, actual, tolerance)
        if wrong.any():
            return f"tensor {position} has {actual[wrong][:3].tolist()} in place of {expected[wrong][:3].tolist()}"
    return None


def _as_good_as_eager(trial, position, actual, tolerance):
    """Where rounding matters, float64 is the judge, and eager's own error is allowed."""
    try:
        exact = trial.eager(widened=True)[position]
    except RuntimeError:
        return torch.tensor(False)
    error = (trial.expected[position].double() - exact).abs().nan_to_num(0, 0).max()
    return _near(actual, exact, tolerance) | ((actual.double() - exact).abs() <= 2 * error)


def _near(actual, expected, tolerance):
    if not tolerance:
        return actual == expected
    wide = torch.complex128 if actual.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    typical = expected.abs().nan_to_num(0, 0).median().item() if expected.numel() else 0
    return torch.isclose(actual, expected, rtol=tolerance, atol=tolerance * max(typical, 1), equal_nan=True)


def _steps(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _is_dense(x):
    return x.numel() > 0 and x.permute(sorted(range(x.dim()), key=lambda dim: -x.stride(dim))).is_contiguous()


def check(trials, backend):
    assert any(trial.expected is not None for trial in trials), "eager PyTorch refuses every trial"
    found = faults(trials, backend)
    assert not found, "\n".join(found)

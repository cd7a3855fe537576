"""PyTorch's own samples of each op give eager's results at sizes other than those that they were captured with."""

import dataclasses
import functools
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

import shardwright as sw
from tests.ops.opinfos import NAMES, trials_of
from tests.ops.trials import BREADTH, difference
from tests.sampling import sample

SAMPLE = {"var_mean", "cumsum", "F.batch_norm", "F.nll_loss", "F.conv2d", "constant_pad_nd", "gather", "index_add"}


def _grown(x, size):
    """Each dimension of that size repeats its first three elements, so indices stay within range."""
    if not isinstance(x, torch.Tensor):
        return x
    for dim in (dim for dim in range(x.dim()) if x.shape[dim] == size):
        x = x.index_select(dim, torch.arange(size + 3) % size)
    return x


def variants(trial):
    """The trial with each of its sizes in turn made larger, where eager accepts that."""
    given = trial.args, trial.kwargs
    sizes = sorted({size for x in trial.inputs() if isinstance(x, torch.Tensor) for size in x.shape if size > 1})
    grown = [pytree.tree_map_only(torch.Tensor, functools.partial(_grown, size=size), given) for size in sizes]
    trials = [dataclasses.replace(trial, args=args, kwargs=kwargs) for args, kwargs in grown]
    return [trial for trial in trials if trial.expected is not None]


def resizable(name, count):
    return [trial for trial in trials_of(name, 5 * BREADTH) if variants(trial)][:count]


def outcome_at_other_sizes(trial, backend):
    """The first difference from eager, and the number of programs."""
    compiled = sw.jit(lambda inputs: trial.run(inputs), backend=backend, tune=0, dynamic=True)
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*fails with symbolic sizes")
        for variant in (trial, *variants(trial)):
            inputs = variant.inputs()
            if fault := difference(variant, compiled(inputs), inputs):
                return fault, len(compiled._runners)
    return None, len(compiled._runners)


@pytest.mark.parametrize("name", sample(NAMES, SAMPLE))
def test_samples(name):
    outcomes = {trial.label: outcome_at_other_sizes(trial, "c") for trial in resizable(name, 2 * BREADTH)}
    assert not {label: fault for label, (fault, _) in outcomes.items() if fault}
    assert name not in SAMPLE or any(programs == 1 for _, programs in outcomes.values())

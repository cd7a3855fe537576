"""Indexing by `arange` goes through a dimension in step with the result, and looks nothing up."""

import pytest
import torch

import shardwright as sw
from shardwright.ops.indexing import Gather
from tests.ops.trials import Trial, check

PICKS = torch.tensor([2, -1, 0, 2])
IN_STEP = {
    "a pick in each row": lambda x, at: x[torch.arange(4), at],
    "in each column": lambda x, at: x[at[:3], torch.arange(3)],
    "inner rows": lambda x, at: x[:, torch.arange(3), at[:3]],
    "several picks": lambda x, at: x[torch.arange(4)[:, None], at[None], at[:, None]],
    "as a mask is spread": lambda x, at: x[torch.arange(4)[:, None, None], (torch.arange(3) + 0)[None, None]],
    "transposed": lambda x, at: x[torch.arange(4), torch.arange(3)[:, None]],
    "a diagonal": lambda x, at: x[:3][torch.arange(3), torch.arange(3)],
    "one pick for all": lambda x, at: x[torch.arange(4), at[:1]],
}
OTHERS = {
    "too few": lambda x, at: x[torch.arange(3), at[:3]],
    "shifted": lambda x, at: x[torch.arange(4) - 1, at],
    "moved back": lambda x, at: x[torch.arange(4) + -1, at],
    "scaled": lambda x, at: x[torch.arange(4) * -1, at],
    "zeroed": lambda x, at: x[torch.arange(4) * 0, at],
    "folded": lambda x, at: x[torch.arange(4).view(2, 2), at[:2]],
}


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_results_and_gradients(backend):
    x = torch.randn(4, 3, 5, dtype=torch.float64)
    trials = [Trial(name, function, (x, PICKS), backward=True) for name, function in (IN_STEP | OTHERS).items()]
    assert all(trial.expected is not None for trial in trials)
    check(trials, backend)


@pytest.mark.parametrize(("name", "tables"), [("a pick in each row", [3]), ("as a mask is spread", [])])
def test_only_the_other_dimensions_are_tables(name, tables):
    nodes = sw.jit(IN_STEP[name]).lower(torch.randn(4, 3, 5), PICKS).program.nodes
    assert [node.operands[0].shape[node.op.dim] for node in nodes if isinstance(node.op, Gather)] == tables

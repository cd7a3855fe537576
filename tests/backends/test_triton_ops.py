"""A selection of the op tests, which every back end has to pass, through Triton's interpreter."""

import pytest
import torch

import shardwright as sw
from tests.ops.corners import GROUPS
from tests.ops.opinfos import NAMES, trials_of
from tests.ops.test_graphs import trial
from tests.ops.test_random import draw_all
from tests.ops.trials import BREADTH, check

pytest.importorskip("triton")

BATCHES = [NAMES[start : start + 40] for start in range(0, len(NAMES), 40)]


@pytest.mark.parametrize("names", BATCHES, ids=lambda names: f"{names[0]} to {names[-1]}")
def test_opinfo_samples(names):
    """Some of each op's, beginning at a different kind of dtype from one op to the next."""
    trials = [trials_of(name, 5 * BREADTH) for name in names]
    check([trial for position, own in enumerate(trials) for trial in own[position % min(len(own), 5) :: 5]], "triton")


@pytest.mark.parametrize("group", GROUPS)
def test_corners(group):
    check(group()[:: max(23 // BREADTH, 1)], "triton")


@pytest.mark.parametrize("writes", [False, True])
def test_random_programs(writes):
    check([trial(seed, writes) for seed in range(3 * BREADTH)], "triton")


def test_random_ops_draw_what_the_reference_draws():
    def drawn(backend):
        torch.manual_seed(0)
        return sw.jit(draw_all, backend=backend)(torch.ones(300))

    torch.testing.assert_close(drawn("triton"), drawn("reference"), rtol=1e-5, atol=1e-5)

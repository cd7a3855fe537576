"""Random programs and random ops through Triton's interpreter. The OpInfo samples in `tests/ops` run on it too."""

import pytest
import torch

import shardwright as sw
from tests.ops.test_graphs import trial
from tests.ops.test_random import draw_all
from tests.ops.trials import BREADTH, check

pytest.importorskip("triton")


@pytest.mark.parametrize("writes", [False, True])
def test_random_programs(writes):
    check([trial(seed, writes) for seed in range(3 * BREADTH)], "triton")


def test_random_ops_draw_what_the_reference_draws():
    def drawn(backend):
        torch.manual_seed(0)
        return sw.jit(draw_all, backend=backend)(torch.ones(300))

    torch.testing.assert_close(drawn("triton"), drawn("reference"), rtol=1e-5, atol=1e-5)

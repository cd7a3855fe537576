"""Generated loops around split state do what they do in eager code. `SWEEP_PROGRAMS` sets how many are run."""

import os

import pytest

from tests.integration.loops.generated import run_loop

PROGRAMS = int(os.environ.get("SWEEP_PROGRAMS", "4"))
AT_A_TIME = 24


@pytest.mark.parametrize("first", range(0, PROGRAMS, AT_A_TIME))
def test_aliases_edits_gathers_saves_and_loads_in_any_order(ranks, tmp_path, first):
    for seed in range(first, min(first + AT_A_TIME, PROGRAMS)):
        assert len(set(ranks(3).run(run_loop, seed, tmp_path / str(seed)))) == 1

"""The best-first search alone, with no first solution to lean on, finds the optimum at any prices."""

import math

import numpy as np
import pytest

from shardwright.solve import search
from shardwright.solve.watch import Infeasible
from tests.solve.problems import least_cost, reduced_record, small_problem, tangled_problem


@pytest.mark.parametrize("seed", range(100))
def test_best_first_matches_brute_force(seed):
    problem = small_problem(seed) if seed % 2 else tangled_problem(seed, nodes=6, choices=3)
    expected = least_cost(problem)
    for level in (0, 30):
        try:
            record = reduced_record(problem)
        except Infeasible:
            assert expected == math.inf
            return
        if not record.settle_if_empty():
            search.best_first(record, level * np.random.default_rng(seed).random(len(record.network.memory.room)))
        assert record.cost == pytest.approx(expected, rel=1e-9, abs=1e-15)
        assert record.lower_bound == pytest.approx(expected, rel=1e-9, abs=1e-15)


def test_a_search_that_runs_out_of_memory_keeps_a_valid_bound(monkeypatch):
    problem = tangled_problem(0, nodes=8, choices=3)
    monkeypatch.setattr(search, "MOST_BYTES", 2 * search.STATE_BYTES)
    record = reduced_record(problem)
    search.best_first(record, np.zeros(len(record.network.memory.room)))
    assert record.best is None
    assert record.network.floor() < record.lower_bound <= least_cost(problem)

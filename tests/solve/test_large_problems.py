"""Problems that are too large for brute force, and that presolve cannot finish."""

import math

import pytest

from shardwright.solve import driver, relaxation, solve
from tests.solve.problems import fits, solve_by_ilp, tangled_problem
from tests.solve.training import training_problem


@pytest.fixture
def cramped(monkeypatch):
    """Budgets so small that a small problem takes the path of a large one."""
    monkeypatch.setattr(relaxation, "EXACT_WORK", 0)
    monkeypatch.setattr(relaxation, "LARGEST_TABLE", 16)
    monkeypatch.setattr(driver, "SMALL_PROGRAM", 60)
    monkeypatch.setattr(driver, "MOST_PATIENCE", 1)


@pytest.mark.parametrize("seed", range(5))
def test_the_optimum_is_that_of_the_integer_program_and_every_reported_bound_is_valid(seed, cramped):
    problem = tangled_problem(seed, nodes=10, choices=4)
    expected = solve_by_ilp(problem, time_limit=60, gap=0).cost
    reports = []
    solution = solve(problem, time_limit=60, gap=0, progress=reports.append)
    assert solution.cost == expected
    assert solution.lower_bound == pytest.approx(expected)
    assert fits(problem, solution.choices)
    assert all(report.lower_bound - 1e-6 <= expected <= report.cost for report in reports)


def test_a_stalled_search_ends_unproved_and_the_same_each_time(cramped):
    problem = tangled_problem(1, nodes=24, choices=5)
    first, second = (solve(problem, time_limit=math.inf, gap=1e-2) for _ in range(2))
    assert first == second
    assert first.feasible
    assert first.lower_bound < 0.99 * first.cost


@pytest.mark.parametrize("room", [0.02, 0.9])
def test_a_training_graph_is_solved_as_well_as_by_the_integer_program(room):
    problem = training_problem(layers=3, axes=1, room=room)
    exact, found = solve_by_ilp(problem, time_limit=60), solve(problem, time_limit=60)
    assert fits(problem, found.choices)
    assert found.lower_bound <= exact.cost * (1 + 1e-9)
    assert found.cost == pytest.approx(exact.cost, rel=1e-3)


def test_two_mesh_axes_under_memory_pressure_end_near_the_bound():
    problem = training_problem(layers=8, axes=2, room=0.01)
    solution = solve(problem, time_limit=60, gap=1e-2)
    assert fits(problem, solution.choices)
    assert solution.cost <= 1.05 * solution.lower_bound

"""Random problems, and the brute force that solves the small ones."""

import itertools
import math
from collections.abc import Iterator
from unittest import mock

import numpy as np

from shardwright.solve import Edge, Problem, Solution, Usage, driver, solve
from shardwright.solve.ilp import solve_ilp


def small_problem(seed: int) -> Problem:
    """Has ties, forbidden choices, followers, repeated and self edges, and limits that may be impossible."""
    random = np.random.default_rng(seed)
    groups = int(random.integers(1, 8))
    ties = [*range(groups), *random.integers(groups, size=random.integers(3)).tolist()]
    sizes = random.choice([1, 2, 3, 4], size=groups, p=[0.1, 0.3, 0.4, 0.2])[ties]
    forbidden, unit, least = random.choice([0, 0.05, 0.2]), random.choice([1, 1e-7, 1e9]), random.choice([0, 0, -9])

    def costs(*shape: int) -> np.ndarray:
        values = np.where(random.random(shape) < forbidden, np.inf, random.integers(least, 20, shape) * unit)
        values.flags.writeable = False
        return values

    edges = []
    for source, target in random.integers(len(ties), size=(random.integers(4 * len(ties)), 2)).tolist():
        table = costs(sizes[source], sizes[target])
        if random.random() < 0.05:
            follows = random.integers(sizes[target], size=(sizes[source], 1))
            table = np.where(follows == np.arange(sizes[target]), table, np.inf)
        edges += [Edge(source, target, table)] * int(random.integers(1, 3))
    resources = int(random.integers(4))
    usages = [
        Usage(node, start, start + int(random.integers(30)), random.integers(9, size=(sizes[node], resources)) * 1.0)
        for node, start in random.integers([len(ties), 40], size=(random.integers(4 * len(ties)), 2)).tolist()
    ]
    nodes = [costs(size) for size in sizes]
    peak = Problem(nodes, edges, usages, np.zeros(resources)).peak(random.integers(sizes).tolist())
    return Problem(nodes, edges, usages, np.maximum(peak + random.integers(-2, 3, resources), 1), ties)


def tangled_problem(seed: int, *, nodes: int, choices: int) -> Problem:
    """Has too many edges for the reductions, and two resources that the cheap choices use most of."""
    random = np.random.default_rng(seed)
    costs = list(random.integers(100, size=(nodes, choices)) * 1.0)
    edges = [
        Edge(source, target, np.where(table < 3, np.inf, table))
        for source, target in random.integers(nodes, size=(3 * nodes, 2)).tolist()
        for table in [random.integers(60, size=(choices, choices)) * 1.0]
    ]
    usages = [
        Usage(node, start, start + nodes, (100 - costs[node])[:, None] + random.integers(50, size=(choices, 2)))
        for node, start in enumerate(random.integers(2 * nodes, size=nodes).tolist())
    ]
    free = Problem(costs, edges, usages, np.zeros(2))
    limits = (free.peak([own.argmin() for own in costs]) + 2 * free.peak([own.argmax() for own in costs])) // 3
    return Problem(costs, edges, usages, limits)


def allowed_choices(problem: Problem) -> Iterator[tuple[float, list[int]]]:
    """Every assignment that respects the ties and has a finite cost, with that cost."""
    labels = problem.ties or range(len(problem.costs))
    sizes = {label: len(costs) for label, costs in zip(labels, problem.costs, strict=True)}
    for picks in itertools.product(*map(range, sizes.values())):
        by_label = dict(zip(sizes, picks, strict=True))
        choices = [by_label[label] for label in labels]
        if (cost := problem.cost(choices)) < math.inf:
            yield cost, choices


def fits(problem: Problem, choices: list[int] | tuple[int, ...]) -> bool:
    return bool((problem.peak(choices) <= problem.limits).all())


def least_cost(problem: Problem) -> float:
    return next((cost for cost, choices in sorted(allowed_choices(problem)) if fits(problem, choices)), math.inf)


def solve_by_ilp(problem: Problem, **options) -> Solution:
    """Solves with one integer program over the whole presolved problem, which the solver itself keeps for parts."""
    with mock.patch.object(driver, "_optimise", solve_ilp):
        return solve(problem, **options)

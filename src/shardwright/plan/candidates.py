"""Searches one mesh: alternates between choosing the program and choosing the shares, within the memory limits."""

import functools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from shardwright.cluster import Cluster, Mesh
from shardwright.fuse import storage_of
from shardwright.ir import Boundary, Kind, Program
from shardwright.plan.balance import alike_members, balance, separate_parts, with_shares
from shardwright.plan.choices import Choices
from shardwright.plan.costs import Costs
from shardwright.plan.distributed import Distributed, distribute
from shardwright.plan.estimate import Estimate, estimate
from shardwright.plan.factors import Factors
from shardwright.plan.formulation import Formulation, Menu
from shardwright.plan.graph import Graph
from shardwright.plan.order import order
from shardwright.plan.placement import ONE_DEVICE, Floats, Placement, Shares, Split, replaced, splits
from shardwright.plan.recompute import blocks_of, recompute
from shardwright.plan.request import Request
from shardwright.plan.restrictions import Restrictions
from shardwright.plan.routes import Routes
from shardwright.solve import Problem, Solution, least_usage, solve

_GAIN = 0.005
"""A smaller fall in the predicted time than this fraction is not worth another round."""
_ROUNDS = 4
_TIGHT_BUDGET = 0.02
"""Of the smallest device's memory: what may be held early for overlap, when memory is short."""
_SHORTEST_SOLVE = 1.0
_MOST_MOVED = 16


class Variants:
    """A program with each number of its blocks recomputed, analysed once for all meshes."""

    def __init__(self, program: Program, boundary: Boundary, pinned: Mapping[str, Placement]) -> None:
        self.program, self.boundary, self.pinned = program, boundary, pinned
        self.graph = functools.cache(lambda count: Graph(recompute(program, count), boundary))
        self.factors = functools.cache(self._factors)

    @functools.cached_property
    def blocks(self) -> int:
        return len(blocks_of(self.program))

    def _factors(self, count: int) -> Factors:
        program = self.graph(count).program
        named = [(x, x.name) for x in program.inputs] + [
            (program.outputs[i], n) for i, n in self.boundary.created.items()
        ]
        return Factors(program, [(x, split) for x, name in named for split in splits(self.pinned.get(name, ()))])


@dataclass(frozen=True)
class Candidate:
    graph: Graph
    costs: Costs
    recomputed: int
    choices: Choices
    budget: float
    distributed: Distributed
    estimate: Estimate
    limits: Floats

    @property
    def pressure(self) -> float:
        return float((self.estimate.peak / self.limits).max())

    @property
    def fits(self) -> bool:
        return self.pressure <= 1

    @property
    def badness(self) -> tuple[float, float]:
        """Any candidate that fits beats any that does not."""
        return max(self.pressure, 1), self.estimate.step_time


def best(*candidates: Candidate | None) -> Candidate:
    return min((candidate for candidate in candidates if candidate is not None), key=lambda c: c.badness)


class Search:
    def __init__(self, variants: Variants, cluster: Cluster, mesh: Mesh, request: Request, deadline: float) -> None:
        self.variants, self.mesh, self.request, self.deadline = variants, mesh, request, deadline
        self.costs = Costs(cluster, mesh)
        self.routes = Routes(self.costs)
        self.limits = np.array(request.limits(cluster), dtype=float)[list(mesh.ranks)]
        self.fixed = request.fixed_shares()
        self.solve_seconds = 0.0
        program = variants.program
        heaviest = max(
            (n for n in program.nodes if n.op.kind is Kind.LIBRARY and n.results),
            key=lambda n: n.op.flops(n),
            default=None,
        )
        self.rates = self.costs.rates(heaviest.results[0].dtype if heaviest else torch.float32)
        self.by_speed, self.by_memory = self._by(self.rates), self._by(self.limits)

    def _by(self, amounts: Floats) -> tuple[Shares, ...]:
        """Shares in proportion to the weakest device in each slice of the mesh."""
        grid, axes = amounts.reshape(self.mesh.shape), range(len(self.mesh.shape))
        return self.fixed or tuple(
            Shares.of(grid.min(axis=tuple(a for a in axes if a != axis)).tolist()) for axis in axes
        )

    def menu(self, recomputed: int, compute: tuple[Shares, ...], state: tuple[Shares, ...]) -> Menu:
        request = self.request
        restricted = request.pin or request.strategy != "auto"
        allowed = Restrictions(self.variants.graph(recomputed), request.pin, request.strategy) if restricted else None
        return Menu(compute, state, self.variants.pinned, allowed)

    def evaluate(self, recomputed: int, choices: Choices, tight: bool) -> Candidate:
        graph = self.variants.graph(recomputed)
        loose = distribute(graph, choices, self.routes)
        budget = float(self.limits.min()) * (_TIGHT_BUDGET if tight else 1)
        ordered = order(loose, self.costs, storage_of(loose.program).stored, budget)
        return Candidate(
            graph, self.costs, recomputed, choices, budget, ordered, estimate(ordered, self.costs), self.limits
        )

    def _solve(self, problem: Problem, least: bool = False) -> Solution:
        started = time.monotonic()
        limit = max(_SHORTEST_SOLVE, (self.deadline - started) / 4)
        report = self.request.progress and functools.partial(self.request.progress, f"mesh {self.mesh.shape}")
        solution = (
            least_usage(problem, limit) if least else solve(problem, time_limit=limit, gap=_GAIN, progress=report)
        )
        self.solve_seconds += time.monotonic() - started
        if solution.interrupted:
            raise KeyboardInterrupt
        return solution

    def _formulate(self, recomputed: int, menu: Menu, limited: bool) -> Formulation:
        return Formulation(
            self.variants.graph(recomputed), self.variants.factors(recomputed), self.routes, menu, limited
        )

    def unlimited(self, compute: tuple[Shares, ...]) -> Candidate:
        """The fastest program, whatever memory it takes."""
        formulation = self._formulate(0, self.menu(0, compute, compute), False)
        return self.evaluate(0, formulation.choices(self._solve(formulation.problem(self.limits)).choices), False)

    def limited(
        self, recomputed: int, compute: tuple[Shares, ...], state: tuple[Shares, ...], least: bool = False
    ) -> Candidate:
        """The solver counts memory roughly, so its limits are corrected by what a walk through its answer finds."""
        formulation = self._formulate(recomputed, self.menu(recomputed, compute, state), True)
        limits, found, previous = self.limits, None, None
        for attempt in range(1 if least else _ROUNDS):
            problem = formulation.problem(limits)
            solution = self._solve(problem, least)
            if solution.choices == previous:
                break
            candidate = self.evaluate(recomputed, formulation.choices(solution.choices), True)
            found, previous = best(found, candidate), solution.choices
            error = candidate.estimate.peak - formulation.spread(problem.peak(solution.choices))
            corrected = np.maximum(self.limits * (1 - 0.01 * attempt) - error, 0.01 * self.limits)
            if not (candidate.fits or solution.feasible) or (
                candidate.fits and (attempt or (corrected < 1.05 * limits).all())
            ):
                break
            limits = corrected
        return best(found)

    def run(self, bound: float = np.inf) -> Candidate | None:
        """The best candidate on this mesh, or None if it is sure to take longer than `bound` seconds."""
        found = self.unlimited(self.by_speed)
        if found.estimate.step_time > 1.5 * bound:
            return None
        if not found.fits:
            if found.estimate.step_time > bound:
                return None
            found = best(found, *self._under_pressure(found.estimate.step_time))
        return self._share_out(self.improve(found))

    def _under_pressure(self, fastest: float) -> Iterator[Candidate]:
        """Stores state by memory, then recomputes more and more blocks, then computes by memory too."""
        blocks = self.variants.blocks
        for compute in dict.fromkeys([self.by_speed, self.by_memory]):
            tried = {0: self.limited(0, compute, self.by_memory)}
            # Recomputing everything adds about a third, so it cannot beat a plan that is already this close.
            if blocks and not (tried[0].fits and tried[0].estimate.step_time < 1.05 * fastest):
                tried[blocks] = self.limited(blocks, compute, self.by_memory)
                low, high = 0, blocks
                while high - low > max(1, blocks // 4) and tried[high].fits and time.monotonic() < self.deadline:
                    middle = (low + high) // 2
                    tried[middle] = self.limited(middle, compute, self.by_memory)
                    better = tried[middle].badness < tried[high].badness
                    low, high = (low, middle) if better else (middle, high)
            yield from tried.values()
            if any(candidate.fits for candidate in tried.values()):
                return

    def smallest(self) -> Candidate:
        return self.improve(self.limited(self.variants.blocks, self.by_memory, self.by_memory, least=True), rounds=1)

    def improve(self, found: Candidate, rounds: int = _ROUNDS) -> Candidate:
        """Alternates between shares for the program and a program for the shares, while the prediction falls."""
        uneven = [a for a in range(len(self.mesh.shape)) if len(alike_members(self.costs, self.limits, a)) > 1]
        if self.fixed or self.variants.pinned or not uneven:
            return found
        compute, current = list(self.by_speed), found
        for round_ in range(rounds):
            before, tight = found, current.budget < self.limits.min() or not current.fits
            for axis in uneven:
                parts = self.evaluate(current.recomputed, separate_parts(current.graph, current.choices, axis), tight)
                shares = balance(parts.distributed, parts.estimate, self.costs, self.limits, axis)
                changed = with_shares(
                    parts.choices, axis, lambda _, s, new=shares: new.get(s.shares) or Shares.of(s.shares.fractions)
                )  # type: ignore[misc]
                compute[axis] = next(iter(shares.values()), compute[axis])
                current = best(current, self.evaluate(current.recomputed, changed, tight))
            found = best(found, current)
            gained = (
                found.pressure < before.pressure
                if not before.fits
                else found.estimate.step_time < (1 - _GAIN) * before.estimate.step_time
            )
            if not gained or round_ == rounds - 1 or time.monotonic() > self.deadline:
                break
            current = (
                self.limited(found.recomputed, tuple(compute), self.by_memory)
                if tight
                else self.unlimited(tuple(compute))
            )
            found = best(found, current)
        return found

    def _share_out(self, found: Candidate) -> Candidate:
        """Ops that run on one device all start on the fastest. Moves each to the next fastest, if that one is free."""
        alone = [
            (node, axis)
            for node, strategy in found.choices.strategies.items()
            for axis, choice in enumerate(strategy)
            if isinstance(choice, Split) and choice.dim == ONE_DEVICE
        ]
        taken: dict[int, int] = {}
        for node, axis in sorted(alone, key=lambda pair: -pair[0].op.flops(pair[0]))[1:_MOST_MOVED]:
            ranking = np.argsort(-np.array(self.by_speed[axis].fractions), kind="stable")
            turn = (taken.get(axis, 0) + 1) % len(ranking)
            owner = Split(ONE_DEVICE, 1, 1, Shares.only(int(ranking[turn]), len(ranking)))
            strategies = {**found.choices.strategies, node: replaced(found.choices.strategies[node], axis, owner)}  # type: ignore[arg-type]
            moved = self.evaluate(
                found.recomputed, replace(found.choices, strategies=strategies), found.budget < self.limits.min()
            )
            if moved.badness < found.badness or turn == 0:
                found, taken[axis] = best(found, moved), turn
        return found

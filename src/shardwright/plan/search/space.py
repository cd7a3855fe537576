"""The search space: the strategies that each node may take, and the placements of each tensor of state."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from shardwright.cluster import Mesh
from shardwright.ir import Node, Phase, QualifiedName, State, StateRole, Value
from shardwright.ir.structure import Rows
from shardwright.plan.search.constraints import Constraints
from shardwright.sharding.batch import local_batch_shares, row_placements
from shardwright.sharding.factors import Factorization, Factors
from shardwright.sharding.graph import ShardingGraph, is_half
from shardwright.sharding.placement import Partial, Placement, Shares, splits
from shardwright.sharding.strategies import (
    Linear,
    Strategy,
    can_run_on_one_device,
    enumerate_strategies,
    on_one_device,
    placements,
)

_MOST_OPTIONS = 128
"""For one node, before shares and partial sums multiply them. It binds on three axes, where four factors are kept."""

T = TypeVar("T")
PerAxis = tuple[Shares, ...]
StrategyFilter = Callable[[Node, Sequence[Strategy]], Sequence[Strategy]]


class Options(tuple[T, ...]):
    """A list of strategies or placements that is compared by identity, since many nodes share the same long one."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class SearchSpace:
    def __init__(
        self,
        graph: ShardingGraph,
        factors: Factors,
        compute: PerAxis,
        state: PerAxis,
        pinned: Mapping[str, Placement] = {},
        constraints: Constraints | None = None,
        preferred: StrategyFilter | None = None,
    ) -> None:
        """Work is split by the `compute` shares of each axis. State, and the optimizer's work on it, may also be split
        by the `state` shares. The user's `constraints` narrow the options, and `preferred` narrows them further."""
        self.graph, self.factors, self.compute, self.state = graph, factors, compute, state
        self.pinned, self.constraints, self.preferred = pinned, constraints, preferred
        self.intern = functools.cache(Options)
        self._enumerate = functools.cache(self._list_options)
        self._pinned_by_module: dict[QualifiedName, list[Placement]] = defaultdict(list)
        for each in (*graph.boundary.created.values(), *graph.state.values()):
            self._pinned_by_module[each.module] += [pinned[each.name]] if each.name in pinned else []

    def placements(self, value: Value, state: State) -> Options[Placement]:
        if state.name in self.pinned:
            return self.intern((self.pinned[state.name],))
        # State keeps its dtype, so a half-precision gradient has to be summed before it is stored.
        extras = ((Partial(),) * (state.role is StateRole.GRADIENT and not is_half(value)),) * len(self.compute)
        options = self._enumerate(self.factors.of_value(value), self._shares(True, state.module), extras)
        return self.intern(tuple(self.constraints.placements(state, value, options))) if self.constraints else options

    def row_placements(self, value: Value, rows: Rows, mesh: Mesh) -> Options[Placement]:
        """A local batch enters split as the work is, or as the ranks pass it."""
        shares = [tuple(dict.fromkeys(pair)) for pair in zip(self.compute, local_batch_shares(rows, mesh), strict=True)]
        return self.intern(row_placements(rows, self.factors.of_dim(value, rows.dim), shares))

    def strategies(self, node: Node, linear: Sequence[Linear]) -> Options[Strategy]:
        extras = tuple((on_one_device(x),) if can_run_on_one_device(node) else tuple(linear) for x in self.compute)
        shares = self._shares(node.origin.phase is Phase.OPTIMIZER, node.origin.path)
        options = self._enumerate(self.factors.of_node(node), shares, extras)
        if not node.op.any_precision:
            options = self.intern(tuple(strategy for strategy in options if not _rounds_parts(node, strategy)))
        if self.constraints:
            options = self.intern(tuple(self.constraints.strategies(node, options)))
        return self.intern(tuple(self.preferred(node, options))) if self.preferred else options

    def _shares(self, for_state: bool, module: QualifiedName) -> tuple[tuple[Shares, ...], ...]:
        """The shares on offer for each axis. Work on a module's pinned state may also be split as that state is."""
        offered = []
        for axis, (compute, state) in enumerate(zip(self.compute, self.state, strict=True)):
            pinned = splits(placement[axis] for placement in self._pinned_by_module.get(module, ()))
            offered.append(tuple(dict.fromkeys([compute, *[state] * for_state, *(split.shares for split in pinned)])))
        return tuple(offered)

    def _list_options(
        self,
        factors: tuple[Factorization, ...],
        shares: tuple[tuple[Shares, ...], ...],
        extras: tuple[tuple[object, ...], ...],
    ) -> Options[Any]:
        """An axis with one member offers nothing but replication."""
        active = [len(each.fractions) > 1 for each in self.compute]
        most = math.floor(_MOST_OPTIONS ** (1 / max(sum(active), 1))) - 1
        offered = (
            tuple(x if is_active else () for x, is_active in zip(per_axis, active, strict=True))
            for per_axis in (shares, extras)
        )
        return self.intern(enumerate_strategies(_outermost(factors, most), *offered))


def _rounds_parts(node: Node, strategy: Strategy) -> bool:
    """Whether the strategy would round partial sums to half precision."""
    given = zip(node.results, placements(node.signature, strategy)[1], strict=True)
    return any(is_half(result) and Partial() in placement for result, placement in given)


def _outermost(factors: tuple[Factorization, ...], most: int) -> tuple[Factorization, ...]:
    """Keeps the first factors of each dimension. A tiny one, such as the 3 of fused QKV, does not hide the next."""
    ranked = sorted(
        (sum(size > 3 for _, size in own[:position]), -factor[1], dim, factor)
        for dim, own in enumerate(factors)
        for position, factor in enumerate(own)
    )
    kept = {(dim, factor) for _, _, dim, factor in ranked[:most]}
    return tuple(tuple(factor for factor in own if (dim, factor) in kept) for dim, own in enumerate(factors))

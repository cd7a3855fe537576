"""What the planner may choose from: the strategies of each node, and the placements of each tensor of state."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright.cluster import Mesh
from shardwright.ir import Node, Phase, Value
from shardwright.ir.boundary import Rows, owner_of
from shardwright.plan.factors import Factors, Pieces
from shardwright.plan.graph import Graph, is_half
from shardwright.plan.rows import entrances, own_shares
from shardwright.plan.strategies import Linear, Strategy, alone_on, can_run_alone, enumerate_strategies, placements
from shardwright.sharding.placement import Partial, Placement, Shares, splits

_MOST_OPTIONS = 128
"""Before shares and partial sums multiply them. It binds on three axes, where a node keeps four factors."""

Allowed = Callable[[Node | Value, Sequence[Any]], Sequence[Any]]


class Options(tuple[Any, ...]):
    """A list of strategies or placements that is compared by identity, since many nodes share the same long one."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class Menu:
    def __init__(
        self,
        graph: Graph,
        factors: Factors,
        compute: tuple[Shares, ...],
        state: tuple[Shares, ...],
        pinned: Mapping[str, Placement],
        allowed: Allowed | None,
    ) -> None:
        """Work is dealt by the `compute` shares of each axis. State, and the optimizer's work on it, may also be dealt
        by the `state` shares. `allowed` narrows the options further."""
        self.graph, self.factors, self.pinned, self.allowed = graph, factors, pinned, allowed
        self.compute, self.state = compute, state
        self.intern = functools.cache(Options)
        self._enumerate = functools.cache(self._list_options)
        self._active = [len(shares.fractions) > 1 for shares in compute]
        self._pinned_in: dict[str, list[Placement]] = defaultdict(list)
        for name, placement in pinned.items():
            self._pinned_in[owner_of(name)].append(placement)

    def placements(self, value: Value, name: str) -> Options:
        if name in self.pinned:
            return self.intern((self.pinned[name],))
        # State keeps its dtype, so a half-precision gradient has to be summed before it is stored.
        extras = ((Partial(),) * (name in self.graph.boundary.gradients and not is_half(value)),) * len(self.compute)
        options = self._enumerate(self.factors.of_value(value), self._shares(True, owner_of(name)), extras)
        return self._narrow(Value(value.type, name=name), options)

    def entrances(self, value: Value, rows: Rows, mesh: Mesh) -> Options:
        """For an input that arrives split: as the work is dealt, or as the ranks bring it."""
        menus = [tuple(dict.fromkeys(pair)) for pair in zip(self.compute, own_shares(rows, mesh), strict=True)]
        return self.intern(entrances(rows, self.factors.of_value(value)[rows.dim], menus))

    def strategies(self, node: Node, linear: Sequence[Linear]) -> Options:
        extras = tuple((alone_on(shares),) if can_run_alone(node) else tuple(linear) for shares in self.compute)
        shares = self._shares(node.origin.phase is Phase.OPTIMIZER, node.origin.module)
        options = self._enumerate(self.factors.of_node(node), shares, extras)
        if not node.op.any_precision:
            options = self.intern(tuple(strategy for strategy in options if not _rounds_parts(node, strategy)))
        return self._narrow(node, options)

    def _shares(self, for_state: bool, module: str) -> tuple[tuple[Shares, ...], ...]:
        """Work on a module's pinned state may also be dealt as that state is."""
        menus = []
        for axis, (compute, state) in enumerate(zip(self.compute, self.state, strict=True)):
            pinned = splits(placement[axis] for placement in self._pinned_in.get(module, ()))
            menus.append(tuple(dict.fromkeys([compute, *[state] * for_state, *(split.shares for split in pinned)])))
        return tuple(menus)

    def _list_options(self, pieces: tuple[Pieces, ...], shares: Any, extras: Any) -> Options:
        most = math.floor(_MOST_OPTIONS ** (1 / max(sum(self._active), 1))) - 1
        shares, extras = (
            [each if active else () for each, active in zip(x, self._active, strict=True)] for x in (shares, extras)
        )
        return self.intern(enumerate_strategies(_outermost(pieces, most), tuple(shares), tuple(extras)))

    def _narrow(self, subject: Node | Value, options: Options) -> Options:
        return self.intern(tuple(self.allowed(subject, options))) if self.allowed else options


def _rounds_parts(node: Node, strategy: Strategy) -> bool:
    given = zip(node.results, placements(node.signature, strategy)[1], strict=True)
    return any(is_half(result) and Partial() in placement for result, placement in given)


def _outermost(pieces: tuple[Pieces, ...], most: int) -> tuple[Pieces, ...]:
    """Keeps the first factors of each dimension. A tiny one, such as the 3 of fused QKV, does not hide the next."""
    ranked = sorted(
        (sum(size > 3 for _, size in own[:position]), -piece[1], dim, piece)
        for dim, own in enumerate(pieces)
        for position, piece in enumerate(own)
    )
    kept = {(dim, piece) for _, _, dim, piece in ranked[:most]}
    return tuple(tuple(piece for piece in own if (dim, piece) in kept) for dim, own in enumerate(pieces))

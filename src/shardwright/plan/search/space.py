"""What the planner may choose from: the strategies of each node, and the placements of each tensor of state."""

import fnmatch
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright.cluster import Mesh
from shardwright.errors import Error
from shardwright.ir import Node, Phase, Value
from shardwright.ir.structure import Rows, owner_of
from shardwright.plan.request import Pin
from shardwright.sharding.batch import local_batch_shares, row_placements
from shardwright.sharding.factors import Factorization, Factors
from shardwright.sharding.graph import ShardingGraph, is_half
from shardwright.sharding.placement import Partial, Placement, Shares, Split, splits
from shardwright.sharding.strategies import (
    Linear,
    Strategy,
    can_run_on_one_device,
    enumerate_strategies,
    on_one_device,
    placements,
)

_MOST_OPTIONS = 128
"""Before shares and partial sums multiply them. It binds on three axes, where a node keeps four factors."""

OptionFilter = Callable[[Node | Value, Sequence[Any]], Sequence[Any]]


class Options(tuple[Any, ...]):
    """A list of strategies or placements that is compared by identity, since many nodes share the same long one."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class SearchSpace:
    def __init__(
        self,
        graph: ShardingGraph,
        factors: Factors,
        compute: tuple[Shares, ...],
        state: tuple[Shares, ...],
        pinned: Mapping[str, Placement],
        allowed: OptionFilter | None,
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
        menus = [tuple(dict.fromkeys(pair)) for pair in zip(self.compute, local_batch_shares(rows, mesh), strict=True)]
        return self.intern(row_placements(rows, self.factors.of_value(value)[rows.dim], menus))

    def strategies(self, node: Node, linear: Sequence[Linear]) -> Options:
        extras = tuple(
            (on_one_device(shares),) if can_run_on_one_device(node) else tuple(linear) for shares in self.compute
        )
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

    def _list_options(self, pieces: tuple[Factorization, ...], shares: Any, extras: Any) -> Options:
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


def _outermost(pieces: tuple[Factorization, ...], most: int) -> tuple[Factorization, ...]:
    """Keeps the first factors of each dimension. A tiny one, such as the 3 of fused QKV, does not hide the next."""
    ranked = sorted(
        (sum(size > 3 for _, size in own[:position]), -piece[1], dim, piece)
        for dim, own in enumerate(pieces)
        for position, piece in enumerate(own)
    )
    kept = {(dim, piece) for _, _, dim, piece in ranked[:most]}
    return tuple(tuple(piece for piece in own if (dim, piece) in kept) for dim, own in enumerate(pieces))


def pin_for(pins: Mapping[str, Pin], name: str) -> list[Pin]:
    """The pin that holds for a tensor, if any: the last that matches. It may leave out the model's own name."""
    return [pin for key, pin in pins.items() if any(fnmatch.fnmatchcase(name, x + key) for x in ("", "*."))][-1:]


def satisfies_pin(placement: Placement, pin: Pin, value: Value) -> bool:
    dims = pin if isinstance(pin, tuple) else (pin,) * len(placement)
    if any(dim is not None and not -value.rank <= dim < value.rank for dim in dims):
        raise Error(f"pin gives {value.name} dimension {pin}, but it has only {value.rank} dimensions.")
    wanted = [None if dim is None else dim % value.rank for dim in dims]
    return [entry and getattr(entry, "dim", -1) for entry in placement] == wanted


class Constraints:
    def __init__(self, graph: ShardingGraph, pins: Mapping[str, Pin], strategy: str) -> None:
        self.graph, self.strategy = graph, strategy
        self.pins: dict[str, Pin] = {}
        state = [value for value in graph.program.inputs if value in graph.state]
        for pattern, pin in pins.items():
            matches = [value for value in state if pin_for({pattern: pin}, value.name)]
            if not matches:
                some = ", ".join(value.name for value in state[:4])
                raise Error(f"pin names {pattern!r}, but the step has no such parameter. Its state begins with {some}.")
            self.pins.update((value.name, pin) for value in matches)
        self.rows = _loops_over_rows(graph) if strategy != "auto" else {}
        self.weights = set(graph.state)
        for node in graph.program.nodes if strategy != "auto" else ():
            if any(x in self.weights for x in node.operands) and all(
                x in self.weights or x in graph.free or x.number is not None for x in node.operands
            ):
                self.weights.update(node.results)

    def __call__(self, subject: Node | Value, options: Sequence[Any]) -> Sequence[Any]:
        if isinstance(subject, Value):
            return self._placements(subject, options)
        return options if self.strategy == "auto" else self._strategies(subject, options)

    def _placements(self, value: Value, options: Sequence[Any]) -> Sequence[Any]:
        if value.name in self.pins:
            pin = self.pins[value.name]
            allowed = [option for option in options if satisfies_pin(option, pin, value)]
            if not allowed:
                raise Error(
                    f"pin asks to split dimension {pin} of {value.name}, {value.type}, which cannot be done here."
                )
            return allowed
        if self.strategy == "data":
            return [option for option in options if not splits(option)]
        if self.strategy == "zero" and "[" in value.name:  # The optimizer's state.
            return [option for option in options if len(splits(option)) == len(option)] or options
        return options

    def _strategies(self, node: Node, options: Sequence[Any]) -> Sequence[Any]:
        if node.origin.phase is Phase.OPTIMIZER:
            return options if self.strategy == "zero" else options[:1]
        if node in self.rows:
            by_rows = [o for o in options if all(isinstance(c, Split) and c.factor[:2] == self.rows[node] for c in o)]
            if by_rows:
                return by_rows
        weights = [position for position, operand in enumerate(node.operands) if operand in self.weights]
        return [o for o in options if not any(splits(placements(node.signature, o)[0][i]) for i in weights)]


def following(graph: ShardingGraph, precedent: Sequence[Strategy], allowed: OptionFilter | None) -> OptionFilter:
    """Keeps each node to the loops that it split at other sizes."""

    def loops(strategy: Strategy) -> list[Any]:
        return [choice.dim if isinstance(choice, Split) else choice for choice in strategy]

    before = dict(zip(graph.choosers, map(loops, precedent), strict=True))

    def narrow(subject: Node | Value, options: Sequence[Any]) -> Sequence[Any]:
        options = allowed(subject, options) if allowed else options
        if isinstance(subject, Value):
            return options
        return [option for option in options if loops(option) == before[subject]] or options

    return narrow


def _loops_over_rows(graph: ShardingGraph) -> dict[Node, tuple[int, int]]:
    """Follows the data's rows through the program. Gives the loop over them in each node that has one."""
    inputs = graph.program.inputs
    along = {inputs[position]: rows.dim for position, rows in graph.boundary.rows.items()}
    along = along or {value: 0 for value in inputs if value not in graph.state and value.rank}
    sizes = {value: value.shape[dim] for value, dim in along.items() if value.shape[dim] > 1}
    size = sizes[max(sizes, key=lambda value: value.type.numel)] if sizes else 0
    rows = {value: Split(along[value], 1, size, Shares.even(1)) for value in sizes if sizes[value] == size}
    loops = {}
    for node in graph.program.nodes:
        signature = node.signature
        for operand, dims in zip(node.operands, signature.operands, strict=True):
            if operand not in rows:
                continue
            if node.op.passes_through:
                rows[node.result] = rows[operand]
            outer = rows[operand].outer
            for factor in dims[rows[operand].dim]:
                if signature.sizes[factor] % (outer * size) == 0 and factor not in signature.whole:
                    loops[node] = factor, outer
                    given = placements(signature, (Split(factor, outer, size, Shares.even(1)),))[1]
                    pairs = zip(node.results, given, strict=True)
                    rows.update(
                        (result, entry) for result, (entry,) in pairs if entry and not isinstance(entry, Partial)
                    )
                if outer % signature.sizes[factor]:
                    break
                outer //= signature.sizes[factor]
    return loops

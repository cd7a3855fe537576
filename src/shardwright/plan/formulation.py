"""States the choice of strategies as a problem for the solver, and reads the answer back.

There is a variable for each node with a choice, for each tensor of state, and for each value with several readers:
the placement in which it is *held* for them, so that one conversion serves all. Repeated layers share variables.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwright.ir import Node, Phase, Signature, Type, Value
from shardwright.ir.boundary import owner_of
from shardwright.plan.choices import Choices
from shardwright.plan.costs import Work, work_of
from shardwright.plan.factors import Factors
from shardwright.plan.graph import Graph, Use
from shardwright.plan.placement import ONE_DEVICE, Floats, Partial, Placement, Shares, Split, splits
from shardwright.plan.routes import Routes
from shardwright.plan.strategies import Strategy, can_run_alone, enumerate_strategies, linear_choices, placements
from shardwright.solve import Edge, Problem, Usage

_LONG_LIFE = 24
"""Nodes. A value that lives longer than this may be worth shrinking as soon as it is made."""


@dataclass(frozen=True)
class Menu:
    """What the planner may choose from."""

    compute: tuple[Shares, ...]
    """For each axis."""
    state: tuple[Shares, ...]
    """Further shares on each axis, for state and for the optimizer's work on it."""
    pinned: Mapping[str, Placement] = field(default_factory=dict)
    allowed: Callable[[Node | Value, Sequence[Any]], Sequence[Any]] | None = None
    """Narrows the strategies of a node, or the placements of a tensor of state."""


class Options(tuple[Any, ...]):
    """A list of strategies or placements that is hashed by identity, since many nodes share the same long one."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


_End = tuple[int, Options]
"""A variable, and a placement of some tensor for each of its choices."""


class Formulation:
    def __init__(self, graph: Graph, factors: Factors, routes: Routes, menu: Menu, limited: bool) -> None:
        """With `limited`, the problem also tracks memory."""
        self.graph, self.factors, self.routes, self.menu, self.limited = graph, factors, routes, menu, limited
        self.costs, self.axes = routes.costs, len(routes.costs.mesh.shape)
        self._intern = functools.cache(Options)
        for method in ("_node_costs", "_ends", "_needs", "_bytes", "_links"):
            setattr(self, method, functools.cache(getattr(self, method)))
        self._variables: dict[Hashable, int] = {}
        self._unary: list[Floats] = []
        self._edges: Counter[tuple[int, int, int]] = Counter()
        self._matrices: dict[int, Floats] = {}
        self._usages: list[Usage] = []
        self._replicated = self._variable("replicated", np.zeros(1)), self._intern(((None,) * self.axes,))
        self._nodes: dict[Node, _End] = {}
        self._given: dict[Value, _End] = {}
        self._held: dict[Value, _End] = {}
        self._classes = self._memory_classes()
        self._pinned_shares: dict[str, list[Placement]] = {}
        for name, placement in menu.pinned.items():
            self._pinned_shares.setdefault(owner_of(name), []).append(placement)

        program = graph.program
        named: dict[str, _End] = {}
        for value in program.inputs:
            state = value in graph.state
            self._given[value] = named[value.name] = self._state(value, value.name) if state else self._replicated
            self._use_memory(self._given[value], value.type, 0, len(program.nodes) + 1)
        for node in graph.choosers:
            self._add_node(node)
        self._outputs = [self._output(position, named) for position in range(len(program.outputs))]
        for value, uses in graph.uses.items():
            self._link(value, uses)

    def _memory_classes(self) -> list[list[int]]:
        """Devices that are alike in kind and in shares are held to one limit."""
        classes: dict[Hashable, list[int]] = {}
        for position, device in enumerate(self.costs.devices):
            at = np.unravel_index(position, self.costs.mesh.shape)
            shares = [
                round(s.fractions[i], 3)
                for menu in (self.menu.compute, self.menu.state)
                for s, i in zip(menu, at, strict=True)
            ]
            classes.setdefault((device.memory, *shares), []).append(position)
        return list(classes.values())

    def _variable(self, label: Hashable, costs: Floats) -> int:
        number = self._variables.setdefault(label, len(self._unary))
        if number == len(self._unary):
            self._unary.append(costs)
        else:
            self._unary[number] = self._unary[number] + costs
        return number

    def _menus(self, for_state: bool, module: str) -> tuple[tuple[Shares, ...], ...]:
        pinned = self._pinned_shares.get(module, ())
        return tuple(
            tuple(
                dict.fromkeys([compute, *[state] * for_state, *(s.shares for p in pinned for s in splits([p[axis]]))])
            )
            if members > 1
            else ()
            for axis, (members, compute, state) in enumerate(
                zip(self.costs.mesh.shape, self.menu.compute, self.menu.state, strict=True)
            )
        )

    def _on_each_axis(self, extras: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
        return tuple(tuple(extras) if members > 1 else () for members in self.costs.mesh.shape)

    def _narrowed(self, subject: Node | Value, options: tuple[Any, ...]) -> Options:
        return self._intern(tuple(self.menu.allowed(subject, options)) if self.menu.allowed else options)

    def _state(self, value: Value, name: str) -> _End:
        if name in self.menu.pinned:
            options = self._intern((self.menu.pinned[name],))
        else:
            partial = self._on_each_axis([Partial()] if name in self.graph.boundary.gradients else [])
            every = enumerate_strategies(self.factors.of_value(value), self._menus(True, owner_of(name)), partial)
            options = self._narrowed(Value(value.type, name=name), every)
        # Among plans that are equally fast, prefer the one that stores less.
        thrift = np.array([1e-16 * value.type.nbytes * self.costs.held(option).max() for option in options])
        return self._variable((self.graph.labels.get(value, name), options), thrift), options

    def _add_node(self, node: Node) -> None:
        extras = self._on_each_axis(
            [c for c in linear_choices(node) if any(self._may_be_partial(node.operands[i]) for i in c.operands)]
        )
        if can_run_alone(node):
            extras = tuple(
                (Split(ONE_DEVICE, 1, 1, Shares.only(int(np.argmax(s.fractions)), len(s.fractions))),)
                * (len(s.fractions) > 1)
                for s in self.menu.compute
            )
        menus = self._menus(node.origin.phase is Phase.OPTIMIZER, node.origin.module)
        options = self._narrowed(node, enumerate_strategies(self.factors.of_node(node), menus, extras))
        costs = self._node_costs(_Like(node), work_of(node, self.graph.stored), options)
        number = self._variable((self.graph.labels[node], options), costs)
        self._nodes[node] = number, options
        time = self.graph.times[node]
        for position, result in enumerate(node.results):
            self._given[result] = number, self._ends(node.signature, options, 1, position)
            if result in self.graph.stored and result not in self.graph.uses:
                self._use_memory(self._given[result], result.type, time, time + 1)

    def _may_be_partial(self, value: Value) -> bool:
        while value.node in self.graph.followers and value not in self.graph.free:
            assert value.node is not None
            value = value.node.operands[0]
        return value in self._given and _has_partial(self._given[value][1])

    def _node_costs(self, like: "_Like", work: Work, options: Options) -> Floats:
        return np.array([self.costs.compute(like.node, work, strategy).max() for strategy in options])

    def _ends(self, signature: Signature, options: Options, side: int, position: int) -> Options:
        return self._intern(tuple(placements(signature, strategy)[side][position] for strategy in options))

    def _needs(self, through: tuple["_Like", ...], wanted: Options) -> Options:
        use = Use(None, 0, tuple(like.node for like in through))
        return self._intern(tuple(map(use.needs, wanted)))

    def _output(self, position: int, named: Mapping[str, _End]) -> _End:
        program, name = self.graph.program, self.graph.boundary.created.get(position)
        if position in program.updates:
            return self._given[program.inputs[program.updates[position]]]
        output = program.outputs[position]
        replaces = name in named and any(value.name == name and value.type == output.type for value in program.inputs)
        end = self._replicated if name is None else named[name] if replaces else self._state(output, name)
        self._use_memory(end, output.type, 0, len(program.nodes) + 1)
        return end

    def _reader(self, use: Use) -> _End:
        if use.node is None:
            number, wanted = self._outputs[use.position]
        else:
            number, strategies = self._nodes[use.node]
            wanted = self._ends(use.node.signature, strategies, 0, use.position)
        return number, self._needs(tuple(map(_Like, use.through)), wanted)

    def _link(self, value: Value, uses: Sequence[Use]) -> None:
        graph, given = self.graph, self._given[value]
        readers = [self._reader(use) for use in uses]
        # The optimizer wants state as it is stored, whatever copy the model works on.
        direct = [value.node is None and (use.node is None or use.node.origin.phase is Phase.OPTIMIZER) for use in uses]
        shared = [reader for reader, alone in zip(readers, direct, strict=True) if not alone]
        times = [graph.times[use.node] for use, alone in zip(uses, direct, strict=True) if use.node and not alone]
        born = graph.times[value.node] if value.node else min(times, default=0)
        last = max(graph.last_reads.get(value, 0) if value.node else 0, born, *times)
        in_memory = value.node is not None and value in graph.stored and not self._updates(uses)
        long_lived = self.limited and in_memory and last - born > _LONG_LIFE
        holds = given is not self._replicated and (len(set(shared)) > 1 or long_lived)
        links = self._links(
            value.type,
            graph.is_bucketed(value),
            given[1],
            tuple(dict.fromkeys(o for _, o in readers)),
            holds,
            in_memory,
        )
        if holds:
            label = ("held", given[0], value.node.results.index(value) if value.node else 0, links.held)
            hub = self._held[value] = self._variable(label, np.zeros(len(links.held))), links.held
            self._edge(given[0], hub[0], links.to_held)
            if self.limited:
                amounts = self._bytes(links.held, value.type.nbytes) * links.occupies[:, None]
                self._usages.append(Usage(hub[0], born + in_memory, last + 1, amounts))
        if in_memory:
            self._use_memory(given, value.type, born, born + 1 if holds else last + 1)
        for (number, needs), alone in dict.fromkeys(zip(readers, direct, strict=True)):
            if holds and not alone:
                self._edge(self._held[value][0], number, links.from_held(needs))
            else:
                self._edge(given[0], number, links.from_given(needs))
        if value in graph.state:
            for use, reader, alone in zip(uses, readers, direct, strict=True):
                if use.node and not alone:  # Room for a copy that is gathered for this one reader.
                    self._use_memory(reader, value.type, graph.times[use.node], graph.times[use.node] + 1)

    def _updates(self, uses: Sequence[Use]) -> bool:
        return any(use.node is None and use.position in self.graph.program.updates for use in uses)

    def _links(
        self, type_: Type, bucketed: bool, given: Options, needs: tuple[Options, ...], holds: bool, in_memory: bool
    ) -> "_Links":
        return _Links(self.routes, type_, bucketed, given, needs, holds, twice=self.limited and not in_memory)

    def _edge(self, source: int, target: int, costs: Floats) -> None:
        self._matrices[id(costs)] = costs
        self._edges[source, target, id(costs)] += 1

    def _bytes(self, options: Options, nbytes: int) -> Floats:
        held = np.array([self.costs.held(placement) for placement in options])
        return nbytes * np.stack([held[:, members].max(axis=1) for members in self._classes], axis=1)

    def _use_memory(self, end: _End, type_: Type, start: int, stop: int) -> None:
        if self.limited and type_.numel > 1:
            self._usages.append(Usage(end[0], start, stop, self._bytes(end[1], type_.nbytes)))

    def problem(self, limits: Floats) -> Problem:
        """`limits` has the bytes that each device may use."""
        edges = [Edge(u, v, self._matrices[key] * count) for (u, v, key), count in self._edges.items()]
        per_class = [limits[members].min() for members in self._classes] if self.limited else []
        return Problem(
            self._unary, edges, [usage for usage in self._usages if usage.stop > usage.start], np.array(per_class)
        )

    def spread(self, per_class: Floats) -> Floats:
        """From a figure for each of the problem's limits to one for each device."""
        each = np.zeros(len(self.costs.devices))
        for members, figure in zip(self._classes, per_class, strict=True):
            each[members] = figure
        return each

    def choices(self, picks: Sequence[int]) -> Choices:
        def picked(end: _End) -> Any:
            return end[1][picks[end[0]]]

        strategies: dict[Node, Strategy] = {node: picked(end) for node, end in self._nodes.items()}
        held = {value: picked(end) for value, end in self._held.items() if picked(end) != picked(self._given[value])}
        inputs = tuple(picked(self._given[value]) for value in self.graph.program.inputs)
        return Choices(inputs, strategies, held, tuple(map(picked, self._outputs)))


class _Like:
    """A node, standing for all those with its signature."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __hash__(self) -> int:
        return hash(self.node.signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Like) and other.node.signature == self.node.signature


class _Links:
    """The costs of converting one kind of value, from how it is given or held to how its readers need it."""

    def __init__(
        self,
        routes: Routes,
        type_: Type,
        bucketed: bool,
        given: Options,
        needs: Sequence[Options],
        holds: bool,
        twice: bool,
    ) -> None:
        """With `twice`, the value has no memory of its own to give up, so holding it as it is given is free."""
        distinct = list(dict.fromkeys([*given, *(placement for options in needs for placement in options)]))
        table = functools.partial(routes.table, type_, bucketed, routes.entries(type_, distinct))
        self.from_given = functools.cache(lambda options: table(given, options))
        unchanged = list(dict.fromkeys(given)) if twice else []
        self.held = Options(distinct + unchanged if holds else ())
        self.occupies = np.array([1.0] * len(distinct) + [0.0] * len(unchanged))
        self.from_held = functools.cache(lambda options: table(self.held, options))
        self.to_held = table(given, self.held)
        copies = self.to_held[:, len(distinct) :]
        copies[copies > 0] = np.inf


@functools.lru_cache(maxsize=1 << 12)
def _has_partial(options: Options) -> bool:
    return any(Partial() in placement for placement in options)

"""Narrows the planner's choices to what the user asked for: pinned parameters, plain data parallelism or ZeRO.

A program that was planned before at other sizes is narrowed to the choices that were made then.
"""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright.errors import Error
from shardwright.ir import Node, Phase, Value
from shardwright.plan.graph import Graph
from shardwright.plan.menu import Allowed
from shardwright.plan.request import Pin
from shardwright.plan.strategies import Strategy, placements
from shardwright.sharding.placement import Partial, Placement, Shares, Split, splits


def pin_for(pins: Mapping[str, Pin], name: str) -> list[Pin]:
    """The pin that holds for a tensor, if any: the last that matches. It may leave out the model's own name."""
    return [pin for key, pin in pins.items() if any(fnmatch.fnmatchcase(name, x + key) for x in ("", "*."))][-1:]


def heeds(placement: Placement, pin: Pin, value: Value) -> bool:
    dims = pin if isinstance(pin, tuple) else (pin,) * len(placement)
    if any(dim is not None and not -value.rank <= dim < value.rank for dim in dims):
        raise Error(f"pin gives {value.name} dimension {pin}, but it has only {value.rank} dimensions.")
    wanted = [None if dim is None else dim % value.rank for dim in dims]
    return [entry and getattr(entry, "dim", -1) for entry in placement] == wanted


class Restrictions:
    def __init__(self, graph: Graph, pins: Mapping[str, Pin], strategy: str) -> None:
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
            allowed = [option for option in options if heeds(option, pin, value)]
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


def following(graph: Graph, precedent: Sequence[Strategy], allowed: Allowed | None) -> Allowed:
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


def _loops_over_rows(graph: Graph) -> dict[Node, tuple[int, int]]:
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

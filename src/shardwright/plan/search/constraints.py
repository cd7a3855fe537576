"""Narrows the search space to what the user asked for: pinned parameters, plain data parallelism or ZeRO."""

import fnmatch
from collections.abc import Mapping, Sequence

from shardwright.errors import Error
from shardwright.ir import Node, Phase, State, StateRole, Value
from shardwright.plan.request import Pin
from shardwright.sharding.graph import ShardingGraph
from shardwright.sharding.placement import Placement, Shares, Split, splits
from shardwright.sharding.strategies import Strategy, placements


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
        self.strategy, names = strategy, [state.name for state in graph.state.values()]
        self.pins: dict[str, Pin] = {}
        for pattern, pin in pins.items():
            matches = [name for name in names if pin_for({pattern: pin}, name)]
            if not matches:
                some = ", ".join(names[:4])
                raise Error(f"pin names {pattern!r}, but the step has no such parameter. Its state begins with {some}.")
            self.pins.update(dict.fromkeys(matches, pin))
        self.batch_loops = _batch_loops(graph) if strategy != "auto" else {}
        self.weights = set(graph.state)
        """The state, and the values that are computed from it alone."""
        for node in graph.program.nodes if strategy != "auto" else ():
            varying = [x for x in node.operands if x not in graph.free and x.number is None]
            self.weights.update(node.results if varying and self.weights.issuperset(varying) else ())

    def placements(self, state: State, value: Value, options: Sequence[Placement]) -> Sequence[Placement]:
        if state.name in self.pins:
            pin, named = self.pins[state.name], Value(value.type, name=state.name)
            if allowed := [option for option in options if satisfies_pin(option, pin, named)]:
                return allowed
            raise Error(f"pin asks to split dimension {pin} of {state.name}, {value.type}, which cannot be done here.")
        if self.strategy == "data":
            return [option for option in options if not splits(option)]
        if self.strategy == "zero" and state.role is StateRole.OPTIMIZER:
            return [option for option in options if len(splits(option)) == len(option)] or options
        return options

    def strategies(self, node: Node, options: Sequence[Strategy]) -> Sequence[Strategy]:
        if self.strategy == "auto":
            return options
        if node.origin.phase is Phase.OPTIMIZER:
            return options if self.strategy == "zero" else options[:1]
        loop = self.batch_loops.get(node)
        if by_batch := loop and [
            o for o in options if all(isinstance(c, Split) and (c.dim, c.outer) == loop for c in o)
        ]:
            return by_batch
        weights = [position for position, operand in enumerate(node.operands) if operand in self.weights]
        return [o for o in options if not any(splits(placements(node.signature, o)[0][i]) for i in weights)]


def _batch_loops(graph: ShardingGraph) -> dict[Node, tuple[int, int]]:
    """Propagates the batch dimension. For each node that has it: the loop, and the product of the factors before it."""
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
                    rows.update((x, at) for x, (at,) in zip(node.results, given, strict=True) if isinstance(at, Split))
                if outer % signature.sizes[factor]:
                    break
                outer //= signature.sizes[factor]
    return loops

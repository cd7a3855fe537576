"""The parts of a model: splits that meet with no conversion between them, and so must have the same shares."""

from collections.abc import Callable, Hashable
from typing import Any

from shardwright.ir import Value
from shardwright.plan.choices import Choices
from shardwright.plan.factors import Classes
from shardwright.plan.graph import Graph, needed_through
from shardwright.plan.strategies import placements
from shardwright.sharding.placement import ONE_DEVICE, Placement, Shares, Split, replaced


def with_shares(choices: Choices, axis: int, shares_of: Callable[[Hashable, Shares], Shares]) -> Choices:
    """The choices with other shares on one axis. `shares_of` is told whose split it is, and its shares so far."""

    def change(owner: Hashable, placement: Any) -> Any:
        entry = placement[axis]
        if not isinstance(entry, Split) or entry.dim == ONE_DEVICE:
            return placement
        return replaced(placement, axis, entry._replace(shares=shares_of(owner, entry.shares)))

    return Choices(
        tuple(change(("input", position), placement) for position, placement in enumerate(choices.inputs)),
        {node: change(node, strategy) for node, strategy in choices.strategies.items()},
        {value: change(value, placement) for value, placement in choices.held.items()},
        tuple(change(("output", position), placement) for position, placement in enumerate(choices.outputs)),
    )


def separate_parts(graph: Graph, choices: Choices, axis: int) -> Choices:
    """The same choices, with a `Shares` object of its own for each part. Repeated layers are one part."""
    parts, program = Classes(), graph.program
    given: dict[Value, tuple[Hashable, Placement]] = {}
    for position, (value, placement) in enumerate(zip(program.inputs, choices.inputs, strict=True)):
        given[value] = ("input", position), placement
        if value in graph.state:
            parts.join(("input", position), ("like", graph.labels[value], placement))
    for node, strategy in choices.strategies.items():
        parts.join(node, ("like", graph.labels[node], strategy))
        for result, placement in zip(node.results, placements(node.signature, strategy)[1], strict=True):
            given[result] = node, placement
    names = {value.name: position for position, value in enumerate(program.inputs)}
    replacing = {output: names[name] for output, name in graph.boundary.created.items() if name in names}
    for output, position in {**replacing, **program.updates}.items():
        parts.join(("output", output), ("input", position))
    for value, uses in graph.uses.items():
        ends = [given[value], (value, choices.held[value])] if value in choices.held else [given[value]]
        for use in uses:
            if use.node is None:
                ends.append((("output", use.position), needed_through(use.through, choices.outputs[use.position])))
            else:
                wanted = placements(use.node.signature, choices.strategies[use.node])[0][use.position]
                ends.append((use.node, needed_through(use.through, wanted)))
        first: dict[Split, Hashable] = {}
        for owner, placement in ends:
            if isinstance(split := placement[axis], Split):
                parts.join(owner, first.setdefault(split, owner))
    own: dict[Hashable, Shares] = {}
    return with_shares(choices, axis, lambda owner, old: own.setdefault(parts.find(owner), Shares(old.fractions)))

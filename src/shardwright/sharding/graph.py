"""The program as the planner sees it: the nodes that have a choice to make, and the values that link them.

A node that only reshapes, and one that computes from constants and positions alone, has no choice. It is a
*follower*: it runs again, in whatever placement each of its readers asks for.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from shardwright.fuse import storage_of
from shardwright.ir import Boundary, Kind, Node, Phase, Program, Signature, Value
from shardwright.ops.elementwise import working
from shardwright.ops.views import Broadcast, Permute, Reshape
from shardwright.sharding.placement import Placement
from shardwright.sharding.strategies import Strategy, placements, strategy_giving

_SLACK = 0.02


@dataclass(frozen=True)
class ValueUse:
    """A value is read, through a chain of followers, as operand `position` of `node` or else as that output."""

    node: Node | None
    position: int
    through: tuple[Signature, ...]


def needed_through(views: Sequence[Signature], placement: Placement) -> Placement:
    """The placement of a value that gives `placement` to the last of a chain of its views, listed from the last."""
    for view in views:
        ((placement,), _) = placements(view, strategy_giving(view, placement))
    return placement


def is_half(value: Value) -> bool:
    return working(value.dtype) != value.dtype


class ShardingGraph:
    def __init__(self, program: Program, boundary: Boundary) -> None:
        self.program, self.boundary = program, boundary
        self.values = [*program.inputs, *(result for node in program.nodes for result in node.results)]
        self.state = {program.inputs[position] for position in boundary.state}
        self.followers: set[Node] = set()
        self.free = {value for value in program.inputs if value not in self.state and value.rank == 0}
        """Values that any device can make any part of, at next to no cost."""
        for node in program.nodes:
            inlined = node.op.kind in (Kind.VIEW, Kind.ELEMENT) and node.signature.lookup is None
            if inlined and all(operand.number is not None or operand in self.free for operand in node.operands):
                self.free.add(node.result)
                self.followers.add(node)
            elif isinstance(node.op, Reshape | Permute | Broadcast):
                self.followers.add(node)
        self.choosers = [node for node in program.nodes if node not in self.followers]
        self.uses: dict[Value, list[ValueUse]] = defaultdict(list)
        for node in self.choosers:
            for position, operand in enumerate(node.operands):
                self._note(operand, node, position)
        for position, output in enumerate(program.outputs):
            self._note(output, None, position)

    def _note(self, value: Value, node: Node | None, position: int) -> None:
        if value.number is None and value not in self.free:
            through = []
            while value.node in self.followers:
                assert value.node is not None
                through.append(value.node.signature)
                value = value.node.operands[0]
            self.uses[value].append(ValueUse(node, position, tuple(through)))

    def is_state(self, output: int) -> bool:
        """Whether an output is written to memory that is counted for the whole call: an input's, or new state's."""
        return output in self.program.updates or output in self.boundary.created

    def is_bucketed(self, value: Value) -> bool:
        """Whether moving the value can share a message with others: it is there early, or is needed late."""
        if value.node is None or value.node.origin.phase is Phase.OPTIMIZER:
            return True
        return all(use.node is None or use.node.origin.phase is Phase.OPTIMIZER for use in self.uses[value])

    def has_slack(self, value: Value) -> bool:
        """Whether a fair part of the step's arithmetic lies between the value's making and its first use."""
        done, uses = self._work_done, self.uses[value]
        first = min((done[self.times[use.node]] if use.node else done[-1] for use in uses), default=0.0)
        return first - (done[self.times[value.node] + 1] if value.node else 0.0) > _SLACK * done[-1]

    @cached_property
    def _work_done(self) -> list[float]:
        return [0.0, *itertools.accumulate(node.op.flops(node) for node in self.program.nodes)]

    @cached_property
    def stored(self) -> frozenset[Value]:
        return storage_of(self.program).stored

    @cached_property
    def widened(self) -> frozenset[Value]:
        """The half-precision values that are float32 for as long as they are partial sums.

        Eager PyTorch accumulates in float32 and rounds once. Parts that were rounded each could overflow, or cancel to
        noise. A lookup in a split table needs no widening, since all parts but one are zero.
        """
        found: set[Value] = set()
        for node in self.program.nodes:
            halves = [result for result in node.results if is_half(result)]
            passes_on = halves and node.signature.linear and not found.isdisjoint(node.operands)
            found.update(halves if passes_on or (node.op.any_precision and not node.op.exact) else ())
        return frozenset(found)

    @cached_property
    def times(self) -> dict[Node, int]:
        return {node: time for time, node in enumerate(self.program.nodes)}

    @cached_property
    def last_reads(self) -> dict[Value, int]:
        """When each value is last needed, by its readers or by the formulas that it is inlined into."""
        last: dict[Value, int] = {}
        end = len(self.program.nodes)
        for position, output in enumerate(self.program.outputs):
            last[output] = max(last.get(output, 0), 0 if self.is_state(position) else end)
        for time, node in reversed(list(enumerate(self.program.nodes))):
            inlined = [last.get(result, time) for result in node.results if result not in self.stored]
            for operand in node.operands:
                last[operand] = max(last.get(operand, 0), time, *inlined)
        return last

    @cached_property
    def labels(self) -> dict[Node | Value, Hashable]:
        """Equal for the nodes and the state that play the same part in repeated layers."""
        labels: dict[Node | Value, Hashable] = {}
        for value in self.state:
            readers = len(self.uses[value])
            labels[value] = (_unnumbered(value.name), value.type, readers)
        counts: Counter[Hashable] = Counter()
        sizes = Counter((node.origin.module, node.origin.phase) for node in self.choosers)
        for node in self.choosers:
            module, phase = node.origin.module, node.origin.phase
            kind = (phase, node.op, node.signature)
            counts[module, kind] += 1
            labels[node] = (_unnumbered(module), sizes[module, phase], kind, counts[module, kind])
        return labels


def _unnumbered(name: str) -> str:
    """Blanks the first index in a path, which numbers the repeated block. Later ones tell the block's parts apart."""
    return re.sub(r"\.\d+(?=\.|$|\])", ".*", name, count=1)


@dataclass(frozen=True)
class ShardingChoices:
    inputs: tuple[Placement, ...]
    strategies: Mapping[Node, Strategy]
    """For every node but the followers."""
    held: Mapping[Value, Placement]
    """Values that are converted once and kept so for all their readers. A reader that needs another placement
    converts again, and that copy lasts for one phase at most."""
    outputs: tuple[Placement, ...]

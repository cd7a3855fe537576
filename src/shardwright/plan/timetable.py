"""A rough timetable of a distributed program, which tells when a collective may start ahead of its turn."""

import itertools
import math
from collections import defaultdict, deque

from shardwright.ir import Kind, Node
from shardwright.plan.costs import Costs, arithmetic_dtype
from shardwright.plan.distributed import Distributed, Move


class Timetable:
    """Time counts only the library calls.

    A link carries one message after the other. So a collective that can wait must not get in front of an *urgent* one,
    which a library call needs almost as soon as it can start.
    """

    def __init__(self, source: Distributed, costs: Costs) -> None:
        self._source, self._costs = source, costs
        nodes, users = source.program.nodes, source.program.users
        self._pending = {node: self._seconds(node) for node in nodes}
        self._starts = [0.0, *itertools.accumulate(self._pending.values())]
        self._now = 0.0
        self._free: dict[int, float] = defaultdict(float)
        self._urgent: dict[int, deque[tuple[int, Node]]] = defaultdict(deque)
        self.leading: set[Node] = set()
        """The collectives, and the views that they read."""
        self._needed: dict[Node, int] = {}
        for position in reversed(range(len(nodes))):
            node = nodes[position]
            readers = [reader for result in node.results for reader in users[result]]
            later = min((self._needed[reader] for reader in readers), default=len(nodes))
            self._needed[node] = position if node.op.kind is Kind.LIBRARY else later
            if isinstance(node.op, Move) or (node.op.kind is Kind.VIEW and not self.leading.isdisjoint(readers)):
                self.leading.add(node)
        made: dict[Node | None, int] = {}
        for position, node in enumerate(nodes):
            made[node] = made.get(node.operands[0].node, 0) if node in self.leading else position + 1
            if isinstance(node.op, Move):
                slack = self._starts[self._needed[node]] - self._starts[made[node]]
                if slack < self._flight(node, node.op.axis):
                    self._urgent[node.op.axis].append((position, node))

    def has_room(self, move: Node, axis: int, position: int) -> bool:
        """Whether most of a collective would be over before the next urgent one, if it started now.

        Or else, whether giving way is pointless, since too little computing follows the urgent one to hide this one.
        """
        urgent = self._urgent[axis]
        while urgent and urgent[0][1] not in self._pending:
            urgent.popleft()
        due = self._starts[urgent[0][0]] if urgent and urgent[0][0] < position else math.inf
        half, afterwards = self._flight(move, axis) / 2, self._starts[self._needed[move]] - due
        return max(self._free[axis], self._now) + half <= due or afterwards < half

    def book(self, node: Node) -> None:
        """The node runs or starts now."""
        self._now += self._pending.pop(node)
        if isinstance(node.op, Move):
            axis = node.op.axis
            self._free[axis] = max(self._free[axis], self._now) + self._flight(node, axis)

    def clear(self, axis: int) -> None:
        """Everything on the link has arrived."""
        self._free[axis] = 0.0

    def _flight(self, move: Node, axis: int) -> float:
        where = self._source.placements
        return self._costs.transfer(move.result.type.nbytes, where[move.operands[0]], axis, where[move.result][axis])

    def _seconds(self, node: Node) -> float:
        if node.op.kind is not Kind.LIBRARY or not node.results or node not in self._source.strategies:
            return 0.0
        shares = self._costs.held(self._source.strategies[node])
        return node.op.flops(node) * float((shares / self._costs.rates(arithmetic_dtype(node))).max())

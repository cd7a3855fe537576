"""A rough timetable of a distributed program, which tells when a collective may start ahead of its turn."""

import bisect
import itertools
import math
from collections import defaultdict

from shardwright.ir import Kind, Node
from shardwright.plan.costs import Costs
from shardwright.plan.distributed import Distributed, Move


class Timetable:
    """Time counts only the library calls, in the program's own order.

    A link carries one message after the other. So a collective that can wait must not get in front of an *urgent* one,
    which is needed almost as soon as it can start.
    """

    def __init__(self, source: Distributed, costs: Costs) -> None:
        self._source, self._costs = source, costs
        nodes, users = source.program.nodes, source.program.users
        self._starts = [0.0, *itertools.accumulate(map(self._seconds, nodes))]
        self._free: dict[int, float] = defaultdict(float)
        self._urgent: dict[int, list[int]] = defaultdict(list)
        self.leading: set[Node] = set()
        """The collectives, and the views that they read."""
        self._needed: dict[Node, int] = {}
        for position in reversed(range(len(nodes))):
            node = nodes[position]
            self._needed[node] = position
            if isinstance(node.op, Move) or node.op.kind is Kind.VIEW:
                readers = users[node.result]
                self._needed[node] = min((self._needed[reader] for reader in readers), default=len(nodes))
                if isinstance(node.op, Move) or not self.leading.isdisjoint(readers):
                    self.leading.add(node)
        made: dict[Node | None, int] = {}
        for position, node in enumerate(nodes):
            made[node] = made.get(node.operands[0].node, 0) if node in self.leading else position + 1
            if isinstance(node.op, Move):
                slack = self._starts[self._needed[node]] - self._starts[made[node]]
                if slack < self._flight(node, node.op.axis):
                    self._urgent[node.op.axis].append(position)

    def has_room(self, move: Node, axis: int, head: int, position: int) -> bool:
        """Whether most of a collective would be over before the next urgent one, if it started with node `head`."""
        urgent = self._urgent[axis]
        following = bisect.bisect_left(urgent, head)
        due = self._starts[urgent[following]] if following < len(urgent) and urgent[following] < position else math.inf
        return max(self._free[axis], self._starts[head]) + self._flight(move, axis) / 2 <= due

    def book(self, move: Node, axis: int, head: int) -> None:
        self._free[axis] = max(self._free[axis], self._starts[head]) + self._flight(move, axis)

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
        return node.op.flops(node) * float((shares / self._costs.rates(node.results[0].dtype)).max())

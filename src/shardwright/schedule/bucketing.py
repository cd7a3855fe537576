"""A rough timetable of a distributed program, which tells when a collective may start ahead of its turn."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable

from shardwright.ir import Kind, Node, Value, verified
from shardwright.plan.cost.model import CostModel, arithmetic_dtype
from shardwright.sharding.distributed import DistributedBuilder, DistributedProgram, Reshard, Wait


class _LinkTimeline:
    """Time counts only the library calls.

    A link carries one message after the other. So a collective that can wait must not get in front of an *urgent* one,
    which a library call needs almost as soon as it can start.
    """

    def __init__(self, source: DistributedProgram, costs: CostModel) -> None:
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
            if isinstance(node.op, Reshard) or (node.op.kind is Kind.VIEW and not self.leading.isdisjoint(readers)):
                self.leading.add(node)
        made: dict[Node | None, int] = {}
        for position, node in enumerate(nodes):
            made[node] = made.get(node.operands[0].node, 0) if node in self.leading else position + 1
            if isinstance(node.op, Reshard):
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
        if isinstance(node.op, Reshard):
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


_SMALLEST_BUCKET = 1 << 20
_LATENCIES_PER_BUCKET = 8
"""A bucket is full when sending it takes this many times the link's latency."""
_FEWEST_BUCKETS = 12
"""Or when it holds such a part of all that the step moves, since the last bucket has nothing to hide behind."""


@verified(DistributedProgram.verify)
def bucket_and_order(distributed: DistributedProgram, costs: CostModel, budget: float) -> DistributedProgram:
    """`budget` bounds the bytes that each device holds early, for collectives and for work that runs ahead."""
    return _Ordering(distributed, costs, budget).run()


class _Ordering:
    def __init__(self, source: DistributedProgram, costs: CostModel, budget: float) -> None:
        self.source, self.costs, self.budget = source, costs, budget
        program = source.program
        self.builder = DistributedBuilder(placements={value: source.placements[value] for value in program.inputs})
        self.new: dict[Value, Value] = {}
        self.positions = {node: position for position, node in enumerate(program.nodes)}
        self.missing = {node: len({x for x in node.operands if x.node}) for node in program.nodes}
        self.ready = [position for node, position in self.positions.items() if not self.missing[node]]
        self.timetable = _LinkTimeline(source, costs)
        self.leading = [position for position in self.ready if program.nodes[position] in self.timetable.leading]
        self.taken, self.head = [False] * (len(program.nodes) + 1), 0
        """Every node before `head` has been taken."""
        self.open: dict[Hashable, list[Node]] = {}
        self.open_bytes: dict[Hashable, float] = {}
        self.flying: deque[tuple[list[Node], Node]] = deque()
        self.early: dict[Node, float] = {}
        self.unfinished: set[Node] = set()
        self.held = 0.0
        self.moved = sum(self.bytes_of(node) for node in program.nodes if isinstance(node.op, Reshard))

    def run(self) -> DistributedProgram:
        while (node := self.first(self.ready)) or self.open or self.flying:
            if (leader := self.first(self.leading)) and self.may_lead(leader):
                self.take(leader)
            elif node is None or (self.is_over_budget(node) and (self.open or self.flying)):
                self.wait()
            else:
                self.take(node)
        return self.builder.finish(self.source.program, [self.new.get(x, x) for x in self.source.program.outputs])

    def first(self, heap: list[int]) -> Node | None:
        while heap and self.taken[heap[0]]:
            heapq.heappop(heap)
        return self.source.program.nodes[heap[0]] if heap else None

    def may_lead(self, node: Node) -> bool:
        """Half of the budget is kept for the collectives whose turn it is."""
        if not isinstance(node.op, Reshard):
            return True
        fits = self.held + self.bytes_of(node) <= self.budget / 2
        return fits and self.timetable.has_room(node, node.op.axis, self.positions[node])

    def held_early(self, node: Node) -> float:
        return self.bytes_of(node) if isinstance(node.op, Reshard) or self.positions[node] > self.head else 0.0

    def is_over_budget(self, node: Node) -> bool:
        size = self.held_early(node)
        return size > 0 and self.held + size > self.budget

    def take(self, node: Node) -> None:
        """Its bytes count against the budget until its turn has come and it is finished."""
        size = self.early[node] = self.held_early(node)
        self.held += size
        self.taken[self.positions[node]] = True
        self.timetable.book(node)
        if isinstance(node.op, Reshard):
            self.unfinished.add(node)
            self.enqueue(node, node.op, size)
        else:
            self.builder.copy(node, self.source, self.new)
            self.release(node)
        while self.taken[self.head]:
            passed = self.source.program.nodes[self.head]
            self.held -= 0 if passed in self.unfinished else self.early.pop(passed)
            self.head += 1

    def bytes_of(self, node: Node) -> float:
        moves = isinstance(node.op, Reshard)
        values = node.results + node.operands if moves else [x for x in node.results if x in self.source.stored]
        where = self.source.placements
        return sum(x.type.nbytes * self.costs.largest(where[x]) for x in values if x in where)

    def release(self, node: Node) -> None:
        for result in node.results:
            for user in self.source.program.users[result]:
                self.missing[user] -= 1
                if not self.missing[user]:
                    heapq.heappush(self.ready, self.positions[user])
                    if user in self.timetable.leading:
                        heapq.heappush(self.leading, self.positions[user])

    def enqueue(self, node: Node, op: Reshard, size: float) -> None:
        """Direct messages carry anything. A padded collective is of one kind and one dtype."""
        gathers = self.source.placements[node.result][op.axis] is None
        key = (op, gathers, node.result.dtype) if op.padded else op
        self.open.setdefault(key, []).append(node)
        self.open_bytes[key] = self.open_bytes.get(key, 0) + size
        # The sizes count operands and results.
        full = 2 * _LATENCIES_PER_BUCKET * self.costs.latency(op.axis) / self.costs.direct(op.axis)
        if self.open_bytes[key] >= max(2 * _SMALLEST_BUCKET, min(full, self.moved / _FEWEST_BUCKETS)):
            self.launch(key)

    def launch(self, key: Hashable) -> None:
        moves = self.open.pop(key)
        del self.open_bytes[key]
        operands = [self.new.get(move.operands[0], move.operands[0]) for move in moves]
        places = [self.source.placements[move.result] for move in moves]
        types = [move.result.type for move in moves]
        self.flying.append((moves, self.builder.emit(moves[0].op, operands, types, places, moves[0].origin)))

    def wait(self) -> None:
        for key in list(self.open):
            self.launch(key)
        moves, bucket = self.flying.popleft()
        places = [self.builder.placements[result] for result in bucket.results]
        wait = self.builder.emit(Wait(), bucket.results, bucket.types, places, bucket.origin)
        for move, result in zip(moves, wait.results, strict=True):
            self.new[move.result] = result
            self.unfinished.remove(move)
            self.held -= self.early.pop(move) if self.positions[move] < self.head else 0
            self.release(move)
        if isinstance(bucket.op, Reshard) and all(other.op != bucket.op for _, other in self.flying):
            self.timetable.clear(bucket.op.axis)

"""Orders a distributed program, once for all ranks: buckets its collectives, starts them early and waits late.

Nodes run in their own order until one needs a collective's result. Then whatever else is ready runs ahead, as far
as a budget of memory allows, and only after that does the program wait.
"""

import heapq
from collections import deque
from collections.abc import Hashable

from shardwright.ir import Node, Value
from shardwright.plan.costs import Costs
from shardwright.plan.distributed import Builder, Distributed, Move, Wait

_SMALLEST_BUCKET = 1 << 20
_LATENCIES_PER_BUCKET = 8
"""A bucket is full when sending it takes this many times the link's latency."""


def order(distributed: Distributed, costs: Costs, budget: float) -> Distributed:
    """`budget` bounds the bytes that each device holds early, for collectives and for work that runs ahead."""
    return _Ordering(distributed, costs, budget).run()


class _Ordering:
    def __init__(self, source: Distributed, costs: Costs, budget: float) -> None:
        self.source, self.costs, self.budget = source, costs, budget
        program = source.program
        self.builder = Builder(placements={value: source.placements[value] for value in program.inputs})
        self.new: dict[Value, Value] = {}
        self.positions = {node: position for position, node in enumerate(program.nodes)}
        self.missing = {node: len({x for x in node.operands if x.node}) for node in program.nodes}
        self.ready = [position for node, position in self.positions.items() if not self.missing[node]]
        self.open: dict[Hashable, list[Node]] = {}
        self.open_bytes: dict[Hashable, float] = {}
        self.flying: deque[tuple[list[Node], Node]] = deque()
        self.early: dict[Node, float] = {}
        self.held = 0.0

    def run(self) -> Distributed:
        nodes = self.source.program.nodes
        taken, head = [False] * (len(nodes) + 1), 0
        while self.ready or self.open or self.flying:
            node = nodes[self.ready[0]] if self.ready else None
            moves, ahead = node is not None and isinstance(node.op, Move), bool(self.ready) and self.ready[0] > head
            size = self.bytes_of(node) if node is not None and (moves or ahead) else 0.0
            if node is None or (size and self.held + size > self.budget and (self.open or self.flying)):
                self.wait()
                continue
            taken[heapq.heappop(self.ready)] = True
            self.early[node] = size
            self.held += size
            if isinstance(node.op, Move):
                self.enqueue(node, node.op, size)
            else:
                self.builder.copy(node, self.source, self.new)
                self.release(node)
            while taken[head]:
                self.held -= 0 if isinstance(nodes[head].op, Move) else self.early[nodes[head]]
                head += 1
        return self.builder.finish(self.source.program, [self.new.get(x, x) for x in self.source.program.outputs])

    def bytes_of(self, node: Node) -> float:
        moves = isinstance(node.op, Move)
        values = node.results + node.operands if moves else [x for x in node.results if x in self.source.stored]
        where = self.source.placements
        return sum(x.type.nbytes * self.costs.largest(where[x]) for x in values if x in where)

    def release(self, node: Node) -> None:
        for result in node.results:
            for user in self.source.program.users[result]:
                self.missing[user] -= 1
                if not self.missing[user]:
                    heapq.heappush(self.ready, self.positions[user])

    def enqueue(self, node: Node, op: Move, size: float) -> None:
        """Direct messages carry anything. A padded collective is of one kind and one dtype."""
        gathers = self.source.placements[node.result][op.axis] is None
        key = (op, gathers, node.result.dtype) if op.padded else op
        self.open.setdefault(key, []).append(node)
        self.open_bytes[key] = self.open_bytes.get(key, 0) + size
        full = _LATENCIES_PER_BUCKET * self.costs.latency(op.axis) / self.costs.direct(op.axis)
        if self.open_bytes[key] >= 2 * max(_SMALLEST_BUCKET, full):  # The sizes count operands and results.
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
            self.held -= self.early[move]
            self.release(move)

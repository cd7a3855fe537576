"""Makes the distributed program: runs each node by its strategy, and converts each operand to what that needs."""

from collections.abc import Sequence

from shardwright.ir import Node, Op, Origin, Value, verified
from shardwright.ops.elementwise import wide, working
from shardwright.plan.choices import Choices
from shardwright.plan.costs import collective_name
from shardwright.plan.distributed import Builder, Distributed, Keep, KeepCopy, Move
from shardwright.plan.graph import Graph
from shardwright.plan.routes import Cargo, Routes
from shardwright.plan.strategies import Strategy, placements, strategy_giving
from shardwright.sharding.placement import Partial, Placement, Split


@verified(Distributed.verify)
def distribute(graph: Graph, choices: Choices, routes: Routes) -> Distributed:
    """Each `Move` has one operand, and no `Wait` yet."""
    return _Distribution(graph, choices, routes).run()


class _Distribution:
    def __init__(self, graph: Graph, choices: Choices, routes: Routes) -> None:
        self.graph, self.choices, self.routes = graph, choices, routes
        self.replicated: Placement = (None,) * len(routes.costs.mesh.shape)
        self.builder = Builder(placements=dict(zip(graph.program.inputs, choices.inputs, strict=True)))
        self.lasting: dict[Value, dict[Placement, Value]] = {
            value: {placement: value} for value, placement in zip(graph.program.inputs, choices.inputs, strict=True)
        }
        self.passing: dict[tuple[Value, str], dict[Placement, Value]] = {}
        self.followed: dict[tuple[Node, Strategy, tuple[Value, ...]], Value] = {}

    def run(self) -> Distributed:
        origin = Origin()
        for node in self.graph.choosers:
            strategy, origin = self.choices.strategies[node], node.origin
            needs, gives = placements(node.signature, strategy)
            operands = [self.fetch(operand, need, origin) for operand, need in zip(node.operands, needs, strict=True)]
            for old, new, given in zip(node.results, self.compute(node, operands, strategy), gives, strict=True):
                held = self.choices.held.get(old, given)
                self.builder.stored.update([new] if old in self.graph.stored else [])
                self.passing[old, origin.phase] = {given: new}
                self.lasting[old] = {held: self.convert(old, {given: new}, held, origin, old in self.graph.stored)}
        wanted = zip(self.graph.program.outputs, self.choices.outputs, strict=True)
        outputs = [self.output(x, need, x.node.origin if x.node else origin) for x, need in wanted]
        return self.builder.finish(self.graph.program, outputs)

    def is_wide(self, value: Value, placement: Placement) -> bool:
        return value in self.graph.widened and Partial() in placement

    def compute(self, node: Node, operands: Sequence[Value], strategy: Strategy) -> Sequence[Value]:
        """A node that makes or passes on a partial sum of a half type runs in float32."""
        builder, origin = self.builder, node.origin
        are_wide = list(map(self.is_wide, node.results, placements(node.signature, strategy)[1]))
        if not any(are_wide):
            return builder.run(node, operands, strategy).results
        if not node.op.mixed_precision:
            operands = [builder.cast(operand, working(operand.dtype), origin) for operand in operands]
        results = builder.run(node, operands, strategy, [wide(type_) for type_ in node.types]).results
        each = zip(node.results, results, are_wide, strict=True)
        return [new if is_wide else builder.cast(new, old.dtype, origin) for old, new, is_wide in each]

    def output(self, value: Value, need: Placement, origin: Origin) -> Value:
        """Half-precision state that a saved plan has as a partial sum is summed, and then left with one member."""
        if not self.is_wide(value, need):
            return self.fetch(value, need, origin)
        summed = tuple(None if isinstance(entry, Partial) else entry for entry in need)
        total = self.fetch(value, summed, origin)
        return self.convert(total, {summed: total}, need, origin)

    def fetch(self, value: Value, need: Placement, origin: Origin) -> Value:
        """The value in the placement that a reader needs."""
        node = value.node
        if value.number is not None:
            return self.convert(value, {self.replicated: value}, need, origin)
        if node is not None and node in self.graph.followers:
            strategy = strategy_giving(node.signature, need)
            needs, (given,) = placements(node.signature, strategy)
            operands = tuple(self.fetch(x, wanted, origin) for x, wanted in zip(node.operands, needs, strict=True))
            if (node, strategy, operands) not in self.followed:
                self.followed[node, strategy, operands] = self.compute(node, operands, strategy)[0]
            made = self.followed[node, strategy, operands]
            return self.convert(value, self.passing.setdefault((made, ""), {given: made}), need, origin)
        lasting, held = self.lasting[value], self.choices.held.get(value)
        if held is not None and held not in lasting and need not in lasting:
            lasting[held] = self.convert(value, dict(lasting), held, origin)
        at_hand = self.passing.setdefault((value, "" if value in self.graph.free else origin.phase), {})
        at_hand.update(lasting)
        return self.convert(value, at_hand, need, origin)

    def convert(
        self, value: Value, at_hand: dict[Placement, Value], need: Placement, origin: Origin, copy: bool = False
    ) -> Value:
        """Starts from the nearest placement at hand, and adds those that it passes through."""
        if need in at_hand:
            return at_hand[need]
        bucketed = value not in self.graph.uses or self.graph.is_bucketed(value)
        builder, cargo = self.builder, Cargo(value.type, bucketed, value in self.graph.widened)
        source = min(at_hand, key=lambda start: self.routes.route(cargo, start, need)[0])
        for target in self.routes.route(cargo, source, need)[1]:
            axis = next(axis for axis, entry in enumerate(target) if entry != source[axis])
            op: Op = Move(axis, self.routes.costs.is_padded(source[axis], target[axis], axis))
            if collective_name(source[axis], target[axis]) is None:
                op = KeepCopy(axis) if copy and target == need and isinstance(target[axis], Split) else Keep(axis)
            dtype = working(value.dtype) if self.is_wide(value, target) else value.dtype
            old = builder.cast(at_hand[source], dtype, origin) if self.is_wide(value, target) else at_hand[source]
            at_hand[target] = builder.cast(builder.emit(op, [old], [old.type], [target], origin).result, dtype, origin)
            source = target
        return at_hand[need]

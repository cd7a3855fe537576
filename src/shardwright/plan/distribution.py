"""Makes the distributed program: runs each node by its strategy, and converts each operand to what that needs."""

from collections.abc import Callable

from shardwright.ir import Node, Op, Origin, Value, verified
from shardwright.plan.choices import Choices
from shardwright.plan.costs import collective_name
from shardwright.plan.distributed import Builder, Distributed, Keep, KeepCopy, Move
from shardwright.plan.graph import Graph
from shardwright.plan.placement import Placement, Split
from shardwright.plan.routes import Routes
from shardwright.plan.strategies import Strategy, placements, strategy_giving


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
            for old, new, given in zip(
                node.results, self.builder.run(node, operands, strategy).results, gives, strict=True
            ):
                held = self.choices.held.get(old, given)
                self.builder.stored.update([new] if old in self.graph.stored else [])
                self.passing[old, origin.phase] = {given: new}
                self.lasting[old] = {held: self.convert(old, {given: new}, held, origin, old in self.graph.stored)}
        wanted = zip(self.graph.program.outputs, self.choices.outputs, strict=True)
        outputs = [self.fetch(x, need, x.node.origin if x.node else origin) for x, need in wanted]
        return self.builder.finish(self.graph.program, outputs)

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
                self.followed[node, strategy, operands] = self.builder.run(node, operands, strategy).result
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
        route: Callable[..., tuple[float, list[Placement]]] = self.routes.route
        source = min(at_hand, key=lambda start: route(value.type, bucketed, start, need)[0])
        for target in route(value.type, bucketed, source, need)[1]:
            axis = next(axis for axis, entry in enumerate(target) if entry != source[axis])
            op: Op = Move(axis, self.routes.costs.is_padded(source[axis], target[axis], axis))
            if collective_name(source[axis], target[axis]) is None:
                op = KeepCopy(axis) if copy and target == need and isinstance(target[axis], Split) else Keep(axis)
            at_hand[target] = self.builder.emit(op, [at_hand[source]], [value.type], [target], origin).result
            source = target
        return at_hand[need]

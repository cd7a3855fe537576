"""The distributed program: still over whole tensors, but with every change of placement made explicit."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from shardwright.ir import Kind, Node, Op, Origin, Program, Signature, Type, Value
from shardwright.ir.printer import format_program
from shardwright.plan.choices import Choices
from shardwright.plan.costs import collective_name
from shardwright.plan.graph import Graph
from shardwright.plan.placement import Placement, Split, describe
from shardwright.plan.routes import Routes
from shardwright.plan.strategies import Strategy, placements, strategy_giving


@dataclass(frozen=True)
class _Relocation(Op):
    """Each result is the same tensor as the operand in its position, only placed otherwise."""

    exact: ClassVar[bool] = True

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return Signature.opaque(operands, results)


@dataclass(frozen=True)
class Keep(_Relocation):
    """Each device keeps its own part of what it has. Nothing is sent."""

    kind: ClassVar[Kind] = Kind.VIEW
    axis: int


@dataclass(frozen=True)
class KeepCopy(Keep):
    """Also copies the part, so that the whole can be dropped."""

    kind: ClassVar[Kind] = Kind.CONCATENATION


@dataclass(frozen=True)
class Move(_Relocation):
    """Starts the collectives that change one axis of each operand's placement, all in one round of messages."""

    kind: ClassVar[Kind] = Kind.COLLECTIVE
    effectful: ClassVar[bool] = True
    axis: int
    padded: bool = False
    """Whether it runs as one of the library's collectives, and not as direct messages."""


@dataclass(frozen=True)
class Wait(_Relocation):
    """Ends the collectives that give its operands."""

    kind: ClassVar[Kind] = Kind.COLLECTIVE
    effectful: ClassVar[bool] = True
    passes_through: ClassVar[bool] = True


def move_of(wait: Node) -> tuple[Node, int]:
    """The `Move` that a `Wait` ends, and its axis."""
    move = wait.operands[0].node
    assert move is not None and isinstance(move.op, Move)
    return move, move.op.axis


@dataclass(frozen=True)
class Distributed:
    program: Program
    placements: Mapping[Value, Placement]
    """Of every value but the literals."""
    strategies: Mapping[Node, Strategy]
    """Of every node but the relocations."""
    stored: Collection[Value]
    """The values that are expected to take memory."""

    def __str__(self) -> str:
        return format_program(self.program, lambda value: f" {{{describe(self.placements[value], value.shape)}}}")


@dataclass
class Builder:
    """Collects the nodes of a distributed program in order."""

    nodes: list[Node] = field(default_factory=list)
    placements: dict[Value, Placement] = field(default_factory=dict)
    strategies: dict[Node, Strategy] = field(default_factory=dict)
    stored: set[Value] = field(default_factory=set)

    def emit(
        self, op: Op, operands: Sequence[Value], types: Sequence[Type], places: Sequence[Placement], origin: Origin
    ) -> Node:
        node = Node(op, operands, types, origin)
        self.nodes.append(node)
        self.placements.update(zip(node.results, places, strict=True))
        return node

    def run(self, like: Node, operands: Sequence[Value], strategy: Strategy, origin: Origin | None = None) -> Node:
        node = self.emit(like.op, operands, like.types, placements(like.signature, strategy)[1], origin or like.origin)
        node.signature = like.signature
        self.strategies[node] = strategy
        return node

    def copy(self, node: Node, source: Distributed, new: dict[Value, Value]) -> Node:
        """Repeats a node of another distributed program. `new` maps that program's values to this one's."""
        operands = [new.get(operand, operand) for operand in node.operands]
        if node in source.strategies:
            made = self.run(node, operands, source.strategies[node])
        else:
            made = self.emit(node.op, operands, node.types, [source.placements[r] for r in node.results], node.origin)
        new.update(zip(node.results, made.results, strict=True))
        self.stored.update(new[result] for result in node.results if result in source.stored)
        return made

    def finish(self, like: Program, outputs: Sequence[Value]) -> Distributed:
        effects = [node for node in self.nodes if node.op.effectful and not isinstance(node.op, Move)]
        program = Program.of(like.inputs, outputs, like.updates, effects)
        return Distributed(program, self.placements, self.strategies, self.stored)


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

"""Plans the step that creates state, such as an optimizer's first, by the choices of the steady step.

The two are one program but for where the steady step reads what the first one makes. With the same choices they take
about the same memory. A second search is slower, and may miss the few choices that fit.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardwright.ir import Boundary, Node, Phase, Program, Value
from shardwright.plan.passes.recomputation import recompute
from shardwright.plan.plan import Plan, can_run
from shardwright.plan.search.candidates import PlanCandidate
from shardwright.plan.search.mesh import MeshSearch
from shardwright.sharding.graph import ShardingGraph


class SteadyStep(NamedTuple):
    program: Program
    boundary: Boundary
    plan: Plan


def like_steady(search: MeshSearch, steady: SteadyStep) -> PlanCandidate:
    """The solver chooses only for the nodes that the steady step lacks."""
    decisions = steady.plan.decisions
    recomputed = min(decisions.recomputed, search.variants.blocks)
    graph = search.variants.graph(recomputed)
    model = ShardingGraph(recompute(steady.program, decisions.recomputed), steady.boundary)
    chosen, twins = decisions.bind(model), _counterparts(graph, model)

    def allowed(subject: Node | Value, options: Sequence[Any]) -> Sequence[Any]:
        if isinstance(subject, Value) or subject not in twins:
            return options
        strategy = chosen.strategies.get(twins[subject])
        return [strategy] if strategy is not None and can_run(subject, strategy) else options

    choices = search.cheapest_among(recomputed, allowed)
    inputs = {(value.name, value.type): value for value in model.program.inputs}
    values = {x: inputs[x.name, x.type] for x in graph.program.inputs if (x.name, x.type) in inputs}
    values.update(pair for node, twin in twins.items() for pair in zip(node.results, twin.results, strict=True))
    held = {value: placement for value, placement in choices.held.items() if value not in values}
    held |= {value: chosen.held[twin] for value, twin in values.items() if twin in chosen.held and value in graph.uses}
    return search.evaluate(recomputed, replace(choices, held=held), decisions.budget)


def _counterparts(graph: ShardingGraph, model: ShardingGraph) -> dict[Node, Node]:
    """The passes are paired in order. The optimizer's formulas begin differently, and are paired from their ends."""
    passes = _numbered(model.program)
    twins = {node: passes[key] for key, node in _numbered(graph.program).items() if key in passes}
    ends = _new_state(model)
    pending = [(value.node, ends[name].node) for name, value in _new_state(graph).items() if name in ends]
    while pending:
        node, twin = pending.pop()
        if node is not None and twin is not None and node not in twins and _outline(node) == _outline(twin):
            twins[node] = twin
            pending += [(a.node, b.node) for a, b in zip(node.operands, twin.operands, strict=True)]
    return twins


def _outline(node: Node) -> Hashable:
    return node.op, node.types, len(node.operands), node.signature.sizes


def _numbered(program: Program) -> dict[Hashable, Node]:
    counts: Counter[Hashable] = Counter()
    numbered: dict[Hashable, Node] = {}
    for node in (node for node in program.nodes if node.origin.phase is not Phase.OPTIMIZER):
        kind = node.origin.module, node.origin.phase, _outline(node)
        counts[kind] += 1
        numbered[kind, counts[kind]] = node
    return numbered


def _new_state(graph: ShardingGraph) -> dict[str, Value]:
    program = graph.program
    names = {output: program.inputs[target].name for output, target in program.updates.items()}
    return {name: program.outputs[output] for output, name in (names | dict(graph.boundary.created)).items()}

"""Cuts a program of results and gradients in two: a forward pass that saves what it must, and a backward pass."""

import dataclasses

from shardwright.capture import Captured, Output, Role
from shardwright.capture.crossings import Graph
from shardwright.ir import Kind, Node, Program, Value
from shardwright.ir.index import dense_strides


def halves(joint: Captured, operands: int, results: int) -> tuple[Captured, Captured]:
    """The joint program takes `operands` tensors and then cotangents, and gives `results` tensors and then gradients.

    The forward half takes those operands, and gives the results and then the residuals. The backward half takes all
    the joint program's tensors and then the residuals, and gives the gradients.
    """
    program, count = joint.program, len(joint.tensors)
    late = set(program.inputs[operands:count])
    for node in program.nodes:
        late.update(node.results if late.intersection(node.operands) else ())
    effects = [node for node in program.nodes if node.op.effectful]
    early = [node for node in effects if not late.intersection(node.operands)]
    forward = set(Program.of(program.inputs, program.outputs[:results], effects=early).nodes)

    residuals: dict[Value, Value] = {}
    needed: set[Node] = set(effects).difference(early)
    pending = [*program.outputs[results:], *(x for node in program.nodes if node in needed for x in node.operands)]
    while pending:
        value = pending.pop()
        if value.node in forward and not _is_free(value.node):
            residuals.setdefault(value, Value(value.type, name=f"residual {len(residuals)}"))
        elif value.node is not None and value.node not in needed:
            needed.add(value.node)
            pending += value.node.operands

    new, later = dict(residuals), []
    for node in (node for node in program.nodes if node in needed):
        copy = Node(node.op, [new.get(x, x) for x in node.operands], node.types, node.origin)
        new.update(zip(node.results, copy.results, strict=True))
        later += [copy] if node.op.effectful else []

    inputs, layouts, device = program.inputs, joint.layouts, joint.outputs[0].device
    saved = tuple((dense_strides(value.shape), device) for value in residuals)
    first = dataclasses.replace(
        joint,
        program=Program.of(inputs[:operands] + inputs[count:], [*program.outputs[:results], *residuals], effects=early),
        tensors=joint.tensors[:operands],
        layouts=layouts[:operands] + layouts[count:],
        outputs=joint.outputs[:results] + tuple(Output(Role.DATA, *layout, False) for layout in saved),
        graph=Graph(),
    )
    gradients = [new.get(x, x) for x in program.outputs[results:]]
    second = dataclasses.replace(
        joint,
        program=Program.of([*inputs[:count], *residuals.values(), *inputs[count:]], gradients, effects=later),
        tensors=tuple(range(count + len(residuals))),
        layouts=layouts[:count] + saved + layouts[count:],
        outputs=joint.outputs[results:],
        graph=Graph(),
    )
    return first, second


def _is_free(node: Node) -> bool:
    """Whether to compute it again costs less than to keep it: a view, a constant, or arithmetic on single numbers."""
    single = node.op.kind is Kind.ELEMENT and node.result.type.numel <= 1
    return node.op.kind is Kind.VIEW or single or not node.operands

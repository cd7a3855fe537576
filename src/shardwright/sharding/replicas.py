"""Keeps replicas bitwise equal.

A value that every device computes for itself is the same everywhere only if the op is exact, or if all devices run
the very same kernel. Where they do not, one device's result is broadcast before it can reach an output.
"""

from shardwright.ir import Node, Value, verified
from shardwright.sharding.distributed import DistributedBuilder, DistributedProgram, Reshard


def redundant_nodes(distributed: DistributedProgram, axis: int, past_inexact: bool) -> set[Node]:
    """The inexact nodes that the members of an axis each compute alone, on the way to a replicated output."""
    found, seen = set(), set()
    pending = list(distributed.program.outputs)
    while pending:
        value = pending.pop()
        node = value.node
        if node is None or node in seen or distributed.placements[value][axis] is not None:
            continue
        if isinstance(node.op, Reshard) and node.op.axis == axis:
            continue
        seen.add(node)
        if not node.op.exact:
            found.add(node)
        if node.op.exact or past_inexact:
            pending.extend(node.operands)
    return found


@verified(DistributedProgram.verify)
def with_broadcasts(distributed: DistributedProgram, mesh_shape: tuple[int, ...]) -> DistributedProgram:
    program = distributed.program
    last = {axis: redundant_nodes(distributed, axis, False) for axis, size in enumerate(mesh_shape) if size > 1}
    builder = DistributedBuilder(placements={value: distributed.placements[value] for value in program.inputs})
    new: dict[Value, Value] = {}
    for node in program.nodes:
        builder.copy(node, distributed, new)
        for axis in (axis for axis, nodes in last.items() if node in nodes):
            for result in node.results:
                place = distributed.placements[result]
                new[result] = builder.emit(Reshard(axis), [new[result]], [result.type], [place], node.origin).result
    return builder.finish(program, [new.get(output, output) for output in program.outputs])

"""Keeps replicas bitwise equal.

A value that every device computes for itself is the same everywhere only if the op is exact, or if all devices run
the same kernel. Where they do not, one device's result is broadcast before it can reach an output.
"""

from shardwright.ir import Node, Shape, Value, verified
from shardwright.sharding.distributed import DistributedBuilder, DistributedProgram, Reshard


def replica_axes(
    distributed: DistributedProgram, mesh_shape: Shape, last_only: bool = False
) -> dict[Node, tuple[int, ...]]:
    """The inexact nodes that are replicated on the way to a replicated output, each with the axes where it is.

    With `last_only`, it leaves out those whose results pass through another such node.
    """
    found: dict[Node, tuple[int, ...]] = {}
    for axis in (axis for axis, members in enumerate(mesh_shape) if members > 1):
        seen, pending = set(), list(distributed.program.outputs)
        while pending:
            value = pending.pop()
            node = value.node
            if node is None or node in seen or distributed.placements[value][axis] is not None:
                continue
            if isinstance(node.op, Reshard) and node.op.axis == axis:
                continue
            seen.add(node)
            if not node.op.exact:
                found[node] = (*found.get(node, ()), axis)
            if node.op.exact or not last_only:
                pending.extend(node.operands)
    return found


@verified(DistributedProgram.verify)
def with_broadcasts(distributed: DistributedProgram, mesh_shape: Shape) -> DistributedProgram:
    program = distributed.program
    last = replica_axes(distributed, mesh_shape, last_only=True)
    builder = DistributedBuilder(placements={value: distributed.placements[value] for value in program.inputs})
    new: dict[Value, Value] = {}
    for node in program.nodes:
        builder.copy(node, distributed, new)
        for axis in last.get(node, ()):
            for result in node.results:
                place = distributed.placements[result]
                new[result] = builder.emit(Reshard(axis), [new[result]], [result.type], [place], node.origin).result
    return builder.finish(program, [new.get(output, output) for output in program.outputs])

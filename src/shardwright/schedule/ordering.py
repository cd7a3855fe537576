"""Reorders fused steps to lower peak memory: a kernel that frees more than it allocates runs as soon as it can.

The main case is a parameter's update, which then consumes the gradient while it is still in the cache.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from shardwright.fuse import Buffer, FusedProgram, Kernel, LibraryCall, Step


def order_for_memory(fused: FusedProgram, updates: Mapping[int, int]) -> FusedProgram:
    """Library calls keep their order, and no kernel passes a barrier.

    No update moves ahead of a check, or of a step that reads the old value.
    """
    readers: dict[Buffer, dict[Step, None]] = defaultdict(dict)
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    replaced = {fused.outputs[output].buffer: fused.inputs[target].buffer for output, target in updates.items()}
    external = {window.buffer for window in fused.inputs + fused.outputs}
    checks: list[Step] = []
    barriers: list[Step] = []
    predecessors: dict[Step, set[Step]] = {}
    successors: dict[Step, list[Step]] = defaultdict(list)
    for step in fused.steps:
        predecessors[step] = {writer for buffer in step.reads for writer in writers[buffer]} | {*barriers[-1:]}
        for buffer in step.writes:
            writers[buffer].append(step)
            predecessors[step].update([*readers[replaced[buffer]], *checks[-1:]] if buffer in replaced else ())
        for buffer in step.reads:
            readers[buffer][step] = None
        for earlier in predecessors[step]:
            successors[earlier].append(step)
        checks += [step] if isinstance(step, LibraryCall) and step.node.op.may_raise else []
        barriers += [step] if isinstance(step, LibraryCall) and step.node.op.is_barrier else []

    def frees_memory(kernel: Kernel) -> bool:
        freed = (buffer for buffer in set(kernel.reads) - external if len(readers[buffer]) == 1)
        return sum(buffer.nbytes for buffer in freed) > sum(b.nbytes for b in set(kernel.writes) - external)

    ordered: dict[Step, None] = {}
    for next_in_order in fused.steps:
        pending = [next_in_order]
        while pending:
            step = pending.pop()
            if step in ordered:
                continue
            ordered[step] = None
            for buffer in step.reads:
                readers[buffer].pop(step, None)
            for successor in successors[step]:
                predecessors[successor].discard(step)
            last_readers = [next(iter(readers[buffer])) for buffer in step.reads if len(readers[buffer]) == 1]
            for other in successors[step] + last_readers:
                if isinstance(other, Kernel) and not predecessors[other] and frees_memory(other):
                    pending.append(other)
    return dataclasses.replace(fused, steps=tuple(ordered))

"""Rewrites checks so that the tensors that they check can stay sharded.

A check is replicated on every rank, so that all raise together before any has written state. Here each rank reduces
its own shard, and only the worst element of all is checked.
"""

from collections.abc import Collection, Sequence

import torch

from shardwright.ir import Node, Program, Value, rewrite
from shardwright.ops import elementwise as e
from shardwright.ops.checks import CheckIndices, CheckTrue
from shardwright.ops.reductions import reduce
from shardwright.ops.views import reshape

_NONE = torch.iinfo(torch.int64).min


def shard_checks(program: Program, split: Collection[int]) -> Program:
    """Applies to the checks of whatever depends on the inputs in the positions `split`."""
    reached = {program.inputs[position] for position in split}
    for node in program.nodes:
        reached.update(() if reached.isdisjoint(node.operands) else node.results)
    checked: dict[object, Value] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value] | None:
        op = node.op
        if not isinstance(op, CheckIndices | CheckTrue) or node.result not in reached or node.result.type.numel < 2:
            return None
        (x,) = operands
        if (op, x) not in checked:  # The backward pass checks the same indices again.
            checked[op, x] = e.where(_are_in_range(op, x) if isinstance(op, CheckIndices) else _are_true(op, x), x, 0)
        return [checked[op, x]]

    return rewrite(program, rule)


def _are_true(check: CheckTrue, x: Value) -> Value:
    all_true = reshape(reduce("min", e.cast(x, torch.bool), range(x.rank)), ())
    return check(all_true.type, all_true)


def _are_in_range(check: CheckIndices, indices: Value) -> Value:
    indices = e.cast(indices, torch.int64)
    outside = e.bitwise_or(e.lt(indices, check.low), e.ge(indices, check.high))
    outside = outside if check.ignored is None else e.bitwise_and(outside, e.ne(indices, check.ignored))
    worst = reshape(reduce("max", e.where(outside, e.maximum(indices, _NONE + 1), _NONE), range(indices.rank)), ())
    return e.eq(CheckIndices(check.low, check.high, _NONE)(worst.type, worst), _NONE)

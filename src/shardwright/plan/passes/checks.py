"""Rewrites checks into reductions, so that they neither gather a sharded tensor nor make the host wait for a GPU."""

from collections.abc import Collection, Sequence

import torch

from shardwright.ir import Node, Program, Value, rewrite, stamp, verify
from shardwright.ir.op import next_serial
from shardwright.ir.sizes import is_known_at_most
from shardwright.ir.verify import verified
from shardwright.ops import elementwise as e
from shardwright.ops.checks import PASSED, Check, CheckIndices, CheckStatus, CheckTrue
from shardwright.ops.reductions import reduce
from shardwright.ops.views import concatenate, reshape


def shard_checks(program: Program, split: Collection[int]) -> Program:
    """Lets the tensors that depend on the inputs in the positions `split` stay sharded while they are checked.

    A check is replicated on every rank, so that all raise together before any has written state. Here each rank reduces
    its own shard, and only the worst element of all is checked.
    """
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


@verified(verify)
def defer_checks(program: Program) -> Program:
    """Has the device work out each check's status, and the host read them all in one `CheckStatus`.

    The program runs on after a check has failed, so an index that is out of range becomes 0. The status is read before
    any state is written, and before any op that has an effect of its own.
    """
    last = next((node for node in reversed(program.nodes) if isinstance(node.op, Check)), None)
    new: dict[Value, Value] = {}
    checked: dict[tuple[Check, Value], Value] = {}
    pending: list[tuple[Check, Value]] = []
    effects: list[Node] = []

    def read_status() -> None:
        if pending:
            statuses = concatenate([reshape(status, [1]) for _, status in pending], 0)
            effects.append(Node(CheckStatus(tuple(check for check, _ in pending)), [statuses], [statuses.type]))
            pending.clear()

    for node in program.nodes:
        op, operands, since = node.op, [new.get(operand, operand) for operand in node.operands], next_serial()
        if isinstance(op, Check) and _can_be_deferred(op, operands[0]):
            (x,) = operands
            if (op, x) not in checked:  # The backward pass checks the same indices again.
                pending.append((op, _status(op, x)))
                checked[op, x] = e.where(_outside(op, x), 0, x) if isinstance(op, CheckIndices) else x
            new[node.result] = checked[op, x]
        else:
            if op.effectful and not op.found_size:
                read_status()
            copy = Node(op, operands, node.types, node.origin)
            new.update(zip(node.results, copy.results, strict=True))
            effects += [copy] if op.effectful else []
        if node is last:
            read_status()
        made = [
            *(new[x] for x in node.results),
            *(x for _, x in pending[-1:]),
            *(x for y in effects[-2:] for x in y.results),
        ]
        stamp(made, node.origin, since)
    return Program.of(program.inputs, [new.get(x, x) for x in program.outputs], program.updates, effects)


def _can_be_deferred(check: Check, x: Value) -> bool:
    """An empty table has no index that is safe to read."""
    return x.type.numel != 0 and (not isinstance(check, CheckIndices) or is_known_at_most(1, check.high))


def _status(check: Check, x: Value) -> Value:
    """The largest bad element, or `PASSED`."""
    if isinstance(check, CheckIndices):
        statuses = e.where(_outside(check, x), e.maximum(e.cast(x, torch.int64), PASSED + 1), PASSED)
    else:
        statuses = e.mul(e.cast(e.cast(x, torch.bool), torch.int64), PASSED)
    return reshape(reduce("max", statuses, range(x.rank)), ())


def _outside(check: CheckIndices, indices: Value) -> Value:
    indices = e.cast(indices, torch.int64)
    outside = e.bitwise_or(e.lt(indices, check.low), e.ge(indices, check.high))
    return outside if check.ignored is None else e.bitwise_and(outside, e.ne(indices, check.ignored))


def _are_true(check: CheckTrue, x: Value) -> Value:
    all_true = reshape(reduce("min", e.cast(x, torch.bool), range(x.rank)), ())
    return check(all_true.type, all_true)


def _are_in_range(check: CheckIndices, indices: Value) -> Value:
    worst = _status(check, indices)
    return e.eq(CheckIndices(check.low, check.high, PASSED)(worst.type, worst), PASSED)

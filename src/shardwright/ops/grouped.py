"""Matrix products in which each row belongs to a group with a matrix of its own, as in a mixture of experts.

PyTorch tells the groups by where they end. Here each row carries its group's number, so any rows make a valid shard.
The groups can be split too, like a table: a shard multiplies the rows of its own groups, and gives zero for others.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from shardwright.ir import Node, Op, Signature, Type, Value
from shardwright.ops import elementwise as e
from shardwright.ops.contractions import matmul, multiply_into
from shardwright.ops.creation import iota
from shardwright.ops.lowering import aten, lowers
from shardwright.ops.reductions import total
from shardwright.ops.views import along, full, reshape, transpose


@dataclass(frozen=True)
class _Grouped(Op):
    """The last operand has each row's group, or -1 for none. Rows of one group are best kept together."""

    mixed_precision = True
    text: ClassVar[str]

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        signature = Signature.parse(self.text, operands, results)
        return dataclasses.replace(
            signature, lookup=(2, signature.names.index("g")) if "g" in signature.names else None
        )

    def flops(self, node: Node) -> float:
        return 2 * node.operands[0].type.numel * node.result.shape[-1]

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        result = torch.empty(types[0].shape, dtype=types[0].dtype, device=device)
        self.evaluate_into(operands, [result])
        return result


def _runs(groups: torch.Tensor) -> Iterator[tuple[int, slice]]:
    numbers, counts = torch.stack(groups.unique_consecutive(return_counts=True)).tolist()
    start = 0
    for group, count in zip(numbers, counts, strict=True):
        yield group, slice(start, start + count)
        start += count


@dataclass(frozen=True)
class GroupedMatmul(_Grouped):
    """Multiplies each row by its group's matrix."""

    text = "m k, g k n, m -> m n"

    def evaluate_into(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        x, matrices, groups = operands
        for group, rows in _runs(groups):
            if group < 0:
                results[0][rows].zero_()
            else:
                multiply_into(results[0][rows], x[rows], matrices[group])


@dataclass(frozen=True)
class GroupedOuter(_Grouped):
    """Adds up the outer products of each group's rows, which is the gradient of its matrix."""

    text = "m k, m n, m -> g k n"

    def evaluate_into(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        (x, y, groups), sums = operands, results[0]
        untouched = set(range(len(sums)))
        for group, rows in _runs(groups):
            if group in untouched:
                multiply_into(sums[group], x[rows].T, y[rows])
                untouched.remove(group)
            elif group >= 0:
                sums[group].addmm_(x[rows].T.to(sums.dtype), y[rows].to(sums.dtype))
        for group in untouched:
            sums[group].zero_()


def _groups(ends: Value, rows: int) -> Value:
    passed = e.ge(along(iota(rows), 0, 2), along(e.cast(ends, torch.int64), 1, 2))
    groups = reshape(total(e.cast(passed, torch.int64), [1]), (rows,))
    return e.where(e.lt(groups, ends.shape[0]), groups, -1)


@lowers(aten._grouped_mm)
def _grouped_mm(out: Type, x: Value, y: Value, offs: Any = None, bias: None = None, out_dtype: Any = None) -> Value:
    if x.type.numel == 0 or y.type.numel == 0:
        return full(out.shape, 0, out.dtype)
    if x.rank == y.rank == 3:
        return matmul(x, y)
    if x.rank == y.rank:
        return GroupedOuter()(out, transpose(x), y, _groups(offs, y.shape[0]))
    if x.rank == 2:
        return GroupedMatmul()(out, x, y, _groups(offs, x.shape[0]))
    return transpose(_grouped_mm(Type(out.shape[::-1], out.dtype), transpose(y), transpose(x), offs))


def fake_grouped_mm(x: torch.Tensor, y: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """PyTorch's own fake kernel takes only bfloat16, although its real ones take more."""
    if not {x.dim(), y.dim()} <= {2, 3} or x.shape[-1] != y.shape[-2]:
        raise RuntimeError(f"grouped_mm cannot multiply {list(x.shape)} by {list(y.shape)}")
    if not x.dtype == y.dtype == (out_dtype or x.dtype) or not x.is_floating_point() or bias is not None:
        raise RuntimeError("grouped_mm needs one floating-point dtype for its operands and its result, and no bias")
    if (offs is None) != (x.dim() == y.dim() == 3) or not (
        offs is None or (offs.dim(), offs.dtype) == (1, torch.int32)
    ):
        raise RuntimeError("grouped_mm needs a vector of int32 offsets if an operand is a matrix, and none otherwise")
    counts = {len(stack) for stack in (x, y) if stack.dim() == 3} | (set() if offs is None else {len(offs)})
    if len(counts) > 1:
        raise RuntimeError(f"grouped_mm needs one number of groups, but got {sorted(counts)}")
    return x.new_empty((*(counts if x.dim() == y.dim() else ()), x.shape[-2], y.shape[-1]))

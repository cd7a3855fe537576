"""Matrix products.

PyTorch flattens a batch of sequences into rows before it multiplies. Nothing is lost by that here: the planner
sees the rows as a product of factors, and can split either.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.ir import Node, Op, Signature, Type, Value
from shardwright.ops import elementwise as e
from shardwright.ops.lowering import Operand, aten, lowers
from shardwright.ops.pointwise import scaled_sum
from shardwright.ops.reductions import total
from shardwright.ops.views import broadcast, full, reshape

_TALL_STACK, _TINY_SIDE = 256, 8


@dataclass(frozen=True)
class Matmul(Op):
    """Of two matrices, or of two equally long stacks of them."""

    family = "matmul"

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return Signature.parse("... m k, ... k n -> ... m n", operands, results)

    def flops(self, node: Node) -> float:
        return 2 * math.prod(node.signature.sizes)

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        return torch.matmul(*operands)

    def evaluate_into(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        (torch.mm if results[0].dim() == 2 else torch.bmm)(operands[0], operands[1], out=results[0])

    def simplify(self, operands: Sequence[Value], types: Sequence[Type]) -> Value | None:
        return e.mul(*operands) if operands[0].shape[-1] == 1 and types[0].dtype.itemsize >= 4 else None

    def expand(self, operands: Sequence[Value], types: Sequence[Type], device: torch.device) -> Sequence[Value] | None:
        """A tall stack of tiny matrices is faster as a loop nest, since a library starts afresh for each of them."""
        x, y = operands
        tiny = x.rank == 3 and x.shape[0] >= _TALL_STACK and max(*x.shape[1:], y.shape[2]) <= _TINY_SIDE
        if not tiny or device.type != "cpu" or x.dtype not in (torch.float32, torch.float64):
            return None
        terms = e.mul(reshape(x, (*x.shape, 1)), reshape(y, (y.shape[0], 1, *y.shape[1:])))
        return [reshape(total(terms, [2]), types[0].shape)]


def matmul(x: Value, y: Value) -> Value:
    shape = (*x.shape[:-1], y.shape[-1])
    if x.shape[-1] == 0:
        return full(shape, 0, x.dtype)
    if x.rank <= 3:
        return Matmul()(Type(shape, x.dtype), x, y)
    stacks = [reshape(z, (math.prod(z.shape[:-2]), *z.shape[-2:])) for z in (x, y)]
    return reshape(matmul(*stacks), shape)


@lowers(aten.mm.default, aten.bmm.default)
def _mm(out: Type, x: Value, y: Value) -> Value:
    return matmul(x, y)


@lowers(aten.mv, aten.dot)
def _mv(out: Type, x: Value, y: Value) -> Value:
    rows = x if x.rank == 2 else reshape(x, (1, *x.shape))
    return reshape(matmul(rows, reshape(y, (*y.shape, 1))), out.shape)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def _addmm(out: Type, bias: Value, x: Value, y: Value, beta: Operand = 1, alpha: Operand = 1) -> Any:
    if isinstance(beta, Value):
        return NotImplemented  # A beta of zero ignores the bias, which is not known until the call.
    product = _mv(out, x, y) if y.rank == 1 else matmul(x, y)
    return broadcast(scaled_sum([(product, alpha), (bias, beta)]), out.shape)

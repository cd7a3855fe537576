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
_WIDENED_ELEMENTS, _SHORTEST_STRETCH = 1 << 20, 256


@dataclass(frozen=True)
class Matmul(Op):
    """Of two matrices, or of two equally long stacks of them."""

    family = "matmul"
    mixed_precision = True

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return Signature.parse("... m k, ... k n -> ... m n", operands, results)

    def flops(self, node: Node) -> float:
        return 2 * math.prod(node.signature.sizes)

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        return torch.matmul(*(operand.to(types[0].dtype) for operand in operands))

    def evaluate_into(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        multiply_into(results[0], operands[0], operands[1])

    def simplify(self, operands: Sequence[Value], types: Sequence[Type]) -> Value | None:
        if operands[0].shape[-1] != 1 or types[0].dtype.itemsize < 4:
            return None
        return e.mul(*(e.cast(operand, types[0].dtype) for operand in operands))

    def expand(self, operands: Sequence[Value], types: Sequence[Type], device: torch.device) -> Sequence[Value] | None:
        """A tall stack of tiny matrices is faster as a loop nest, since a library starts afresh for each of them."""
        x, y = operands
        tiny = x.rank == 3 and x.shape[0] >= _TALL_STACK and max(*x.shape[1:], y.shape[2]) <= _TINY_SIDE
        if not tiny or device.type != "cpu" or x.dtype not in (torch.float32, torch.float64):
            return None
        terms = e.mul(reshape(x, (*x.shape, 1)), reshape(y, (y.shape[0], 1, *y.shape[1:])))
        return [reshape(total(terms, [2]), types[0].shape)]


def multiply_into(result: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
    """Half-precision operands may have a float32 result, which is then the sum as it was accumulated, unrounded.

    Only CUDA has a kernel for that. Elsewhere the operands are widened, a stretch of the contraction at a time.
    """
    multiply = torch.mm if result.dim() == 2 else torch.bmm
    if x.dtype == result.dtype:
        multiply(x, y, out=result)
    elif x.is_cuda:
        multiply(x, y, out_dtype=result.dtype, out=result)
    else:
        add = result.addmm_ if result.dim() == 2 else result.baddbmm_
        stretch = max(_SHORTEST_STRETCH, _WIDENED_ELEMENTS * x.shape[-1] // max(x.numel() + y.numel(), 1))
        for number, (left, right) in enumerate(zip(x.split(stretch, -1), y.split(stretch, -2), strict=True)):
            add(left.to(result.dtype), right.to(result.dtype), beta=min(number, 1))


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

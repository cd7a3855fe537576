"""Reading and writing a vector through arbitrary strides, for the views that no other op expresses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardwright.ir import Op, Signature, Strides, Type, Value
from shardwright.ir.index import is_dense, memory_order
from shardwright.ops.views import permute, reshape


@dataclass(frozen=True)
class Strided(Op):
    exact = True
    strides: Strides
    offset: int

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return Signature.opaque(operands, results)

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        vector = operands[0].contiguous()
        return vector.as_strided(types[0].shape, self.strides, vector.storage_offset() + self.offset)

    def _order(self, view: Type, vector: Type) -> list[int] | None:
        """The view's dimensions from outermost to innermost, if it only rearranges the whole vector."""
        rearranges = is_dense(view.shape, self.strides) and view.numel == vector.numel
        return memory_order(self.strides) if rearranges else None

    def simplify(self, operands: Sequence[Value], types: Sequence[Type]) -> Value | None:
        order = self._order(types[0], operands[0].type)
        if order is None:
            return None
        laid_out = reshape(operands[0], [types[0].shape[dim] for dim in order])
        return permute(laid_out, [order.index(dim) for dim in range(len(order))])


@dataclass(frozen=True)
class StridedWrite(Strided):
    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        vector = operands[0].clone(memory_format=torch.contiguous_format)
        vector.as_strided(operands[1].shape, self.strides, self.offset).copy_(operands[1])
        return vector

    def simplify(self, operands: Sequence[Value], types: Sequence[Type]) -> Value | None:
        order = self._order(operands[1].type, types[0])
        return None if order is None else reshape(permute(operands[1], order), types[0].shape)

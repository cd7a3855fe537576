"""Reading and writing a vector through arbitrary strides, for the views that no other op expresses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardwright.ir import Op, Signature, Strides, Type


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


@dataclass(frozen=True)
class StridedWrite(Strided):
    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        vector = operands[0].clone(memory_format=torch.contiguous_format)
        vector.as_strided(operands[1].shape, self.strides, self.offset).copy_(operands[1])
        return vector

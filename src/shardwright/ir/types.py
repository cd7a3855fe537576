"""The types of tensors: a shape and a dtype, with no device or strides."""

import math
from dataclasses import dataclass

import torch

from shardwright.ir.sizes import hint

Shape = tuple[int, ...]
Strides = tuple[int, ...]
Number = bool | int | float


@dataclass(frozen=True, slots=True)
class Type:
    shape: Shape
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """With symbolic sizes, at their hints."""
        return hint(self.numel) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{','.join(map(str, self.shape))}]"

"""Ops that pass a value on if it is valid, and raise what eager PyTorch raises if it is not.

A check is never split, so every rank sees the same values and raises together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardwright.errors import Error
from shardwright.ir import Op, Signature, Type, Value


@dataclass(frozen=True)
class Check(Op):
    exact = True
    may_raise = True
    passes_through = True

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return Signature.opaque(operands, results)


@dataclass(frozen=True)
class CheckIndices(Check):
    low: int
    high: int
    ignored: int | None = None

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        (indices,) = operands
        outside = (indices < self.low) | (indices >= self.high)
        if self.ignored is not None:
            outside &= indices != self.ignored
        if outside.any():
            raise IndexError(f"index {indices[outside][0].item()} is out of range for a dimension of size {self.high}")
        return indices


@dataclass(frozen=True)
class CheckTrue(Check):
    message: str

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        if not operands[0].all():
            raise RuntimeError(self.message)
        return operands[0]


class AssumptionFailed(Error):
    """A branch takes the side that its program was not captured for. No state has been written."""

    def __init__(self, branch: int) -> None:
        super().__init__(branch)
        self.branch = branch

    def __str__(self) -> str:
        return "A value is not finite, and this program holds only the side of the branch on which it is."


@dataclass(frozen=True)
class Assume(Check):
    effectful = True
    branch: int

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        if not operands[0]:
            raise AssumptionFailed(self.branch)
        return operands[0]


def check_indices(indices: Value, size: int, *, negative: bool = False, ignored: int | None = None) -> Value:
    return CheckIndices(-size if negative else 0, size, ignored)(indices.type, indices)


def check_divisor(divisor: Value) -> Value:
    return divisor if divisor.number else CheckTrue("ZeroDivisionError")(divisor.type, divisor)

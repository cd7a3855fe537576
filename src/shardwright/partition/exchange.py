"""The one collective. Every member says which box of a tensor it has and which it wants; the overlaps are sent.

All-gather, reduce-scatter, all-to-all, all-reduce and broadcast are choices of boxes, even or not.
"""

from dataclasses import dataclass
from typing import ClassVar

from shardwright.ir import Kind, Op, Signature, Type
from shardwright.sharding.placement import Box, extents


@dataclass(frozen=True)
class Transfer:
    """With a `reduction`, the boxes overlap, and what arrives is combined in the order of the members."""

    name: str
    have: tuple[Box, ...]
    want: tuple[Box, ...]
    reduction: str | None

    def piece(self, sender: int, receiver: int) -> Box | None:
        """What one member sends to another, if anything."""
        pairs = zip(self.have[sender], self.want[receiver], strict=True)
        box = tuple((max(have[0], want[0]), min(have[1], want[1])) for have, want in pairs)
        return box if all(extents(box)) else None


@dataclass(frozen=True)
class Exchange(Op):
    """Starts a transfer for each operand among `ranks`, of which this one is member `me`. A `Wait` ends them."""

    kind: ClassVar[Kind] = Kind.COLLECTIVE
    effectful: ClassVar[bool] = True
    exact: ClassVar[bool] = True
    ranks: tuple[int, ...]
    me: int
    transfers: tuple[Transfer, ...]
    padded: bool

    def __str__(self) -> str:
        names = "+".join(dict.fromkeys(transfer.name for transfer in self.transfers))
        return f"{names}[ranks={list(self.ranks)}{', padded' * self.padded}]"

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        for transfer, operand, result in zip(self.transfers, operands, results, strict=True):
            if (operand.shape, result.shape) != (extents(transfer.have[self.me]), extents(transfer.want[self.me])):
                raise ValueError(f"{operand} and {result} are not the boxes of the {transfer.name}")
        return Signature.opaque(operands, results)

"""Carries out an `Exchange` as one round of point-to-point messages.

A large piece travels alone, and straight between its tensors where they are contiguous. The small pieces for one
peer are packed into one message. Partial results are combined in the order of the members, so that all who combine
the same parts get the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.cluster.group import WORLD
from shardwright.fuse import Window
from shardwright.runtime.padded import PaddedRound
from shardwright.sharding.boxes import within
from shardwright.sharding.partition import Exchange
from shardwright.sharding.placement import extents

_LARGE = 1 << 16
_ALIGNMENT = 64
_COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


@dataclass(frozen=True)
class _Piece:
    transfer: int
    where: tuple[slice, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    staged_at: int | None
    """Its offset in the staging memory, or None if it is sent or received where it lies."""

    def staged(self, staging: torch.Tensor) -> torch.Tensor:
        assert self.staged_at is not None
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        return staging[self.staged_at : self.staged_at + nbytes].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class _Message:
    """Either one piece where it lies, or a stretch of the staging memory."""

    rank: int
    content: _Piece | slice


class DirectRound:
    def __init__(self, exchange: Exchange, operands: Sequence[Window], results: Sequence[Window]) -> None:
        self.exchange = exchange
        self.staging_bytes = 0
        self._sends: list[_Message] = []
        self._receives: list[_Message] = []
        self._packed: list[_Piece] = []
        self._arriving: dict[tuple[int, int], _Piece] = {}
        me, members = exchange.me, len(exchange.ranks)
        for peer in ((me + step) % members for step in range(1, members)):
            self._packed += self._plan(me, peer, operands, self._sends)
            self._arriving |= {(piece.transfer, peer): piece for piece in self._plan(peer, me, results, self._receives)}
        self._kept = [
            (within(box, transfer.want[me]), within(box, transfer.have[me]))
            if (box := transfer.piece(me, me))
            else None
            for transfer in exchange.transfers
        ]
        """For each transfer: where this member's own part goes in the result, and where it lies in the operand."""

    def _plan(self, sender: int, receiver: int, windows: Sequence[Window], messages: list[_Message]) -> list[_Piece]:
        """Both ends cut the same pieces into the same messages, since they go by sizes alone."""
        exchange, sending = self.exchange, sender == self.exchange.me
        rank = exchange.ranks[receiver if sending else sender]
        boxes = [(number, box) for number, t in enumerate(exchange.transfers) if (box := t.piece(sender, receiver))]
        sized = [(math.prod(extents(box)) * windows[n].buffer.dtype.itemsize, n, box) for n, box in boxes]
        small = [item for item in sized if item[0] < _LARGE]
        pieces = []
        for message in ([small] if small else []) + [[item] for item in sized if item[0] >= _LARGE]:
            start = self.staging_bytes
            for nbytes, number, box in message:
                transfer, window = exchange.transfers[number], windows[number]
                where = within(box, (transfer.have if sending else transfer.want)[exchange.me])
                # Only the first of the other members' parts can land where the total is going to be.
                free = sending or transfer.reduction is None or sender == (1 if receiver == 0 else 0)
                direct = nbytes >= _LARGE and free and _is_contiguous(extents(box), window.strides)
                pieces.append(
                    _Piece(number, where, extents(box), window.buffer.dtype, None if direct else self.staging_bytes)
                )
                self.staging_bytes += 0 if direct else -(-nbytes // _ALIGNMENT) * _ALIGNMENT
            end = self.staging_bytes if message is small else start + message[0][0]
            messages.append(_Message(rank, pieces[-1] if pieces[-1].staged_at is None else slice(start, end)))
        return pieces

    def start(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], staging: torch.Tensor
    ) -> list[Any]:
        for piece in self._packed:
            if piece.staged_at is not None:
                piece.staged(staging).copy_(operands[piece.transfer][piece.where])

        def part(message: _Message, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, int]:
            content = message.content
            if isinstance(content, slice):
                return staging[content], message.rank
            return tensors[content.transfer][content.where].view(-1).view(torch.uint8), message.rank

        return WORLD.post([part(x, results) for x in self._receives], [part(x, operands) for x in self._sends])

    def finish(
        self,
        works: Sequence[Any],
        operands: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        staging: torch.Tensor,
    ) -> None:
        for work in works:
            work.wait()
        me = self.exchange.me
        for number, (transfer, operand, result) in enumerate(
            zip(self.exchange.transfers, operands, results, strict=True)
        ):
            parts = []
            for member in range(len(self.exchange.ranks)):
                if member == me and (kept := self._kept[number]):
                    parts.append((kept[0], operand[kept[1]]))
                elif (piece := self._arriving.get((number, member))) and piece.staged_at is not None:
                    parts.append((piece.where, piece.staged(staging)))
                elif piece and transfer.reduction:
                    parts.append((piece.where, result))
            if transfer.reduction is None:
                for where, part in parts:
                    result[where].copy_(part)
            else:
                for position, (_, part) in enumerate(parts[1:]):
                    _COMBINE[transfer.reduction](result if position else parts[0][1], part, out=result)


class RoundThroughHost:
    """A GPU's round in a job with CPU ranks: the same messages, from and to copies in the host's memory."""

    staging_bytes = 0

    def __init__(self, inner: DirectRound | PaddedRound) -> None:
        self.exchange, self._inner = inner.exchange, inner
        self._copies: list[Any] = []

    def start(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], staging: torch.Tensor
    ) -> list[Any]:
        self._copies = [
            [torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x) for x in operands],
            [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in results],
            torch.empty(self._inner.staging_bytes, dtype=torch.uint8, device="cpu"),
        ]
        return self._inner.start(*self._copies)

    def finish(
        self,
        works: Sequence[Any],
        operands: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        staging: torch.Tensor,
    ) -> None:
        copies, self._copies = self._copies, []
        self._inner.finish(works, *copies)
        for result, arrived in zip(results, copies[1], strict=True):
            result.copy_(arrived)


Round = DirectRound | PaddedRound | RoundThroughHost


def round_for(exchange: Exchange, operands: Sequence[Window], results: Sequence[Window], through_host: bool) -> Round:
    round_ = (
        PaddedRound(exchange, results[0].buffer.dtype) if exchange.padded else DirectRound(exchange, operands, results)
    )
    return RoundThroughHost(round_) if through_host else round_


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return torch.empty_strided(shape, strides, device="meta").is_contiguous()

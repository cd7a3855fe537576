"""Plans an `Exchange` as one round of messages: what to pack, what to send and receive, and what to unpack.

A direct round uses point-to-point messages. A large piece travels alone, and straight between its tensors where they
are contiguous. The small pieces for one peer are packed into one message. Partial results are reduced in the order of
the members, so that all who reduce the same parts get the same bits.

A padded round is one all-gather or reduce-scatter of the communication library, with every member's shard padded to the
largest. The library sends these round a ring, which crosses a slow link once where direct messages cross it many times.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwright.fuse import StridedView
from shardwright.ir import Type
from shardwright.sharding.boxes import Index, within
from shardwright.sharding.partition import Exchange
from shardwright.sharding.placement import Box, extents

ALIGNMENT = 64
_LARGE_BYTES = 1 << 16
_STAGING = -1


class TensorRegion(NamedTuple):
    """A part of one of a round's tensors, which are numbered as its operands, its results and then its staging bytes.

    A region of the staging bytes may be viewed as a `type`.
    """

    tensor: int
    slices: Index
    type: Type | None = None


class RegionCopy(NamedTuple):
    """Writes the `reduction` of the `sources`, in their order, to the `target`. A single source is just copied."""

    target: TensorRegion
    sources: tuple[TensorRegion, ...]
    reduction: str | None = None


Messages = tuple[tuple[TensorRegion, int], ...]
"""Contiguous regions, each with the rank at its other end."""


@dataclass(frozen=True)
class Round:
    """The `packs` run before the messages start, and the `unpacks` after they have arrived."""

    exchange: Exchange
    staging_bytes: int
    packs: tuple[RegionCopy, ...]
    sends: Messages
    receives: Messages
    unpacks: tuple[RegionCopy, ...]
    through_host: bool
    """Whether the round works on copies in the host's memory, as a GPU must in a job that has CPU ranks."""


def plan_round(
    exchange: Exchange, operands: Sequence[StridedView], results: Sequence[StridedView], through_host: bool
) -> Round:
    if exchange.padded:
        return _padded_round(exchange, results[0].buffer.dtype, through_host)
    return _DirectRound(exchange, [*operands, *results]).plan(through_host)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _staged(offset: int, type_: Type) -> TensorRegion:
    return TensorRegion(_STAGING, (slice(offset, offset + type_.nbytes),), type_)


def _in_operand(exchange: Exchange, transfer: int, box: Box) -> TensorRegion:
    return TensorRegion(transfer, within(box, exchange.transfers[transfer].have[exchange.me]))


def _in_result(exchange: Exchange, transfer: int, box: Box) -> TensorRegion:
    return TensorRegion(len(exchange.transfers) + transfer, within(box, exchange.transfers[transfer].want[exchange.me]))


class _DirectRound:
    def __init__(self, exchange: Exchange, windows: Sequence[StridedView]) -> None:
        self.exchange, self.windows, self.staging_bytes = exchange, windows, 0
        self.sends: list[tuple[TensorRegion, int]] = []
        self.receives: list[tuple[TensorRegion, int]] = []
        self.packs: list[RegionCopy] = []
        self.arrivals: dict[tuple[int, int], TensorRegion] = {}
        """Where each piece is once it has arrived, by its transfer and its sender."""

    def plan(self, through_host: bool) -> Round:
        me, members = self.exchange.me, len(self.exchange.ranks)
        for peer in ((me + step) % members for step in range(1, members)):
            self._add_messages(me, peer)
            self._add_messages(peer, me)
        unpacks = tuple(fill for number in range(len(self.exchange.transfers)) for fill in self._unpacks(number))
        messages = tuple(self.sends), tuple(self.receives)
        return Round(self.exchange, self.staging_bytes, tuple(self.packs), *messages, unpacks, through_host)

    def _add_messages(self, sender: int, receiver: int) -> None:
        """Both ends group the same pieces into the same messages, since they go by sizes alone."""
        exchange, sending = self.exchange, sender == self.exchange.me
        messages, peer = (self.sends, receiver) if sending else (self.receives, sender)
        boxes = {number: box for number, t in enumerate(exchange.transfers) if (box := t.piece(sender, receiver))}
        types = {number: Type(extents(box), self.windows[number].buffer.dtype) for number, box in boxes.items()}
        small = [number for number in boxes if types[number].nbytes < _LARGE_BYTES]
        for message in filter(None, [small, *([number] for number in boxes if types[number].nbytes >= _LARGE_BYTES)]):
            start = self.staging_bytes
            for number in message:
                piece = (_in_operand if sending else _in_result)(exchange, number, boxes[number])
                # Only the first of the other members' partial results can land where the total is going to be.
                has_room = sending or not exchange.transfers[number].reduction or sender == (1 if receiver == 0 else 0)
                if message is small or not has_room or not _is_contiguous(types[number], self.windows[piece.tensor]):
                    staged = _staged(self.staging_bytes, types[number])
                    self.staging_bytes += aligned(types[number].nbytes)
                    self.packs += [RegionCopy(staged, (piece,))] if sending else []
                    piece = staged
                if not sending:
                    self.arrivals[number, sender] = piece
            content = TensorRegion(_STAGING, (slice(start, self.staging_bytes),)) if message is small else piece
            messages.append((content, exchange.ranks[peer]))

    def _unpacks(self, number: int) -> Iterator[RegionCopy]:
        exchange, transfer = self.exchange, self.exchange.transfers[number]
        parts = []
        for member in range(len(exchange.ranks)):
            if box := transfer.piece(member, exchange.me):
                source = _in_operand(exchange, number, box) if member == exchange.me else self.arrivals[number, member]
                parts.append((_in_result(exchange, number, box), source))
        if transfer.reduction is None:
            yield from (RegionCopy(target, (source,)) for target, source in parts if source != target)
        elif parts:
            yield RegionCopy(parts[0][0], tuple(source for _, source in parts), transfer.reduction)


def _is_contiguous(piece: Type, window: StridedView) -> bool:
    return torch.empty_strided(piece.shape, window.strides, device="meta").is_contiguous()


def _padded_round(exchange: Exchange, dtype: torch.dtype, through_host: bool) -> Round:
    """All transfers are all-gathers, or all are reduce-scatters of sums, and they have one dtype.

    The staging bytes have a row for each member, and one more for this member's own shards.
    """
    gathers, members = exchange.transfers[0].reduction is None, len(exchange.ranks)
    shards = list(zip(*(transfer.have if gathers else transfer.want for transfer in exchange.transfers), strict=True))
    width = max(1, *(sum(math.prod(extents(box)) for box in boxes) for boxes in shards))
    row = Type((width,), dtype)

    def slots(position: int, member: int) -> Iterator[tuple[int, Box, TensorRegion]]:
        """Each of a member's shards that is not empty, with its transfer and its place in the row at `position`."""
        types = [Type(extents(box), dtype) for box in shards[member]]
        offsets = itertools.accumulate((type_.nbytes for type_ in types), initial=position * row.nbytes)
        for number, (box, type_, offset) in enumerate(zip(shards[member], types, offsets, strict=False)):
            if type_.numel:
                yield number, box, _staged(offset, type_)

    own_slots, all_slots = slots(members, exchange.me), (slot for at in range(members) for slot in slots(at, at))
    own_row = ((_staged(members * row.nbytes, row), exchange.ranks[exchange.me]),)
    all_rows = tuple((_staged(member * row.nbytes, row), rank) for member, rank in enumerate(exchange.ranks))
    outgoing, incoming = (own_slots, all_slots) if gathers else (all_slots, own_slots)
    return Round(
        exchange,
        staging_bytes=(members + 1) * row.nbytes,
        packs=tuple(RegionCopy(slot, (_in_operand(exchange, number, box),)) for number, box, slot in outgoing),
        sends=own_row if gathers else all_rows,
        receives=all_rows if gathers else own_row,
        unpacks=tuple(RegionCopy(_in_result(exchange, number, box), (slot,)) for number, box, slot in incoming),
        through_host=through_host,
    )

"""Carries out an `Exchange` as one of the library's own collectives, with every member's part padded to the largest.

The library sends these round a ring, which crosses a slow link once where direct messages would cross it many times.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwright.cluster.group import WORLD
from shardwright.sharding.boxes import within
from shardwright.sharding.partition import Exchange
from shardwright.sharding.placement import extents

_groups: dict[tuple[Any, tuple[int, ...]], Any] = {}


def create_groups(wanted: Iterable[tuple[int, ...]]) -> None:
    """Collective over all ranks, those in none of the groups too."""
    for ranks in sorted({tuple(sorted(ranks)) for ranks in wanted}):
        if (dist.group.WORLD, ranks) not in _groups:
            is_all = len(ranks) == dist.get_world_size()
            _groups[dist.group.WORLD, ranks] = None if is_all else dist.new_group(ranks, timeout=WORLD.timeout)


class PaddedRound:
    """All transfers are all-gathers, or all are reduce-scatters of sums, and they have one dtype.

    The staging memory has a row for each member, and one more for this member's own part.
    """

    def __init__(self, exchange: Exchange, dtype: torch.dtype) -> None:
        self.exchange, self._dtype = exchange, dtype
        self._gathers = exchange.transfers[0].reduction is None
        self._parts = [transfer.have if self._gathers else transfer.want for transfer in exchange.transfers]
        members = range(len(exchange.ranks))
        sizes = [[math.prod(extents(boxes[member])) for boxes in self._parts] for member in members]
        self._starts = [[0, *itertools.accumulate(own)] for own in sizes]
        self._width = max(1, *(starts[-1] for starts in self._starts))
        self._ranks = tuple(sorted(exchange.ranks))
        self.staging_bytes = (len(members) + 1) * self._width * dtype.itemsize

    def _slots(self, row: torch.Tensor, member: int) -> Iterator[torch.Tensor]:
        for boxes, (start, stop) in zip(self._parts, itertools.pairwise(self._starts[member]), strict=True):
            yield row[start:stop].view(extents(boxes[member]))

    def _regions(
        self, rows: torch.Tensor, wholes: Sequence[torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each member's part of each whole tensor, with its slot in that member's row."""
        me = self.exchange.me
        for member, rank in enumerate(self.exchange.ranks):
            slots = self._slots(rows[self._ranks.index(rank)], member)
            for transfer, boxes, whole, slot in zip(self.exchange.transfers, self._parts, wholes, slots, strict=True):
                yield whole[within(boxes[member], (transfer.want if self._gathers else transfer.have)[me])], slot

    def start(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], staging: torch.Tensor
    ) -> list[Any]:
        rows, group = staging.view(self._dtype).view(-1, self._width), _groups[dist.group.WORLD, self._ranks]
        if self._gathers:
            for slot, operand in zip(self._slots(rows[-1], self.exchange.me), operands, strict=True):
                slot.copy_(operand)
            whole, own = (part.view(torch.uint8) for part in (rows[:-1], rows[-1]))
            return [dist.all_gather(list(whole), own, group, async_op=True)]
        for region, slot in self._regions(rows, operands):
            slot.copy_(region)
        return [dist.reduce_scatter(rows[-1], list(rows[:-1]), group=group, async_op=True)]

    def finish(
        self,
        works: Sequence[Any],
        operands: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        staging: torch.Tensor,
    ) -> None:
        works[0].wait()
        rows = staging.view(self._dtype).view(-1, self._width)
        own = zip(results, self._slots(rows[-1], self.exchange.me), strict=True)
        for target, slot in self._regions(rows, results) if self._gathers else own:
            target.copy_(slot)

"""Runs a round of messages on a process group."""

from collections.abc import Callable, Sequence

import torch

from shardwright.cluster.group import Group
from shardwright.runtime.padded import start_padded
from shardwright.schedule.messages import RegionCopy, Round, TensorRegion

_REDUCE: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class RoundInFlight:
    """A round whose messages have been started. `tensors` are its operands, its results and its staging bytes."""

    def __init__(self, round_: Round, tensors: Sequence[torch.Tensor], group: Group) -> None:
        self._round, self._given, self._tensors = round_, tensors, tensors
        if round_.through_host:
            self._tensors = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in tensors[:-1]]
            self._tensors.append(torch.empty(round_.staging_bytes, dtype=torch.uint8, device="cpu"))
            for operand in range(len(round_.exchange.transfers)):
                self._tensors[operand].copy_(tensors[operand])
        self._copy(round_.packs)
        sends, receives = ([(self._view(x), rank) for x, rank in side] for side in (round_.sends, round_.receives))
        if round_.exchange.padded:
            self._works = [start_padded(round_.exchange, sends, receives, group)]
        else:
            sends, receives = ([(x.view(-1).view(torch.uint8), rank) for x, rank in side] for side in (sends, receives))
            self._works = group.post(receives, sends)

    def wait(self) -> None:
        for work in self._works:
            work.wait()

    def finish(self) -> None:
        """Waits for the messages, and fills in the results."""
        self.wait()
        self._copy(self._round.unpacks)
        if self._round.through_host:
            for result in range(len(self._round.exchange.transfers), len(self._given) - 1):
                self._given[result].copy_(self._tensors[result])

    def _view(self, region: TensorRegion) -> torch.Tensor:
        view = self._tensors[region.tensor][region.slices]
        return view if region.type is None else view.view(region.type.dtype).view(region.type.shape)

    def _copy(self, copies: Sequence[RegionCopy]) -> None:
        for region, sources, reduction in copies:
            target, (total, *others) = self._view(region), map(self._view, sources)
            if reduction is None or not others:
                target.copy_(total)
                continue
            for other in others:
                total = _REDUCE[reduction](total, other, out=target)

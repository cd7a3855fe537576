"""Runs a round of messages on a process group."""

from collections.abc import Callable, Sequence

import torch

from shardwright.cluster.group import Group
from shardwright.runtime.collectives import start_native
from shardwright.schedule.messages import Messages, RegionCopy, Round, TensorRegion
from shardwright.torch_internals import copy_each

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
        self._works = group.post(self._bytes(round_.receives), self._bytes(round_.sends))
        for name, source, target in round_.collectives:
            self._works.append(start_native(name, self._view(source), self._view(target), round_.exchange.ranks, group))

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

    def _bytes(self, messages: Messages) -> list[tuple[torch.Tensor, int]]:
        return [(self._view(region).view(-1).view(torch.uint8), rank) for region, rank in messages]

    def _copy(self, copies: Sequence[RegionCopy]) -> None:
        targets, sources = [], []
        for region, parts, reduction in copies:
            target, (total, *others) = self._view(region), map(self._view, parts)
            if reduction is None or not others:
                targets.append(target)
                sources.append(total)
                continue
            for other in others:
                total = _REDUCE[reduction](total, other, out=target)
        if targets:
            copy_each(targets, sources)

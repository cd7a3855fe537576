"""Turns a loader of one device's batches into a loader of global ones."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

L = TypeVar("L", bound=DataLoader[Any])


def deals_rows(loader: DataLoader[Any]) -> bool:
    """Whether its sampler gives each rank other rows."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    return isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1


def with_global_batches(loader: L, ranks: int) -> L:
    """A copy whose batches have the rows of `ranks` batches. One that does no batching is taken to give global ones."""
    if ranks == 1 or loader.batch_sampler is None or deals_rows(loader):
        return loader
    scaled = copy.copy(loader)
    batch_size = loader.batch_size and loader.batch_size * ranks
    # A loader refuses assignments to these.
    vars(scaled).update(batch_size=batch_size, batch_sampler=_global_sampler(loader.batch_sampler, ranks))
    return scaled


def _global_sampler(batches: Any, ranks: int) -> Any:
    if type(batches) is BatchSampler:
        return BatchSampler(batches.sampler, batches.batch_size * ranks, batches.drop_last)
    return MergedBatches(batches, ranks)


class MergedBatches:
    """Joins the batches that data parallelism would deal to the ranks in one step."""

    def __init__(self, batch_sampler: Any, ranks: int) -> None:
        self.batch_sampler, self._ranks = batch_sampler, ranks
        self.sampler, self.drop_last = (
            getattr(batch_sampler, "sampler", None),
            getattr(batch_sampler, "drop_last", False),
        )
        self.batch_size = (size := getattr(batch_sampler, "batch_size", None)) and size * ranks

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self.batch_sampler)
        while parts := list(itertools.islice(batches, self._ranks)):
            if len(parts) == self._ranks or not self.drop_last:
                yield list(itertools.chain.from_iterable(parts))

    def __len__(self) -> int:
        whole, rest = divmod(len(self.batch_sampler), self._ranks)
        return whole + (rest > 0 and not self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batch_sampler, "set_epoch"):
            self.batch_sampler.set_epoch(epoch)

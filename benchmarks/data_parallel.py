"""What the peers that split the batch have in common: who gets which rows, and DDP at its best settings."""

import inspect
from collections.abc import Sequence

from torch import nn
from torch.nn.parallel import DistributedDataParallel

# With the default of 25, little of the exchange overlaps the backward pass of models this small.
BUCKET_MEBIBYTES = 2

_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"


def replicated(module: nn.Module) -> DistributedDataParallel:
    return DistributedDataParallel(
        module,
        gradient_as_bucket_view=True,
        static_graph=True,
        bucket_cap_mb=BUCKET_MEBIBYTES,
        **{_SYNC_BUFFERS: False},
    )


def deal_rows(rows: int, speeds: Sequence[float], least: int = 1) -> list[int]:
    """`least` rows each, then every further row to the rank that would finish it soonest."""
    counts = [least] * len(speeds)
    for _ in range(rows - sum(counts)):
        counts[min(range(len(speeds)), key=lambda rank: (counts[rank] + 1) / speeds[rank])] += 1
    return counts

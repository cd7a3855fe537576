"""Starts padded rounds as the communication library's own collectives, and creates the subgroups that they need."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from shardwright.cluster.group import Group
from shardwright.sharding.partition import Exchange
from shardwright.torch_internals import process_group_count

PaddedRows = Sequence[tuple[torch.Tensor, int]]

_groups: dict[tuple[dist.ProcessGroup | None, tuple[int, ...]], dist.ProcessGroup | None] = {}
"""Each subgroup, by the job's process group and by the sorted ranks that its members have in that."""


def create_groups(wanted: Iterable[tuple[int, ...]], group: Group) -> None:
    """Collective over all of `group`, including the ranks that are in none of the subgroups."""
    for ranks in sorted({tuple(sorted(ranks)) for ranks in wanted}):
        if (group.process_group, ranks) not in _groups:
            _groups[group.process_group, ranks] = group.handle if len(ranks) == group.size else _new_group(ranks, group)


def _new_group(ranks: Sequence[int], group: Group) -> dist.ProcessGroup | None:
    members, is_local = [_global_rank(rank, group) for rank in ranks], group.size < dist.get_world_size()
    if is_local:
        # With local synchronization, PyTorch derives a group's name from the number of groups that the process is in.
        # Members that count differently would wait for each other for ever, so they catch up with groups of one.
        counts = group.all_gather(process_group_count())
        for _ in range(max(counts[rank] for rank in ranks) - counts[group.rank] if group.rank in ranks else 0):
            dist.new_group([_global_rank(group.rank, group)], use_local_synchronization=True)
    backend = dist.get_backend(group.handle)
    created: dist.ProcessGroup | None = dist.new_group(
        members, group.timeout, backend, use_local_synchronization=is_local
    )
    return created


def _global_rank(rank: int, group: Group) -> int:
    return rank if group.handle is None else dist.get_global_rank(group.handle, rank)


def start_padded(exchange: Exchange, sends: PaddedRows, receives: PaddedRows, group: Group) -> dist.Work:
    """An all-gather sends one row and receives one for each member. A reduce-scatter does the reverse."""
    subgroup = _groups[group.process_group, tuple(sorted(exchange.ranks))]

    def in_order(rows: PaddedRows) -> list[torch.Tensor]:
        is_new = len(exchange.ranks) < group.size  # A new group numbers its members in the order of their global ranks.
        return [row for row, _ in sorted(rows, key=lambda pair: _global_rank(pair[1], group) if is_new else pair[1])]

    work: dist.Work
    if exchange.transfers[0].reduction is None:
        rows = [row.view(torch.uint8) for row in in_order(receives)]
        work = dist.all_gather(rows, sends[0][0].view(torch.uint8), subgroup, async_op=True)
    else:
        work = dist.reduce_scatter(receives[0][0], in_order(sends), group=subgroup, async_op=True)
    return work

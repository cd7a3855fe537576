"""Starts the communication library's own collectives, and creates the subgroups that they need."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwright.cluster.group import Group
from shardwright.torch_internals import all_gather_single, process_group_count, reduce_scatter_single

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
    # Only a PyTorch that has this option can have made a group whose ranks are not in ascending order.
    order: dict[str, Any] = {} if members == sorted(members) else {"sort_ranks": False}
    backend = "gloo" if group.has_gpu_ranks and group.goes_through_host else dist.get_backend(group.handle)
    created: dist.ProcessGroup | None = dist.new_group(
        members, group.timeout, backend, use_local_synchronization=is_local, **order
    )
    return created


def _global_rank(rank: int, group: Group) -> int:
    return rank if group.handle is None else dist.get_global_rank(group.handle, rank)


def start_native(
    name: str, source: torch.Tensor, target: torch.Tensor, ranks: Sequence[int], group: Group
) -> dist.Work:
    """Both tensors are contiguous, with the members' parts in the order of their ranks. An all-reduce is in place."""
    subgroup = _groups[group.process_group, tuple(sorted(ranks))]
    source, target = source.view(-1), target.view(-1)
    work: dist.Work
    if name == "all_gather":
        work = all_gather_single(target.view(torch.uint8), source.view(torch.uint8), subgroup, async_op=True)
    elif name == "reduce_scatter":
        work = reduce_scatter_single(target, source, group=subgroup, async_op=True)
    else:
        work = dist.all_reduce(target, group=subgroup, async_op=True)
    return work

"""Passes a tensor's values before all ranks a slab at a time, so that no rank needs room for the whole."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from shardwright.cluster import Mesh
from shardwright.cluster.group import WORLD, as_bytes
from shardwright.runtime.state.sharded import ShardedTensor
from shardwright.sharding.boxes import SLAB_BYTES, Index, Runs, held_runs, slabs, whole
from shardwright.sharding.placement import Box, Partial, Placement, extents, local_shape


def slabs_of(tensor: torch.Tensor, name: str) -> Iterator[tuple[Box, torch.Tensor]]:
    """Collective. Boxes that tile the tensor, with the same bits on every rank. Of a whole tensor, rank 0's."""
    (rank, size), shape, wire = (WORLD.rank, WORLD.size), tuple(tensor.shape), WORLD.transport_device(tensor.device)
    if isinstance(tensor, ShardedTensor):
        shard = tensor.shard
        parts, adds = _parts(shape, shard.mesh, shard.placement), Partial() in shard.placement
        local = shard.local.new_zeros(()).expand(shard.local.shape) if shard.zeroed else shard.local
    else:
        parts, adds, local = [(0, [[side] for side in whole(shape)])], False, tensor.detach()
    for box in slabs(whole(shape), SLAB_BYTES // tensor.itemsize) if math.prod(shape) else ():
        slab = (torch.zeros if adds else torch.empty)(extents(box), dtype=tensor.dtype, device=wire)
        for holder, runs in parts:
            if (cut := _cut(runs, box)) is None:
                continue
            in_slab, in_shard = cut
            sizes = tuple(side.stop - side.start for side in in_shard)
            piece = slab if sizes == slab.shape and not adds else slab.new_empty(sizes)
            if holder == rank:
                piece.copy_(local[in_shard])
            if size > 1:
                with WORLD.communicating(f"while moving {name}"):
                    dist.broadcast(as_bytes(piece), holder)
            if piece is not slab:
                slab[in_slab] = piece.add_(slab[in_slab]) if adds else piece
        yield box, slab


def part_of(tensor: torch.Tensor, name: str, mesh: Mesh, placement: Placement, device: torch.device) -> torch.Tensor:
    """Collective. What this rank holds of the tensor under a placement. The first of a partial sum holds all."""
    (rank, _), shape, runs = (WORLD.rank, WORLD.size), tuple(tensor.shape), None
    at = mesh.coordinates(rank) if rank in mesh.ranks else None
    local = torch.zeros((0,) if at is None else local_shape(shape, placement, at), dtype=tensor.dtype, device=device)
    if at is not None and not any(isinstance(x, Partial) and member for x, member in zip(placement, at, strict=True)):
        runs = held_runs(shape, placement, at)
    for box, slab in slabs_of(tensor, name):
        if runs is not None and (cut := _cut(runs, box)) is not None:
            local[cut[1]].copy_(slab[cut[0]])
    return local


def _parts(shape: tuple[int, ...], mesh: Mesh, placement: Placement) -> list[tuple[int, Runs]]:
    """The ranks that hold something, with what they hold. Of replicas, the first."""
    parts = []
    for holder, at in zip(mesh.ranks, itertools.product(*map(range, mesh.shape)), strict=True):
        is_replica = any(entry is None and member for entry, member in zip(placement, at, strict=True))
        if not is_replica and (runs := held_runs(shape, placement, at)) is not None:
            parts.append((holder, runs))
    return parts


def _cut(runs: Runs, box: Box) -> tuple[tuple[Any, ...], Index] | None:
    """Where the elements that a shard has of a box lie in the box, and where in the shard."""
    sides, in_shard = [], []
    for held, (low, high) in zip(runs, box, strict=True):
        side = [range(max(start, low) - low, min(stop, high) - low) for start, stop in held]
        sides.append([run for run in side if run])
        before = sum(max(min(stop, low) - start, 0) for start, stop in held)
        in_shard.append(slice(before, before + sum(map(len, side))))
    if not all(sides):
        return None
    if all(len(side) == 1 for side in sides):
        return tuple(slice(side[0].start, side[0].stop) for side in sides), tuple(in_shard)
    positions = [torch.tensor([*itertools.chain(*side)], device="cpu") for side in sides]
    return tuple(x.view(-1, *[1] * (len(sides) - 1 - dim)) for dim, x in enumerate(positions)), tuple(in_shard)

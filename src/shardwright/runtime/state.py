"""Splits state over the ranks, and makes it whole again."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from shardwright.cluster import Mesh, format_bytes
from shardwright.cluster.memory import fair_parts, memory_pools
from shardwright.errors import Error
from shardwright.partition.exchange import within
from shardwright.plan.placement import FactorView, Partial, Placement, extents, local_shape
from shardwright.runtime.hollow import Claim, Hollow, Shard, fill_in, hollow_out
from shardwright.runtime.ranks import as_bytes, carrier, from_all, in_contact, roll_call, world


def _region(whole: torch.Tensor, placement: Placement, coordinates: Sequence[int]) -> torch.Tensor:
    """The part of a contiguous tensor that one device holds, with a dimension for each factor."""
    view = FactorView.of(tuple(whole.shape), placement)
    return whole.view(view.shape)[within(view.box(placement, coordinates), view.box((), ()))]


def place(tensor: torch.Tensor, name: str, mesh: Mesh, placement: Placement, device: torch.device, by: Claim) -> None:
    """Collective. Leaves the tensor hollow and split as told, however it lay before."""
    if not isinstance(tensor, Hollow):
        split(tensor, name, mesh, placement, device)
    elif not tensor.shard.lies(mesh, placement):
        with torch.inference_mode(False), torch.no_grad():
            tensor.shard = Shard(_part_of(assemble(tensor), mesh, placement, device), mesh, placement, name)
    shard = cast(Hollow, tensor).shard
    shard.local, shard.name, shard.settled = shard.local.to(device), name, by


def _part_of(whole: torch.Tensor, mesh: Mesh, placement: Placement, device: torch.device) -> torch.Tensor:
    rank, _ = world()
    if rank not in mesh.ranks:
        return torch.zeros(0, dtype=whole.dtype, device=device)
    at = mesh.coordinates(rank)
    local = torch.zeros(local_shape(tuple(whole.shape), placement, at), dtype=whole.dtype, device=device)
    region = _region(whole, placement, at)
    if not any(isinstance(entry, Partial) and member for entry, member in zip(placement, at, strict=True)):
        local.view(region.shape).copy_(region)
    return local


def split(tensor: torch.Tensor, name: str, mesh: Mesh, placement: Placement, device: torch.device) -> None:
    """Collective. Takes this rank's part of rank 0's values, and leaves the tensor hollow."""
    rank, size = world()
    with torch.inference_mode(False), torch.no_grad():
        whole = (
            tensor.detach().to(carrier(tensor.device)).contiguous()
            if rank == 0
            else torch.empty(tensor.shape, dtype=tensor.dtype, device=carrier(tensor.device))
        )
        if size > 1 and whole.numel():
            with in_contact(f"while splitting {name}"):
                dist.broadcast(as_bytes(whole), 0)
        hollow_out(tensor, Shard(_part_of(whole, mesh, placement, device), mesh, placement, name), tensor.stride())


def assemble(tensor: Hollow) -> torch.Tensor:
    """Collective. The whole tensor, contiguous, with the same bits on every rank."""
    shard, (rank, size) = tensor.shard, world()
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device=carrier(tensor.device))
    view = FactorView.of(tuple(tensor.shape), shard.placement)
    for holder, at in zip(shard.mesh.ranks, itertools.product(*map(range, shard.mesh.shape)), strict=True):
        shape = extents(view.box(shard.placement, at))
        if not all(shape) or any(entry is None and member for entry, member in zip(shard.placement, at, strict=True)):
            continue
        piece = shard.local.view(shape).to(whole.device) if holder == rank else whole.new_empty(shape)
        if size > 1:
            with in_contact(f"while gathering {shard.name}"):
                dist.broadcast(as_bytes(piece), holder)
        region = _region(whole, shard.placement, at)
        region.add_(piece) if Partial() in shard.placement else region.copy_(piece)
    return whole.to(tensor.device)


def require_valid(shard: Shard) -> None:
    if not shard.valid:
        raise Error(
            f"{shard.name} was left half updated by a step that failed. Restore it with sw.load, or build it afresh."
        )


def _tensors_in(thing: Any) -> Iterator[torch.Tensor]:
    if isinstance(thing, torch.Tensor):
        yield thing
        if thing.is_leaf and thing.grad is not None:
            yield thing.grad
    elif isinstance(thing, torch.nn.Module):
        yield from _tensors_in([*thing.parameters(), *thing.buffers()])
    elif isinstance(thing, torch.optim.Optimizer):
        yield from _tensors_in([group["params"] for group in thing.param_groups])
        yield from (x for state in thing.state.values() for x in _leaves(state) if isinstance(x, torch.Tensor))
    elif isinstance(thing, dict | list | tuple):
        for item in thing.values() if isinstance(thing, dict) else thing:
            yield from _tensors_in(item)
    else:
        raise Error(f"sw.gather takes modules, optimizers and parameters, not {type(thing).__name__}.")


def _leaves(thing: Any) -> list[Any]:
    if isinstance(thing, dict | list | tuple):
        return [leaf for item in (thing.values() if isinstance(thing, dict) else thing) for leaf in _leaves(item)]
    return [thing]


def gather(*state: Any) -> None:
    """Makes modules and optimizers whole again, in place. Call it on all ranks.

    The next step splits them again, from rank 0's values, with no new planning.
    """
    hollow = list({id(tensor): tensor for tensor in _tensors_in(state) if isinstance(tensor, Hollow)}.values())
    if not hollow:
        return
    failure = None
    try:
        for tensor in hollow:
            require_valid(tensor.shard)
    except Error as error:
        failure = error
    roll_call(f"sw.gather on {len(hollow)} tensors of {sum(t.numel() for t in hollow)} elements", [], failure)
    home = hollow[0].device
    freed = sum(tensor.shard.local.nbytes for tensor in hollow if tensor.shard.local.device == home)
    needed = sum(tensor.nbytes for tensor in hollow) + max(tensor.nbytes for tensor in hollow) - freed
    needs, pools = zip(*from_all((needed, memory_pools(home))), strict=True)
    for rank, (need, room) in enumerate(zip(needs, fair_parts(pools), strict=True)):
        if need > room:
            raise Error(
                f"sw.gather needs {format_bytes(need)} more on rank {rank}, which has {format_bytes(int(room))} free. "
                "Nothing was changed. Gather the model without its optimizer, or one module at a time."
            )
    with torch.inference_mode(False), torch.no_grad():
        for tensor in hollow:
            whole = assemble(tensor)
            if whole.stride() != tensor.whole_strides and 0 not in tensor.whole_strides:
                whole = whole.new_empty_strided(whole.shape, tensor.whole_strides).copy_(whole)
            fill_in(tensor, whole)

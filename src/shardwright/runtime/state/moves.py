"""Splits state over the ranks, and makes it whole again."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch

from shardwright.cluster import Mesh, format_bytes
from shardwright.cluster.group import WORLD
from shardwright.cluster.memory import fair_parts, memory_pools
from shardwright.errors import Error
from shardwright.runtime.state import aliases, writes
from shardwright.runtime.state.holders import holders_of
from shardwright.runtime.state.homes import Home, Memory, write
from shardwright.runtime.state.room import return_freed_memory
from shardwright.runtime.state.seal import unseal
from shardwright.runtime.state.sharded import Owner, Shard, ShardedTensor, make_sharded
from shardwright.runtime.state.slabs import part_of, slabs_of
from shardwright.sharding.boxes import SLAB_BYTES, whole, within
from shardwright.sharding.placement import Placement


class Seat(NamedTuple):
    """Where a plan wants one tensor."""

    name: str
    placement: Placement


def place(tensors: Sequence[torch.Tensor], seats: Sequence[Seat], mesh: Mesh, device: torch.device, by: Owner) -> None:
    """Collective. Leaves the tensors hollow and split as told, but for those that an earlier claim binds.

    A whole one gets rank 0's values. The ranks have to agree on the tensors' `writes.conditions`.
    """
    if all(isinstance(x, ShardedTensor) and x.shard.binds(by.trains) and not x.shard.zeroed for x in tensors):
        return
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        homes = _seal_aliases(tensors, seats)
        writes.carry_out_zeroing(tensors)
        moving = [n for n, x in enumerate(tensors) if not (isinstance(x, ShardedTensor) and x.shard.binds(by.trains))]
        for n in moving:
            tensor = _moved(tensors[n], seats[n], mesh, device)
            tensor.shard.settled = by
            if home := homes.get(id(tensor)):
                aliases.move_in(tensor, home)
            if tensor.nbytes >= SLAB_BYTES or n == moving[-1]:
                return_freed_memory()


def _moved(tensor: torch.Tensor, seat: Seat, mesh: Mesh, device: torch.device) -> ShardedTensor:
    name, placement = seat
    if not isinstance(tensor, ShardedTensor):
        shard = Shard(part_of(tensor, name, mesh, placement, device), mesh, placement, name)
        return make_sharded(tensor, shard, tensor.stride())
    shard = tensor.shard
    local = shard.local.to(device) if shard.lies(mesh, placement) else part_of(tensor, name, mesh, placement, device)
    shard.local, shard.mesh, shard.placement, shard.name = local, mesh, placement, name
    return tensor


def _seal_aliases(tensors: Sequence[torch.Tensor], seats: Sequence[Seat]) -> dict[int, Home]:
    """Collective. Refuses what splitting would lose, or gives the homes of the state that needs one, by `id`."""
    state = [tensor for tensor in tensors if not isinstance(tensor, ShardedTensor)]
    if not state:
        return {}
    names = {id(tensor): seat.name for tensor, seat in zip(tensors, seats, strict=True)}
    gradients = {id(tensor.grad) for tensor in tensors if tensor.is_leaf}
    writes.require_no_lost_edits(state, names)
    homes: dict[int, Home] = {}
    for group in WORLD.run_and_gather(lambda: (holders_of(state, names, gradients), None))[0]:
        memory = Memory.of(group.storage)
        if memory is None and not (group.aliases or group.is_lent):
            continue
        memory = memory or Memory(group.storage.nbytes(), group.storage.device)
        memory.hold(group.storage)
        arriving = {id(tensor): Home.of(tensor, memory) for tensor in group.state}
        if not (group.neighbours or group.is_lent):
            present = [cast(ShardedTensor, tensor).shard.home for tensor in memory.state.values()]
            memory.release(home.span for home in (*present, *arriving.values()) if home and home.is_dense)
        for alias in group.aliases:
            aliases.seal_alias(alias, Home.of(alias, memory))
        homes |= arriving
    return homes


def assemble(tensor: ShardedTensor, device: torch.device | None = None) -> torch.Tensor:
    """Collective. The whole tensor, contiguous, with the same bits on every rank."""
    return _assemble_in(torch.empty(tensor.shape, dtype=tensor.dtype, device=device or tensor.device), tensor)


def _assemble_in(target: torch.Tensor, tensor: ShardedTensor) -> torch.Tensor:
    for box, slab in slabs_of(tensor, tensor.shard.name):
        write(target[within(box, whole(tensor.shape))], slab)
    return target


def require_valid(shard: Shard) -> None:
    if not shard.valid:
        raise Error(
            f"{shard.name} was left half updated by a step that failed. Restore it with sw.load, or build it afresh."
        )


def _tensors_in(thing: Any) -> Iterator[torch.Tensor]:
    if isinstance(thing, torch.Tensor):
        yield from aliases.bases_of(thing) if isinstance(thing, aliases.Alias) else [thing]
        if thing.is_leaf and thing.grad is not None:
            yield thing.grad
    elif isinstance(thing, torch.nn.Module):
        yield from _tensors_in([*thing.parameters(), *thing.buffers()])
    elif isinstance(thing, torch.optim.Optimizer):
        yield from _tensors_in([group["params"] for group in thing.param_groups])
        yield from _tensors_in([x for x in _leaves(thing.state) if isinstance(x, torch.Tensor)])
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

    Tensors that shared memory with them do so again. The next step splits them again, from rank 0's values,
    with no new planning.
    """
    hollow = list({id(tensor): tensor for tensor in _tensors_in(state) if isinstance(tensor, ShardedTensor)}.values())
    if not hollow:
        return
    failure = None
    try:
        for tensor in hollow:
            require_valid(tensor.shard)
    except Error as error:
        failure = error
    WORLD.handshake(f"sw.gather on {len(hollow)} tensors of {sum(t.numel() for t in hollow)} elements", [], failure)
    writes.settle_zeroing(hollow)
    home = hollow[0].device
    freed = sum(tensor.shard.local.nbytes for tensor in hollow if tensor.shard.local.device == home)
    shared = {at.memory for tensor in hollow if (at := _home_of(tensor)) and at.memory.storage is None}
    sizes = [tensor.nbytes for tensor in hollow if not _home_of(tensor)] + [memory.nbytes for memory in shared]
    needed = sum(sizes) + max(sizes, default=0) - freed
    needs, pools = zip(*WORLD.all_gather((needed, memory_pools(home))), strict=True)
    for rank, (need, room) in enumerate(zip(needs, fair_parts(pools), strict=True)):
        if need > room:
            raise Error(
                f"sw.gather needs {format_bytes(need)} more on rank {rank}, which has {format_bytes(int(room))} free. "
                "Nothing was changed. Gather the model without its optimizer, or one module at a time."
            )
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        for tensor in hollow:
            _make_whole(tensor)
    return_freed_memory()


def _home_of(tensor: ShardedTensor) -> Home | None:
    """Once the aliases are gone, it may lie anywhere."""
    home = tensor.shard.home
    return home if home and (home.memory.aliases or home.memory.storage is not None) else None


def _make_whole(tensor: ShardedTensor) -> None:
    home, strides = _home_of(tensor), tensor.whole_strides
    if home is not None:
        values = _assemble_in(home.tensor(), tensor)
    elif 0 in strides:
        values = assemble(tensor)
    else:
        values = _assemble_in(
            torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device), tensor
        )
    former = tensor.shard.home
    unseal(tensor, values)
    del tensor.shard
    writes.note_gathered(tensor)
    if former is not None:
        aliases.move_out(tensor, former)

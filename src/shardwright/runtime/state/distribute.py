"""Splits state over the ranks, and makes it whole again."""

import ctypes
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.distributed as dist

from shardwright.capture.introspection.tensors import copy_into
from shardwright.cluster import Cluster, Mesh, format_bytes, parse_bytes
from shardwright.cluster.group import WORLD, as_bytes
from shardwright.cluster.memory import fair_parts, memory_pools
from shardwright.errors import Error
from shardwright.plan import Request
from shardwright.runtime.state import aliases, writes
from shardwright.runtime.state.heap import storage_users
from shardwright.runtime.state.tensor import (
    Owner,
    Shard,
    ShardedTensor,
    SharedStorage,
    StorageView,
    make_sharded,
    restore_data,
)
from shardwright.sharding.boxes import SLAB_BYTES, Index, Runs, held_runs, slabs, whole, within
from shardwright.sharding.placement import Box, Partial, Placement, Shares, extents, local_shape
from shardwright.torch_internals import DisableTorchFunction


class StateSpec(NamedTuple):
    """Where a plan wants one tensor."""

    name: str
    placement: Placement


def shard_state(
    tensors: Sequence[torch.Tensor], seats: Sequence[StateSpec], mesh: Mesh, device: torch.device, by: Owner
) -> None:
    """Collective. Leaves the tensors hollow and split as told, but for those that an earlier claim binds.

    A whole one gets rank 0's values. The ranks have to agree on the tensors' `writes.conditions`.
    """
    if all(isinstance(x, ShardedTensor) and x.shard.binds(by.trains) and not x.shard.zeroed for x in tensors):
        return
    with torch.inference_mode(False), torch.no_grad(), DisableTorchFunction():
        homes = _seal_aliases(tensors, seats)
        writes.apply_zeroing(tensors)
        moving = [n for n, x in enumerate(tensors) if not (isinstance(x, ShardedTensor) and x.shard.binds(by.trains))]
        for n in moving:
            tensor = _moved(tensors[n], seats[n], mesh, device)
            tensor.shard.settled = by
            if home := homes.get(id(tensor)):
                aliases.link_aliases(tensor, home)
            if tensor.nbytes >= SLAB_BYTES or n == moving[-1]:
                trim_heap()


def _moved(tensor: torch.Tensor, seat: StateSpec, mesh: Mesh, device: torch.device) -> ShardedTensor:
    name, placement = seat
    if not isinstance(tensor, ShardedTensor):
        shard = Shard(local_part(tensor, name, mesh, placement, device), mesh, placement, name)
        return make_sharded(tensor, shard, tensor.stride())
    shard = tensor.shard
    local = shard.local.to(device) if shard.lies(mesh, placement) else local_part(tensor, name, mesh, placement, device)
    shard.local, shard.mesh, shard.placement, shard.name = local, mesh, placement, name
    return tensor


def _seal_aliases(tensors: Sequence[torch.Tensor], seats: Sequence[StateSpec]) -> dict[int, StorageView]:
    """Collective. Refuses what splitting would lose, or gives the homes of the state that needs one, by `id`."""
    state = [tensor for tensor in tensors if not isinstance(tensor, ShardedTensor)]
    if not state:
        return {}
    names = {id(tensor): seat.name for tensor, seat in zip(tensors, seats, strict=True)}
    gradients = {id(tensor.grad) for tensor in tensors if tensor.is_leaf}
    writes.require_no_lost_edits(state, names)
    homes: dict[int, StorageView] = {}
    for group in WORLD.run_and_gather(lambda: (storage_users(state, names, gradients), None))[0]:
        memory = SharedStorage.of(group.storage)
        if memory is None and not (group.aliases or group.is_lent):
            continue
        memory = memory or SharedStorage(group.storage.nbytes(), group.storage.device)
        memory.hold(group.storage)
        arriving = {id(tensor): StorageView.of(tensor, memory) for tensor in group.state}
        if not (group.neighbours or group.is_lent):
            present = [cast(ShardedTensor, tensor).shard.home for tensor in memory.state.values()]
            memory.release(home.span for home in (*present, *arriving.values()) if home and home.is_dense)
        for alias in group.aliases:
            aliases.detach_alias(alias, StorageView.of(alias, memory))
        homes |= arriving
    return homes


def full_tensor(tensor: ShardedTensor, device: torch.device | None = None) -> torch.Tensor:
    """Collective. The whole tensor, contiguous, with the same bits on every rank."""
    return _assemble_in(torch.empty(tensor.shape, dtype=tensor.dtype, device=device or tensor.device), tensor)


def _assemble_in(target: torch.Tensor, tensor: ShardedTensor) -> torch.Tensor:
    for box, slab in slabs_of(tensor, tensor.shard.name):
        copy_into(target[within(box, whole(tensor.shape))], slab)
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
    with torch.inference_mode(False), torch.no_grad(), DisableTorchFunction():
        for tensor in hollow:
            _make_whole(tensor)
    trim_heap()


def _home_of(tensor: ShardedTensor) -> StorageView | None:
    """Once the aliases are gone, it may lie anywhere."""
    home = tensor.shard.home
    return home if home and (home.memory.aliases or home.memory.storage is not None) else None


def _make_whole(tensor: ShardedTensor) -> None:
    home, strides = _home_of(tensor), tensor.whole_strides
    if home is not None:
        values = _assemble_in(home.tensor(), tensor)
    elif 0 in strides:
        values = full_tensor(tensor)
    else:
        values = _assemble_in(
            torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device), tensor
        )
    former = tensor.shard.home
    restore_data(tensor, values)
    del tensor.shard
    writes.note_gathered(tensor)
    if former is not None:
        aliases.restore_aliases(tensor, former)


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


def local_part(tensor: torch.Tensor, name: str, mesh: Mesh, placement: Placement, device: torch.device) -> torch.Tensor:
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


class MemoryBudget(Protocol):
    """What a parallelized function was told of the ranks' memory."""

    cluster: Cluster | None
    request: Request


budgets: weakref.WeakSet[MemoryBudget] = weakref.WeakSet()


def shares_by_memory() -> Shares:
    """Collective. In proportion to each rank's free memory, or to the least that a living function allows it."""
    rank, size = (WORLD.rank, WORLD.size)
    limits: list[int] = []
    for budget in list(budgets):
        memory = budget.request.memory
        caps: list[Any] = list(memory) if isinstance(memory, list | tuple) else [memory] * size
        if memory is not None and len(caps) == size:
            limits.append(parse_bytes(caps[rank], "memory"))
        if budget.cluster is not None and len(budget.cluster) == size:
            limits.append(budget.cluster.devices[rank].memory)
    everyones, pools = zip(*WORLD.all_gather((limits, memory_pools(torch.device("cpu")))), strict=True)
    rooms = [max(min([free, *theirs]), 1) for free, theirs in zip(fair_parts(pools), everyones, strict=True)]
    return Shares.of(round(room / max(rooms), 2) for room in rooms)


def trim_heap() -> None:
    """The GNU C library keeps freed blocks of up to 32 MiB for later, and they count against the process."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

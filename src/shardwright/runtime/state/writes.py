"""Writes to state between steps. One that only some ranks made would be lost in part, so it is refused."""

import zlib
from collections.abc import Iterable, Mapping, Sequence

import torch

from shardwright.cluster.group import Group, as_bytes
from shardwright.errors import Error
from shardwright.runtime.state.tensor import ShardedTensor
from shardwright.sharding.boxes import SLAB_BYTES, slabs, whole, within
from shardwright.torch_internals import bindings

_GATHERED = "_shardwright_gathered"
"""On a storage, where no copy or pickle takes it along: the checksums of its tensors, as they were gathered."""


def note_writes(tensors: Sequence[ShardedTensor]) -> None:
    """Marks copies of the tensors' values, and graphs that have saved them, as out of date."""
    for tensor in tensors:
        tensor.shard.version += 1
    bindings._increment_version(tensors)


def conditions(tensors: Iterable[torch.Tensor]) -> bytes:
    """Whether each is whole, split or zeroed. The ranks have to agree on it before a step."""
    return bytes([1 + tensor.shard.zeroed if isinstance(tensor, ShardedTensor) else 0 for tensor in tensors])


def require_same_zeroing(tensors: Iterable[torch.Tensor], group: Group) -> None:
    """Collective. A `zero_()` that not all ranks have called is forgotten, and refused."""
    split = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    everyone = group.all_gather([(tensor.shard.name, tensor.shard.zeroed) for tensor in split])
    if len({tuple(name for name, _ in told) for told in everyone}) > 1:
        return  # The ranks differ in more than that, which the caller reports.
    disputed = []
    for tensor, told in zip(split, zip(*everyone, strict=True), strict=True):
        if len(set(told)) > 1:
            tensor.shard.zeroed = False
            disputed.append((tensor.shard.name, [zeroed for _, zeroed in told]))
    for name, zeroed in disputed:
        raise Error(
            f"{name} is split, and was zeroed on rank {zeroed.index(True)} but not on rank {zeroed.index(False)}. "
            "It keeps its old values. Call zero_() on all ranks, or after sw.gather on rank 0."
        )


def apply_zeroing(tensors: Iterable[torch.Tensor]) -> None:
    """Zeroes the shards, once the ranks have agreed on it."""
    zeroed = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor) and tensor.shard.zeroed]
    with torch.inference_mode():  # A step under that mode may have made the shard.
        for tensor in zeroed:
            tensor.shard.local.zero_()
            tensor.shard.zeroed = False
    note_writes(zeroed)


def settle_zeroing(tensors: Sequence[torch.Tensor], group: Group) -> None:
    """Collective. To be called before shards are read."""
    require_same_zeroing(tensors, group)
    apply_zeroing(tensors)


def note_gathered(tensor: torch.Tensor) -> None:
    vars(tensor.untyped_storage()).setdefault(_GATHERED, {})[tensor.storage_offset()] = _checksum(tensor)


def require_no_lost_edits(tensors: Sequence[torch.Tensor], names: Mapping[int, str], group: Group) -> None:
    """Collective. Rank 0's values are about to win. `names` goes by `id`.

    That loses nothing if only rank 0 has edited a tensor since it was gathered. If all have, it is as good as new.
    """
    before = [vars(tensor.untyped_storage()).get(_GATHERED, {}).get(tensor.storage_offset()) for tensor in tensors]
    known = group.all_gather([checksum is not None for checksum in before])
    gathered = [position for position, told in enumerate(zip(*known, strict=True)) if any(told)]
    if not gathered:
        return
    everyone = group.all_gather([(before[position], _checksum(tensors[position])) for position in gathered])
    for position, told in zip(gathered, zip(*everyone, strict=True), strict=True):
        idle = [rank for rank, (old, new) in enumerate(told) if old == new]
        lost = [rank for rank, (old, new) in enumerate(told) if new not in (old, told[0][1])]
        if idle and lost:
            raise Error(
                f"{names[id(tensors[position])]} was changed on rank {lost[0]} after sw.gather, but not on rank "
                f"{idle[0]}. A step takes rank 0's values, so that change would be lost. Make it on rank 0 as well."
            )


def _checksum(tensor: torch.Tensor) -> int:
    checksum, everything = 0, whole(tensor.shape)
    for box in slabs(everything, SLAB_BYTES // tensor.itemsize) if tensor.numel() else ():
        slab = torch.empty([stop - start for start, stop in box], dtype=tensor.dtype, device="cpu")
        checksum = zlib.crc32(as_bytes(slab.copy_(tensor.detach()[within(box, everything)])).numpy().data, checksum)
    return checksum

"""Checks that all ranks were given the same inputs."""

import zlib
from collections.abc import Iterator

import torch

from shardwright.capture import Frame, Role
from shardwright.capture.introspection.sources import source_name
from shardwright.cluster.group import Group, as_bytes
from shardwright.errors import Error
from shardwright.runtime.rows import local_rows
from shardwright.runtime.state import writes
from shardwright.runtime.state.tensor import DatalessTensor, ShardedTensor


def checksum(tensor: torch.Tensor) -> str:
    if tensor.is_meta:
        return f"{tensor.dtype}{list(tensor.shape)}"
    contents = as_bytes(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()).numpy()
    return f"{tensor.dtype}{list(tensor.shape)} with checksum {zlib.crc32(contents):08x}"  # type: ignore[arg-type]


def _checksums(frame: Frame) -> Iterator[tuple[int, str]]:
    proxies = local_rows(frame.tensors)
    for position, (tensor, role) in enumerate(zip(frame.tensors, frame.roles, strict=True)):
        if role is Role.DATA and not (tensor.is_meta or isinstance(tensor, DatalessTensor)) and position not in proxies:
            yield position, checksum(tensor)


def digest(frame: Frame) -> int:
    return zlib.crc32(repr((list(_checksums(frame)), frame.host_inputs())).encode() + writes.conditions(frame.tensors))


def difference(frame: Frame, group: Group) -> Error:
    """Collective. Names the first input in which the ranks differ."""
    writes.require_same_zeroing(frame.tensors, group)
    tensors = {source_name(frame.tensor_sources[position]): text for position, text in _checksums(frame)}
    numbers: dict[str, str] = {}
    for name, number in zip(frame.host_names(), frame.host_inputs(), strict=True):
        numbers[name] = f"{numbers[name]}, {number!r}" if name in numbers else repr(number)
    state = {
        source_name(path): "split" if isinstance(tensor, ShardedTensor) else "whole"
        for path, tensor, role in zip(frame.tensor_sources, frame.tensors, frame.roles, strict=True)
        if role in (Role.STATE, Role.GRADIENT)
    }
    batches = (
        "Every rank has to pass the same whole batch, so seed shuffling alike. "
        "With a DistributedSampler, give batch='local' to sw.parallelize. Then only the rows may differ."
    )
    advice = [
        batches,
        "Every rank has to pass the same numbers and hyperparameters.",
        "Every rank needs the same state.",
    ]
    everyone = group.all_gather([tensors, numbers, state])
    for kind, remedy in enumerate(advice):
        for rank, theirs in enumerate(everyone):
            first, other = everyone[0][kind], theirs[kind]
            for name in {**first, **other}:
                if first.get(name) != other.get(name):
                    return Error(
                        f"The ranks were given different inputs: {name} is {first.get(name, 'absent')} on rank 0, "
                        f"but {other.get(name, 'absent')} on rank {rank}. {remedy}"
                    )
    return Error("The ranks were given the same inputs in different orders.")

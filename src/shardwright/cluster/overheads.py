"""What a GPU holds besides a step's tensors. These are allowances on the safe side, and were not measured."""

from shardwright.cluster.hardware import Device

_MEBIBYTE = 1 << 20
CONTEXT = 600 * _MEBIBYTE
"""The driver's state, and the code of PyTorch's kernels and of ours."""
_WORKSPACES = 320 * _MEBIBYTE
"""cuBLAS keeps up to 32 MiB for each stream, which a graph's capture doubles. The rest is for cuDNN's algorithms."""
_GRAPHS = 128 * _MEBIBYTE
"""The graphs themselves, and their private pool. The arena and the state are not in that pool."""
_COMMUNICATOR = 256 * _MEBIBYTE
"""NCCL's buffers for the channels of one communicator."""
_COMMUNICATORS = 3
"""For more than three ranks: the job's own, and one for each axis of the usual mesh."""
_FRAGMENTATION = 0.03
"""Intermediates lie in one arena, so only state, results and libraries' temporaries leave gaps in the allocator."""


def overheads(device: Device, ranks: int) -> dict[str, int]:
    """The bytes for each purpose, in a job of so many ranks. A CPU has none."""
    if not device.is_gpu:
        return {}
    communicators = 0 if ranks == 1 else 1 if ranks <= 3 else _COMMUNICATORS
    fixed = {"context": CONTEXT, "workspaces": _WORKSPACES, "graphs": _GRAPHS, "NCCL": communicators * _COMMUNICATOR}
    sizes = fixed | {"fragmentation": round(_FRAGMENTATION * (device.memory - sum(fixed.values())))}
    return {purpose: size for purpose, size in sizes.items() if size > 0}


def room_for_tensors(device: Device, ranks: int) -> int:
    return max(device.memory - sum(overheads(device, ranks).values()), 1)

"""`sw.state_dict` and `sw.save_adapter`: a split model's whole tensors, on rank 0."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shardwright.checkpoint import stateful
from shardwright.checkpoint.copies import with_values
from shardwright.checkpoint.folder import local_path
from shardwright.checkpoint.load_plan import CPU
from shardwright.cluster import format_bytes, join
from shardwright.cluster.group import Group
from shardwright.cluster.memory import memory_pools
from shardwright.errors import Error
from shardwright.runtime.state.aliases import readable
from shardwright.runtime.state.distribute import full_tensor, group_of, require_valid, slabs_of
from shardwright.runtime.state.tensor import ShardedTensor
from shardwright.runtime.state.writes import settle_zeroing
from shardwright.torch_internals import pytree


def state_dict(model: torch.nn.Module, *, group: dist.ProcessGroup | None = None) -> dict[str, Any]:
    """A copy of `model.state_dict()` on rank 0's CPU, and an empty dictionary elsewhere. Call it on all ranks.

    The shards stay where they are. Tensors travel one at a time, and tied ones stay tied.
    """

    def contents() -> dict[str, Any]:
        if not isinstance(model, torch.nn.Module):
            raise Error(f"sw.state_dict takes a module, not {type(model).__name__}. sw.save takes other state too.")
        return model.state_dict(keep_vars=True)

    return _on_first_rank("sw.state_dict", group_of(model, group), contents)


def save_adapter(
    path: str | os.PathLike[str], model: torch.nn.Module, *, group: dist.ProcessGroup | None = None
) -> None:
    """Writes the model's active PEFT adapter to the folder `path`, as PEFT would. Call it on all ranks.

    The shards stay where they are. Rank 0 writes, and needs no room for the base model's layers.
    """

    def contents() -> dict[str, Any]:
        if not stateful.has_adapters(model):
            raise Error(f"sw.save_adapter takes a model with a PEFT adapter, and {type(model).__name__} has none.")
        from shardwright.checkpoint.adapters import needed_tensors

        return needed_tensors(model)

    def write() -> None:
        from shardwright.checkpoint.adapters import write_adapter

        with torch.no_grad():
            write_adapter(local_path(path), model, values)

    ranks = group_of(model, group)
    values = _on_first_rank("sw.save_adapter", ranks, contents)
    ranks.run_on_first(write)


def copy_to_save(model: torch.nn.Module) -> Any:
    """Collective. A copy that has, on rank 0, what `save_pretrained` writes. All else is on the meta device."""

    def contents() -> dict[str, Any]:
        if not stateful.has_adapters(model):
            return stateful.own_tensors(model)
        from shardwright.checkpoint.adapters import needed_tensors

        return needed_tensors(model)

    return with_values(model, _on_first_rank("Saving the model", group_of(model, None), contents))


def optimizer_state_dict(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Collective. Like `state_dict`, for an optimizer."""
    group = group_of(optimizer, None)
    leaves, structure = pytree.tree_flatten(stateful.optimizer_contents(optimizer))
    numbered = {f"entry {number} of the optimizer's state": leaf for number, leaf in enumerate(leaves)}
    values = _on_first_rank("Saving the optimizer", group, lambda: numbered)
    return pytree.tree_unflatten(values.values(), structure) if values else {}


def _on_first_rank(call: str, group: Group, get_contents: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    join()
    group.handshake(call)
    is_first = group.rank == 0

    def look() -> tuple[dict[str, Any], list[str]]:
        contents = get_contents()
        tensors = {key: value for key, value in contents.items() if isinstance(value, torch.Tensor)}
        for key, tensor in tensors.items():
            if tensor.is_meta:
                raise Error(f"{key} is on the meta device, so it has no values.")
            if isinstance(tensor, ShardedTensor):
                require_valid(tensor.shard)
            readable(tensor)
        needed, free = sum({id(x): x.nbytes for x in tensors.values()}.values()), min(memory_pools(CPU).values())
        if is_first and needed > free:
            raise Error(
                f"{call} needs {format_bytes(needed)} on rank 0, which has {format_bytes(free)} free. "
                "sw.save needs no such room."
            )
        return contents, [key for key, tensor in tensors.items() if isinstance(tensor, ShardedTensor)]

    contents, split = group.run_and_gather(look)
    for rank in (rank for rank, keys in enumerate(split) if keys != split[0]):
        raise Error(f"{call} was given another model on rank {rank} than on rank 0.")
    settle_zeroing([contents[key] for key in split[0]], group)
    copies: dict[int, Any] = {}
    with torch.no_grad():
        for value in {id(value): value for value in contents.values()}.values():
            if isinstance(value, ShardedTensor) and is_first:
                copies[id(value)] = full_tensor(value, CPU)
            elif isinstance(value, ShardedTensor):
                for _ in slabs_of(value, value.shard.name, group):
                    pass  # This rank takes part, and keeps nothing.
            elif is_first:
                is_tensor = isinstance(value, torch.Tensor)
                copies[id(value)] = value.detach().to(CPU, copy=True) if is_tensor else copy.deepcopy(value)
    if not is_first:
        return {}
    contents.update({key: copies[id(value)] for key, value in contents.items()})
    return contents

"""The kinds of thing that a checkpoint holds, and how to get at the state of each."""

import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from shardwright.cluster import join
from shardwright.cluster.group import Group
from shardwright.runtime.state.distribute import group_of
from shardwright.runtime.state.tensor import ShardedTensor, allow_sharded

_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate"))


def kind_of(thing: object) -> str:
    if isinstance(thing, torch.nn.Module):
        return "module"
    if isinstance(thing, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(thing, torch.Tensor):
        return "parameter" if isinstance(thing, torch.nn.Parameter | ShardedTensor) or thing.requires_grad else "value"
    return "object" if access_to(thing) else "value"


class StateAccess(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def access_to(thing: object) -> StateAccess | None:
    """For an object with a `state_dict()`, and for the generators of PyTorch, Python and NumPy."""
    if isinstance(thing, np.random.Generator):
        return StateAccess(
            lambda: thing.bit_generator.state, lambda state: setattr(thing.bit_generator, "state", state)
        )
    getter, setter = next((pair for pair in _METHODS if callable(getattr(thing, pair[0], None))), ("", ""))
    return StateAccess(getattr(thing, getter), lambda state: getattr(thing, setter)(state)) if getter else None


def global_generators() -> dict[str, Any]:
    generators: dict[str, Any] = {"torch": torch.default_generator, "python": random, "numpy": np.random}
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under every name that they have."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def has_adapters(module: torch.nn.Module) -> bool:
    """Whether PEFT has wrapped the module, or put adapters into it."""
    return bool(getattr(module, "peft_config", None))


def transient_buffers(module: torch.nn.Module, contents: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The buffers that the module's state dictionary, `contents`, leaves out."""
    listed = set(map(id, contents.values()))
    return {key: buffer for key, buffer in module.named_buffers() if id(buffer) not in listed}


def optimizer_contents(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its state dictionary, which may hold split tensors."""
    with allow_sharded(optimizer):
        return dict(optimizer.state_dict())


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_names(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> list[str] | None:
    """The names that the modules in `state` give an optimizer's parameters, if they give each of them one.

    Within one module these are its own keys, as `torch.distributed.checkpoint.state_dict` has them.
    """
    known: dict[int, tuple[str, str]] = {}
    for name, thing in sorted(state.items(), reverse=True):
        if isinstance(thing, torch.nn.Module):
            known |= {id(parameter): (name, key) for key, parameter in thing.named_parameters()}
        elif isinstance(thing, torch.Tensor):
            known[id(thing)] = name, ""
    found = [known[id(parameter)] for parameter in parameters_of(optimizer) if id(parameter) in known]
    if len(found) < len(parameters_of(optimizer)):
        return None
    several = len({name for name, _ in found}) > 1
    return [f"{name}.{key}" if several and key else key or name for name, key in found]


def open_call(name: str, state: dict[str, object]) -> Group:
    """Collective. Begins `sw.save` or its like. Takes a process group that is passed as `group=` out of the state."""
    join()
    given = state.get("group")
    is_outsider = type(given) is int and given == dist.GroupMember.NON_GROUP_MEMBER  # What `new_group` gave it.
    handle = state.pop("group") if is_outsider or isinstance(given, dist.ProcessGroup) else None
    (group := group_of(state, handle)).handshake(name)
    return group

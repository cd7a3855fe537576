"""Copies of a model that have other tensors, for libraries that take no split ones."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardwright.checkpoint import stateful

Substitute = Callable[[torch.Tensor], torch.Tensor]


def shallow_copy(module: object, substitute: Substitute, look: Callable[[Any], Any] = lambda module: module) -> Any:
    """New modules of the same structure, around substitutes for the tensors. `look` picks the module to copy."""
    module = look(module)
    clone: Any = object.__new__(type(module))
    vars(clone).update({key: copy.copy(x) if isinstance(x, dict | set) else x for key, x in vars(module).items()})
    for table in (clone._parameters, clone._buffers):
        table.update({key: substitute(tensor) for key, tensor in table.items() if tensor is not None})
    clone._modules.update(
        {key: shallow_copy(x, substitute, look) for key, x in clone._modules.items() if x is not None}
    )
    return clone


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else values


def with_values(model: torch.nn.Module, values: Mapping[str, torch.Tensor]) -> Any:
    """A shallow copy with these tensors, by name. Its others are on the meta device."""
    tensors = stateful.own_tensors(model)
    whole = {id(tensors[key]): like(tensors[key], x) for key, x in values.items()}
    return shallow_copy(model, lambda x: whole[id(x)] if id(x) in whole else on_meta(x))

"""Walks the arguments and results of a PyTorch op, which nest only in lists, tuples and dictionaries."""

from collections.abc import Callable
from typing import Any

import torch

from shardwright.ir import Type


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {name: map_leaves(function, item) for name, item in nest.items()}
    return [map_leaves(function, item) for item in nest] if isinstance(nest, list | tuple) else function(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, torch.Tensor)]


def type_of(tensor: torch.Tensor) -> Type:
    return Type(tuple(tensor.shape), tensor.dtype)

"""What PyTorch's registry of containers says of an object."""

import types
from typing import Any

import torch
from torch.utils import _pytree as pytree


def children(thing: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of an object whose type is registered. Where it has no keys, positions stand in."""
    node = pytree.SUPPORTED_NODES.get(type(thing))
    if node is None:
        return None
    if node.flatten_with_keys_fn is None:
        return list(enumerate(node.flatten_fn(thing)[0]))
    return [(next(iter(vars(key).values())), item) for key, item in node.flatten_with_keys_fn(thing)[0]]


def holders(thing: Any) -> set[int]:
    """The identities of the objects in which one of a registered type keeps its tensors, however deep."""
    items = {id(item) for _, item in children(thing) or () if isinstance(item, torch.Tensor)}
    found: set[int] = set()
    seen: set[int] = set()

    def holds(value: Any) -> bool:
        if id(value) in items or id(value) in found:
            return True
        if id(value) in seen or isinstance(value, type | types.ModuleType | types.FunctionType):
            return False
        seen.add(id(value))
        if any([holds(part) for part in pytree.tree_leaves(getattr(value, "__dict__", ()))]):  # noqa: C419  (all count)
            found.add(id(value))
        return id(value) in found

    holds(thing)
    return found

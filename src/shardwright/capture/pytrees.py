"""What PyTorch's registry of containers says of an object."""

from typing import Any

from shardwright.torch_internals import pytree


def children(thing: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of an object whose type is registered. Where it has no keys, positions stand in."""
    node = pytree.SUPPORTED_NODES.get(type(thing))
    if node is None:
        return None
    if node.flatten_with_keys_fn is None:
        return list(enumerate(node.flatten_fn(thing)[0]))
    return [(next(iter(vars(key).values())), item) for key, item in node.flatten_with_keys_fn(thing)[0]]

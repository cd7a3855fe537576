"""Tells a new head, which may start fresh, from a gap in the files, which may not."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch


def gaps_in_transformers(model: Any, absent: Sequence[str], saved: Collection[str] | None) -> list[str]:
    """`saved` has the keys of the class that wrote the files, without its base model's prefix, if they are known.

    A head is what that class did not have. It may reach into the base model, as a pooler does, but has no layers there.
    """
    prefix = f"{model.base_model_prefix}." if model.base_model is not model else ""

    def is_head(key: str) -> bool:
        if saved is None:
            return not key.startswith(prefix)
        is_new = key.removeprefix(f"{model.base_model_prefix}.") not in saved
        return is_new and not (key.startswith(prefix) and layer_of(key))

    return [key for key in absent if not is_head(key)]


def gaps_in_module(model: torch.nn.Module, absent: Sequence[str], loaded: Collection[str]) -> list[str]:
    """A head is made of whole children, which come after all those that are loaded."""
    children, used = [name for name, _ in model.named_children()], {key.partition(".")[0] for key in loaded}
    last = max((place for place, name in enumerate(children) if name in used), default=len(children))
    return [key for key in absent if key.partition(".")[0] not in children[last + 1 :]]


def in_other_layers(keys: Sequence[str], loaded: Collection[str]) -> list[str]:
    """The keys whose like was loaded in another of the repeated layers."""
    patterns = set(map(_any_layer, loaded))
    return [key for key in keys if _any_layer(key) in patterns]


def layer_of(key: str) -> str | None:
    """The repeated layer that holds a key, as in `model.layers.3.`."""
    match = re.match(r".*?\.\d+\.", key)
    return match[0] if match else None


def _any_layer(key: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", key)

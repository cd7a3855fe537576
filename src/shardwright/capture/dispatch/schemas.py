"""An op's arguments, and what its schema says: which it overwrites, which are data, and its functional variant."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from shardwright.capture.dynamic.size_env import sizes_of
from shardwright.ir import Type
from shardwright.ops.lowering import aten
from shardwright.torch_internals import OpOverload


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """`tree_map` for an op's arguments. FX's version is in C++, and capture calls it many times for each op."""
    return map_aggregate(nest, function)


def leaves(nest: object) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def tensors_in(nest: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, torch.Tensor)]


def type_of(tensor: torch.Tensor) -> Type:
    return Type(sizes_of(tensor.shape), tensor.dtype)


_RENAMED = {"normal_": "normal_functional", "__ilshift__": "__lshift__", "__irshift__": "__rshift__"}
_STRUCTURAL = {aten.arange, aten.range, aten.linalg_vector_norm, aten.var, aten.std, aten.var_mean, aten.std_mean}
"""Ops whose numbers decide a shape or a formula."""


@dataclass(frozen=True)
class OpSchema:
    targets: tuple[tuple[int, str], ...]
    """The position and name of each argument to which an in-place or `out=` op writes the results of `pure`."""
    pure: Any
    """The functional overload that returns those results. It is the op itself if there are no targets."""
    updated: tuple[tuple[int, str], ...]
    """The arguments that even `pure` overwrites, such as running statistics."""
    numeric: frozenset[int | str]
    """The arguments, by position and by name, that take a number as data and not as a size or an option."""
    random: bool


@functools.cache
def schema_of(op: OpOverload) -> OpSchema:
    arguments = list(enumerate(op._schema.arguments))
    pure = (_pure_variant(op) if op._schema.is_mutable else None) or op
    updated = _written(pure)
    numeric = [(position, a.name) for position, a in arguments if "Tensor" in str(a.type) or "number" in str(a.type)]
    return OpSchema(
        targets=tuple(argument for argument in _written(op) if argument not in updated),
        pure=pure,
        updated=updated,
        numeric=frozenset(key for pair in numeric for key in pair if op.overloadpacket not in _STRUCTURAL),
        random=torch.Tag.nondeterministic_seeded in op.tags,
    )


def _written(op: OpOverload) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(op._schema.arguments)
    return tuple((position, a.name) for position, a in arguments if a.alias_info and a.alias_info.is_write)


def _inputs(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments if not argument.is_out]


def _pure_variant(op: OpOverload) -> Any:
    """Only PyTorch's own ops are known to follow its naming, so that `add_` computes what `add` does."""
    name = op.overloadpacket.__name__
    packet = getattr(aten, _RENAMED.get(name, name.removesuffix("_")), None) if op.namespace == "aten" else None
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    pure = [
        candidate
        for candidate in candidates
        if len(candidate._schema.returns) == len(_written(op)) - len(_written(candidate)) > 0
        and set(_written(candidate)) < set(_written(op))
    ]
    exact = [candidate for candidate in pure if _inputs(candidate) == _inputs(op)]
    # A factory's `out=` variant lacks the options that `out` implies.
    longer = [
        candidate
        for candidate in pure
        if _inputs(candidate)[: len(_inputs(op))] == _inputs(op)
        and all(extra.has_default_value() for extra in candidate._schema.arguments[len(_inputs(op)) :])
    ]
    return next(iter(exact + longer), None)

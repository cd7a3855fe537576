"""The parts of a frame's key, and the paths by which a frame reaches its values."""

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from shardwright.ir import Strides

Source = tuple[Any, Any] | str
"""A root's name, or a parent's path and a key. It is spelled out only when someone needs to read it."""

Key = tuple[tuple[Any, ...], tuple[Any, ...]]
"""The entries for the arguments' own containers, and those for all else."""

TENSOR_FIELDS = ("role", "shape", "strides", "dtype", "device", "requires_grad", "is_leaf", "class")
"""A tensor's entry in a key is a tuple of these. A plain value's is the value and its type."""

CPU = torch.device("cpu")
REAL_DEVICE = "_shardwright_home"
"""On a fake that is traced on another device, the device of the real tensor."""
_TRANSPARENT = {"_modules", "_parameters", "_buffers", ""}


class Role(enum.Enum):
    DATA = enum.auto()
    """Whole on every rank."""
    STATE = enum.auto()
    """A parameter, a buffer or optimizer state."""
    GRADIENT = enum.auto()
    """The gradient of state."""
    HOST = enum.auto()
    """An optimizer's counter or hyperparameter, held in a tensor of no dimensions."""


class Region(enum.Enum):
    """How the walk got to a value, which decides what its numbers and tensors are."""

    ARGUMENT = enum.auto()
    AMBIENT = enum.auto()
    MODULE = enum.auto()
    BUFFERS = enum.auto()
    OPTIMIZER = enum.auto()
    OPTIMIZER_STATE = enum.auto()


class NumberSource(NamedTuple):
    """Where a host number lies."""

    scope: int
    key: Hashable
    within: tuple[int, ...]
    """Its position in a tuple there, and so on inwards."""


class Identity:
    """Compares by identity, and keeps its object alive so that no other takes its address."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.thing is self.thing


def source_name(path: Source) -> str:
    if isinstance(path, str):
        return path
    parent, key = path
    if isinstance(key, tuple) and len(key) == 1 and isinstance(key[0], tuple | str):
        return f"{source_name(parent)}[{source_name(key[0])}]"
    return (
        source_name(parent)
        if isinstance(key, str) and key in _TRANSPARENT
        else f"{source_name(parent)}.{key}".removeprefix(".")
    )


def strides_of(tensor: torch.Tensor) -> Strides:
    """The strides that the tensor has when whole."""
    return tuple(vars(tensor).get("whole_strides") or tensor.stride())


def class_of(tensor: torch.Tensor) -> type:
    """The class that the user gave the tensor, even if it is split or a fake stands for it."""
    kind = type(tensor)
    if kind is FakeTensor:
        return torch.nn.Parameter if vars(tensor).get("_is_param") else torch.Tensor
    return getattr(kind, "whole_class", kind)


def device_of(tensor: torch.Tensor) -> torch.device:
    """Where the user keeps the tensor, or the one that it stands for."""
    return vars(tensor).get(REAL_DEVICE) or (CPU if tensor.is_cpu or tensor.is_meta else tensor.device)

"""The parts of a frame's key, and the paths by which a frame reaches its values."""

import enum
from typing import Any

import torch

from shardwright.ir import Strides

Path = tuple[Any, Any] | str
"""A root's name, or a parent's path and a key. It is spelled out only when someone needs to read it."""

TENSOR_FIELDS = ("role", "shape", "strides", "dtype", "device", "requires_grad", "is_leaf")
"""A tensor's entry in a key is a tuple of these. A plain value's is its name and the value."""
MODES = ("the grad mode", "the default dtype", "autocast on the CPU", "autocast on CUDA")
"""What the first entries of a key stand for."""

CPU = torch.device("cpu")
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


class Place(enum.Enum):
    """How the walk got to a value, which decides what its numbers and tensors are."""

    ARGUMENT = enum.auto()
    AMBIENT = enum.auto()
    MODULE = enum.auto()
    BUFFERS = enum.auto()
    OPTIMIZER = enum.auto()
    OPTIMIZER_STATE = enum.auto()


class Identity:
    """Compares by identity, and keeps its object alive so that no other takes its address."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.thing is self.thing


def modes() -> list[Any]:
    on_cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    on_gpu = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return [torch.is_grad_enabled(), torch.get_default_dtype(), on_cpu, on_gpu]


def spell(path: Path) -> str:
    if isinstance(path, str):
        return path
    parent, key = path
    if isinstance(key, tuple) and len(key) == 1 and isinstance(key[0], tuple | str):
        return f"{spell(parent)}[{spell(key[0])}]"
    return spell(parent) if key in _TRANSPARENT else f"{spell(parent)}.{key}".removeprefix(".")


def strides_of(tensor: torch.Tensor) -> Strides:
    """The strides that the tensor has when whole."""
    return tuple(tensor.whole_strides if hasattr(tensor, "whole_strides") else tensor.stride())


def device_of(tensor: torch.Tensor) -> torch.device:
    """The device on which the tensor is traced."""
    return CPU if tensor.is_cpu or tensor.is_meta else tensor.device

"""Sources, which say how a value is reached from a call's arguments, and the entries of a guard key."""

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from shardwright.ir import QualifiedName, State, StateRole, Strides
from shardwright.torch_internals import FakeTensor

Source = tuple[Any, Any] | str
"""A root's name, or a parent's source and a key. It becomes text only when someone needs to read it."""

Key = tuple[tuple[Any, ...], tuple[Any, ...]]
"""The guard key of a call: the entries for the arguments' own containers, and those for everything else."""

TENSOR_FIELDS = ("role", "shape", "strides", "dtype", "device", "requires_grad", "is_leaf", "class")
"""A tensor's entry in a key is a tuple of these. A plain value's is the value and its type."""

CPU = torch.device("cpu")
REAL_DEVICE = "_shardwright_home"
"""The attribute under which a fake that is traced on another device has the device of its real tensor."""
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


class Provenance(enum.Enum):
    """Where a value was found, which decides whether its numbers may vary and whether its tensors are state."""

    ARGUMENT = enum.auto()
    AMBIENT = enum.auto()
    MODULE = enum.auto()
    BUFFERS = enum.auto()
    OPTIMIZER = enum.auto()
    OPTIMIZER_STATE = enum.auto()


class NumberSource(NamedTuple):
    """The source of a host scalar: which of the frame's scopes holds it, and under which key."""

    scope: int
    key: Hashable
    within: tuple[int, ...]
    """Its position in a tuple there, and so on inwards."""


class Identity:
    """Compares by identity, and keeps its object alive so that no other takes its address."""

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.thing is self.thing


def source_name(path: Source) -> str:
    if isinstance(path, str):
        return path
    parent, key = path
    if _is_subscript(key):
        return f"{source_name(parent)}[{source_name(key[0])}]"
    return (
        source_name(parent)
        if isinstance(key, str) and key in _TRANSPARENT
        else f"{source_name(parent)}.{key}".removeprefix(".")
    )


def _is_subscript(key: object) -> bool:
    """Whether the key is a parameter's own source, by which an optimizer holds that parameter's state."""
    return isinstance(key, tuple) and len(key) == 1 and isinstance(key[0], tuple | str)


def qualified_name(source: Source) -> QualifiedName:
    """PyTorch's containers register an index as its digits, and `named_parameters()` joins several keys into one."""
    parent, key = ((), source) if isinstance(source, str) else (qualified_name(source[0]), source[1])
    keys = () if isinstance(key, str) and key in _TRANSPARENT else str(key).split(".")
    return QualifiedName((*parent, *(int(x) if x.isdecimal() and x == str(int(x)) else x for x in keys)))


def state_at(source: Source, role: Role, tensor: torch.Tensor) -> State:
    """Describes a tensor by the way in which the frame reaches it."""
    name, container = source_name(source), source
    keys: list[str] = []
    if role is Role.GRADIENT:
        return State(name, StateRole.GRADIENT, qualified_name(source[0]), "grad")
    while not isinstance(container, str):
        container, key = container
        if _is_subscript(key):
            return State(name, StateRole.OPTIMIZER, qualified_name(key[0]), ".".join(reversed(keys)))
        keys.append(str(key))
    is_parameter = tensor.requires_grad or issubclass(class_of(tensor), torch.nn.Parameter)
    return State(name, StateRole.PARAMETER if is_parameter else StateRole.BUFFER, qualified_name(source))


def strides_of(tensor: torch.Tensor) -> Strides:
    """The strides of the tensor, or of the whole tensor if it is sharded."""
    strides = vars(tensor).get("whole_strides")
    return tuple(tensor.stride() if strides is None else strides)


def class_of(tensor: torch.Tensor) -> type:
    """The class that the user gave the tensor, even if it is sharded or fake."""
    kind = type(tensor)
    if kind is FakeTensor:
        return torch.nn.Parameter if vars(tensor).get("_is_param") else torch.Tensor
    return getattr(kind, "whole_class", kind)


def device_of(tensor: torch.Tensor) -> torch.device:
    """Where the user keeps the tensor, or the real tensor behind a fake."""
    return vars(tensor).get(REAL_DEVICE) or (CPU if tensor.is_cpu or tensor.is_meta else tensor.device)

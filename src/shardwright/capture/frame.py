"""The Python state that one call can see: its tensors, its host numbers, and a key for everything else.

Two calls with equal keys run the same Python, so the key is the guard on a captured program. It covers the
arguments, the attributes and hooks of modules and optimizers, the closure cells and globals that the function
names (and so on, for functions of the same file and for methods), and PyTorch's modes.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from shardwright.capture.code import is_library, names_in, unwrapped
from shardwright.capture.host import hint_of
from shardwright.capture.scopes import CellScope, GradientScope, ListScope, Scope
from shardwright.ir import Number, Strides

Path = tuple[Any, Any] | str
"""A root's name, or a parent's path and a key. It is spelled out only when someone needs to read it."""

_PLAIN = {type(None), bool, int, str, bytes, complex, range, torch.dtype, torch.device, torch.Size, torch.memory_format}
_TRANSPARENT = {"_modules", "_parameters", "_buffers", ""}
_OWN_HOOK = "_shardwright_hook"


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


_VARYING = (Place.ARGUMENT, Place.OPTIMIZER, Place.OPTIMIZER_STATE)


class _Identity:
    """Compares by identity, and keeps its object alive so that no other takes its address."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.thing is self.thing


def spell(path: Path) -> str:
    if isinstance(path, str):
        return path
    parent, key = path
    if isinstance(key, tuple):
        return f"{spell(parent)}[{spell(key[0])}]"
    return spell(parent) if key in _TRANSPARENT else f"{spell(parent)}.{key}".removeprefix(".")


def strides_of(tensor: torch.Tensor) -> Strides:
    """The strides that the tensor has when whole."""
    return getattr(tensor, "whole_strides", None) or tensor.stride()


def device_of(tensor: torch.Tensor) -> torch.device:
    """The device on which the tensor is traced."""
    device = tensor.device
    return torch.device("cpu") if device.type == "meta" else device


class Frame:
    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any], static: Iterable[str] = ()) -> None:
        self.function, self.arguments, self.static = function, arguments, frozenset(static)
        self.tensors: list[torch.Tensor] = []
        self.tensor_paths: list[Path] = []
        self.roles: list[Role] = []
        self.numbers: list[Number] = []
        self.scopes: list[tuple[Scope, Path, Place]] = []
        self.number_sites: list[tuple[int, Hashable]] = []
        """For each number, the position of its scope and its key there."""
        self.objects: list[Any] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self._key: list[Any] = [*_modes()]
        self._seen: dict[int, int] = {}
        self._tensor_positions: dict[int, int] = {}
        self._names = {"forward", "__call__"}
        self._classes: set[tuple[type, bool]] = set()
        self._home = getattr(unwrapped(function), "__globals__", {})
        self._postponed: list[tuple[Any, Path, Place]] = []
        self._opaque: list[tuple[Any, Path, Place, set[str]]] = []

        with torch._C.DisableTorchFunctionSubclass():  # Split state answers for its metadata, but slowly.
            self._walk()
        self.key = tuple(self._key)

    def _walk(self) -> None:
        self._visit_scope(Scope(self.arguments), "", Place.ARGUMENT, [])
        for name, value in self.arguments.items():
            self._key.append(name)
            self._visit(value, name, Place.AMBIENT if name in self.static else Place.ARGUMENT, (0, name))
        self._visit_callable(self.function, Place.AMBIENT)
        self._visit_named_attributes()
        for optimizer, path, _ in self._postponed:  # After the modules, so that parameters get the model's names.
            self._visit_optimizer(optimizer, path)

    @staticmethod
    def is_number(value: Any) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool | enum.Enum)

    def position(self, tensor: Any) -> int | None:
        return self._tensor_positions.get(id(tensor))

    def object_position(self, thing: Any) -> int | None:
        return self._seen.get(id(thing))

    def host_inputs(self) -> list[Number]:
        """The numbers, and then the values of the host tensors."""
        held = [
            hint_of(tensor.item()) for tensor, role in zip(self.tensors, self.roles, strict=True) if role is Role.HOST
        ]
        return self.numbers + held

    def _visit(self, value: Any, path: Path, place: Place, site: tuple[int, Hashable]) -> None:
        kind, key = type(value), self._key
        if isinstance(value, torch.Tensor):
            state = place in (Place.BUFFERS, Place.OPTIMIZER_STATE) or isinstance(value, torch.nn.Parameter)
            self._visit_tensor(value, path, Role.STATE if state else Role.DATA, place)
        elif self.is_number(value):
            number = hint_of(value)
            if place in _VARYING:
                number = float(number) if isinstance(number, float) else int(number)
                self.numbers.append(number)
                self.number_sites.append(site)
                key.append(type(number))
            else:
                key.append(repr(number))
        elif kind in _PLAIN or isinstance(value, enum.Enum):
            key.append(value)
        elif isinstance(value, tuple):
            key += kind, len(value)
            for position, item in enumerate(value):
                self._visit(item, (path, position), place, site)
        elif kind in (set, frozenset, slice):
            key.append(frozenset(value) if kind is not slice else repr(value))
        elif isinstance(value, np.ndarray | np.generic):
            key += value.shape, value.dtype.str, value.tobytes()
        elif isinstance(value, type | types.BuiltinFunctionType):
            key.append(value)
            if isinstance(value, type):
                self._note_class(value, False)
        elif id(value) in self._seen:
            key += "again", self._seen[id(value)]
        else:
            self._seen[id(value)] = len(self.objects)
            self.objects.append(value)
            self._visit_object(value, path, place)

    def _visit_object(self, value: Any, path: Path, place: Place) -> None:
        self._key.append(type(value))
        self._note_class(type(value), False)
        if isinstance(value, torch.nn.Module):
            self._visit_scope(Scope(vars(value)), path, Place.MODULE)
        elif isinstance(value, torch.optim.Optimizer):
            self._postponed.append((value, path, place))
        elif isinstance(value, list):
            self._visit_scope(ListScope(value), path, place)
        elif isinstance(value, dict) and not dataclasses.is_dataclass(value):
            self._visit_scope(Scope(value), path, place)
        elif isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            self._visit_callable(value, place)
        elif callable(value) and unwrapped(value) is not value:  # A compiled function, say.
            self._key.append(_Identity(value))
            self._visit(unwrapped(value), path, place, (0, None))
        elif not hasattr(value, "__dict__"):
            self._key.append(_Identity(value))
        elif _is_record(value):
            self._visit_scope(Scope(vars(value)), path, place)
            if isinstance(value, dict):
                self._visit_scope(Scope(value), path, place)
        else:
            self._key.append(_Identity(value))
            if not (isinstance(value, types.ModuleType) and is_library(value.__name__)):
                self._opaque.append((value, path, place, set()))
                self._note_class(type(value), True)

    def _visit_scope(self, scope: Scope, path: Path, place: Place, keys: Iterable[Hashable] | None = None) -> None:
        """Registers the scope, and visits what it holds under `keys`, or else under every key."""
        position, contents, key = len(self.scopes), scope.read(), self._key
        self.scopes.append((scope, path, place))
        for name in contents if keys is None else keys:
            value = contents[name]
            if type(value) in _PLAIN and (place not in _VARYING or type(value) is not int):
                key += name, value
            elif place is Place.MODULE and isinstance(name, str) and name.endswith("_hooks"):
                key += [_Identity(hook) for hook in value.values()] if isinstance(value, dict) else ()
                key.append(None)
            elif not (place is Place.MODULE and name in _MODULE_BOOKKEEPING):
                key.append(name if not isinstance(name, torch.Tensor) else self.position(name))
                inner = Place.BUFFERS if place is Place.MODULE and name == "_buffers" else place
                self._visit(value, (path, name), inner, (position, name))
        key.append(None)

    def _visit_tensor(self, tensor: torch.Tensor, path: Path, role: Role, place: Place) -> None:
        known = self._tensor_positions.get(id(tensor))
        if known is not None:
            self._key += "again", known
            return
        if place is Place.OPTIMIZER and role is Role.DATA and _fits_host(tensor):
            role = Role.HOST
        self._tensor_positions[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        self.tensor_paths.append(path)
        self.roles.append(role)
        wants_gradient = tensor.requires_grad
        self._key += role, tensor.shape, strides_of(tensor), tensor.dtype, device_of(tensor), wants_gradient
        if tensor.is_leaf and (wants_gradient or isinstance(tensor, torch.nn.Parameter)):
            self.scopes.append((GradientScope(tensor), path, Place.MODULE))
            hooks = [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]
            self._key += [_Identity(hook) for group in hooks if group for hook in group.values()]
            if tensor.grad is not None:
                self._visit_tensor(tensor.grad, (path, "grad"), Role.GRADIENT if role is Role.STATE else role, place)
        self._key.append(tensor.is_leaf)

    def _visit_optimizer(self, optimizer: torch.optim.Optimizer, path: Path) -> None:
        self.optimizers.append(optimizer)
        attributes = vars(optimizer)
        hooks = [name for name in attributes if name.endswith("_hooks")]
        self._key += [_Identity(h) for name in hooks for h in attributes[name].values() if not hasattr(h, _OWN_HOOK)]
        for position, group in enumerate(optimizer.param_groups):
            for number, parameter in enumerate(group["params"]):
                self._visit_tensor(
                    parameter, ((path, f"param_groups.{position}.params"), number), Role.STATE, Place.MODULE
                )
        rest = [name for name in attributes if name not in ("state", "defaults", _OWN_HOOK, *hooks)]
        self._visit_scope(Scope(attributes), path, Place.OPTIMIZER, rest)
        self._visit_scope(Scope(optimizer.state), (path, "state"), Place.OPTIMIZER_STATE, [])
        for parameter, state in optimizer.state.items():
            owner = self.position(parameter)
            where = ((path, "state"), (self.tensor_paths[owner],) if owner is not None else str(parameter))
            self._key.append(owner)
            for name, value in state.items() if owner is not None else ():
                if isinstance(value, torch.Tensor) and _fits_host(value) and (parameter.dim() or name in _COUNTERS):
                    self._visit_tensor(value, (where, name), Role.HOST, Place.OPTIMIZER_STATE)
            self._visit(state, where, Place.OPTIMIZER_STATE, (len(self.scopes), parameter))

    def _visit_callable(self, function: Any, place: Place) -> None:
        """Follows the step function, and the functions and methods that lie in the same file, into what they name."""
        if isinstance(function, types.MethodType):
            self._visit(function.__self__, "self", place, (0, None))
            function = function.__func__
        if isinstance(function, functools.partial):
            self._key.append(_Identity(function))
            self._visit(function.keywords, "", Place.AMBIENT, (0, None))
            function = function.func
        if not isinstance(function, types.FunctionType):
            self._visit(function, "", place, (0, None))
            return
        if function.__globals__ is not self._home:
            self._key.append(_Identity(function))
            if getattr(unwrapped(function), "__globals__", None) is self._home:
                self._visit(unwrapped(function), "", place, (0, None))
            return
        names = names_in(function.__code__)
        self._names.update(names)
        self._key += function.__code__, _Identity(function.__defaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._visit_scope(CellScope(cell), name, Place.AMBIENT)
        self._visit_scope(Scope(function.__globals__, names), "", Place.AMBIENT)

    def _visit_named_attributes(self) -> None:
        """Of any other object, visits only the attributes that the code names: the rest may be a whole data set."""
        unfinished = True
        while unfinished:
            unfinished = False
            for thing, path, place, done in self._opaque:
                wanted = sorted(self._names - done)
                done.update(wanted)
                unfinished = unfinished or bool(wanted)
                if wanted and isinstance(thing, type):
                    self._visit_class(thing, wanted)
                elif wanted:
                    attributes = vars(thing)
                    scope = Scope(attributes, wanted if isinstance(thing, types.ModuleType) else None)
                    self._visit_scope(scope, path, place, [name for name in wanted if name in attributes])

    def _note_class(self, kind: type, methods_count: bool) -> None:
        """Has the named attributes of the user's own classes visited. With `methods_count`, those of any class."""
        if (kind, methods_count) not in self._classes:
            self._classes.add((kind, methods_count))
            for base in kind.__mro__[:-1]:
                if methods_count or not is_library(base.__module__):
                    self._opaque.append((base, base.__name__, Place.AMBIENT, set()))

    def _visit_class(self, kind: type, names: Iterable[str]) -> None:
        attributes = vars(kind)
        for name in (name for name in names if name in attributes):
            value, method = attributes[name], unwrapped(attributes[name])
            if isinstance(method, types.FunctionType):
                self._names.update(names_in(method.__code__))
                self._visit(method, name, Place.AMBIENT, (0, None))
            elif type(value) in _PLAIN or self.is_number(value):
                self._key += name, repr(value)
            else:
                self._key += name, _Identity(value)


_COUNTERS = ("step", "mu_product", "eta", "mu")
_MODULE_BOOKKEEPING = {
    "_non_persistent_buffers_set",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
}


def _modes() -> tuple[Any, ...]:
    autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    hooks = torch.nn.modules.module
    everywhere = hooks._global_forward_hooks, hooks._global_forward_pre_hooks, hooks._global_backward_hooks
    return torch.is_grad_enabled(), torch.get_default_dtype(), *autocast, *map(tuple, everywhere)


def _fits_host(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 0 and device_of(tensor).type == "cpu" and not tensor.requires_grad


def _is_record(value: Any) -> bool:
    """Whether the object is plain data, to be compared by all of its attributes and not by identity."""
    return (
        dataclasses.is_dataclass(value)
        or isinstance(value, UserDict | types.SimpleNamespace)
        or type(value) in pytree.SUPPORTED_NODES
    )

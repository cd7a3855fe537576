"""The Python state that one call can see: its tensors, its host numbers, and a key for everything else.

Two calls with equal keys run the same Python, so the key is the guard on a captured program. It covers the
arguments, the attributes and hooks of modules and optimizers, the closure cells and globals that the function
names (and so on, for the user's own functions, methods and hooks), and PyTorch's modes.

Every call walks all of that, so modules, tensors and optimizer state have short paths of their own.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import gc
import operator
import types
from collections import OrderedDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules import module as torch_module
from torch.utils import _pytree as pytree

from shardwright.capture.code import is_library, names_in, slots_of, unwrapped
from shardwright.capture.host import hint_of
from shardwright.capture.keys import CPU, Identity, Path, Place, Role, modes, spell
from shardwright.capture.pytrees import holders
from shardwright.capture.scopes import CellScope, GradientScope, ListScope, PartialScope, Scope, SlotScope
from shardwright.capture.sources import GENERATORS
from shardwright.ir import Number

__all__ = ["Frame", "Role", "spell"]

# Looking up an enum's member takes as long as looking at a tensor's shape.
_DATA, _STATE, _GRADIENT, _HOST = Role
_ARGUMENT, _AMBIENT, _MODULE, _BUFFERS, _OPTIMIZER, _OPTIMIZER_STATE = Place
_VARYING = (_ARGUMENT, _OPTIMIZER, _OPTIMIZER_STATE)

_INERT = {type(None), bool, str, bytes, complex, range, torch.dtype, torch.device, torch.Size, torch.memory_format}
_PLAIN = _INERT | {int}
_VIEWS = {types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())}
_COUNTERS = ("step", "mu_product", "eta", "mu")
_OWN_HOOK = "_shardwright_hook"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_TABLES = (*_HOOKS, "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)
_MEMBERS = (("_parameters", _MODULE), ("_buffers", _BUFFERS), ("_modules", _MODULE))
_BOOKKEEPING = frozenset(vars(Module())) - {"training", "_is_full_backward_hook"}
_hooks_of = operator.itemgetter(*_HOOKS)
_NOWHERE = (0, None)


class Frame:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        static: Iterable[str] = (),
        surprises: tuple[int, ...] = (),
    ) -> None:
        self.function, self.arguments, self.static = function, arguments, frozenset(static)
        self.surprises = surprises
        """The branches on finiteness that are known to go the unusual way in this call."""
        self.tensors: list[Tensor] = []
        self.tensor_paths: list[Path] = []
        self.roles: list[Role] = []
        self.numbers: list[Number] = []
        self.number_sites: list[tuple[int, Hashable]] = []
        """For each number, the position of its scope and its key there."""
        self.objects: list[Any] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.sources: list[tuple[Any, Path]] = []
        """The generators and arrays, whose changes a capture can neither see nor repeat."""
        self._key = modes()
        self._scopes: list[tuple[Callable[[Any], Scope], Any, Path, Place]] = []
        self._modules: list[tuple[dict[str, Any], Path]] = []
        """Each module's attributes. Its tables of hooks are scopes too, but few calls need those listed."""
        self._seen: dict[int, int] = {}
        self._tensor_positions: dict[int, int] = {}
        self._holders: set[int] = set()
        self._names = {"forward", "__call__"}
        self._classes: set[tuple[type, bool]] = set()
        self._home = getattr(unwrapped(function), "__globals__", {})
        self._postponed: deque[tuple[Any, Path]] = deque()
        self._opaque: list[tuple[Any, int, set[str]]] = []
        """The attributes of objects and classes, each with its scope (a class has none) and the names visited."""

        with torch._C.DisableTorchFunction():  # Split state answers for its metadata, but slowly.
            self._walk()
        self.key = (*self._key, surprises)

    @functools.cached_property
    def scopes(self) -> list[tuple[Scope, Path, Place]]:
        hooks = [(Scope(own[name]), (path, name), _MODULE) for own, path in self._modules for name in _HOOK_TABLES]
        return [(kind(container), path, place) for kind, container, path, place in self._scopes] + hooks

    def scope(self, position: int) -> Scope:
        """After the `scopes` comes one for each tensor, with its gradient."""
        listed = len(self._scopes) + len(self._modules) * len(_HOOK_TABLES)
        if position >= listed:
            return GradientScope(self.tensors[position - listed])
        if position >= len(self._scopes):
            return self.scopes[position][0]
        kind, container, _, _ = self._scopes[position]
        return kind(container)

    @staticmethod
    def is_number(value: Any) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool | enum.Enum)

    def position(self, tensor: Any) -> int | None:
        return self._tensor_positions.get(id(tensor))

    def object_position(self, thing: Any) -> int | None:
        return self._seen.get(id(thing))

    def host_inputs(self) -> list[Number]:
        """The numbers, and then the values of the host tensors."""
        if _HOST not in self.roles:
            return list(self.numbers)
        held = [tensor.item() for tensor, role in zip(self.tensors, self.roles, strict=True) if role is _HOST]
        return self.numbers + [number if type(number) is float else hint_of(number) for number in held]

    def host_names(self) -> list[str]:
        """What the user calls each of the `host_inputs`."""
        names = [spell((self._scopes[scope][2], key)) for scope, key in self.number_sites]
        return names + [spell(path) for path, role in zip(self.tensor_paths, self.roles, strict=True) if role is _HOST]

    def _walk(self) -> None:
        self._scopes.append((Scope, self.arguments, "", _ARGUMENT))
        for name, value in self.arguments.items():
            self._key.append(name)
            self._visit(value, name, _AMBIENT if name in self.static else _ARGUMENT, (0, name))
        self._visit_callable(self.function, "", _AMBIENT)
        self._visit_hooks([getattr(torch_module, name) for name in GLOBAL_HOOKS], "nn.Module")
        self._visit_named_attributes()
        while self._postponed:  # After the modules, so that parameters get the model's names.
            self._visit_optimizer(*self._postponed.popleft())
            self._visit_named_attributes()

    def _visit(self, value: Any, path: Path, place: Place, site: tuple[int, Hashable] = _NOWHERE) -> None:
        kind, key = type(value), self._key
        if kind is Parameter or isinstance(value, Tensor):
            state = kind is Parameter or place is _BUFFERS or place is _OPTIMIZER_STATE or isinstance(value, Parameter)
            self._visit_tensor(value, path, _STATE if state else _DATA, place)
        elif id(value) in self._seen:
            key += "again", self._seen[id(value)]
        elif isinstance(value, Module):
            self._seen[id(value)] = len(self.objects)
            self.objects.append(value)
            self._visit_module(value, path)
        elif kind is float or kind is int or self.is_number(value):
            number = value if kind is float else hint_of(value)
            if place in _VARYING:
                number = float(number) if isinstance(number, float) else int(number)
                self.numbers.append(number)
                self.number_sites.append(site)
                key.append(type(number))
            else:
                key.append(repr(number))
        elif kind in _INERT or isinstance(value, enum.Enum):
            key.append(value)
        elif isinstance(value, tuple):
            key += kind, len(value)
            for position, item in enumerate(value):
                self._visit(item, (path, position), place, site)
            if kind is not tuple and getattr(value, "__dict__", None):
                self._visit(vars(value), path, place)
        elif kind in (set, frozenset, slice):
            key.append(frozenset(value) if kind is not slice else repr(value))
        elif isinstance(value, np.ndarray | np.generic):
            key += value.shape, value.dtype.str, value.tobytes()
            self.sources += [(value, path)] if isinstance(value, np.ndarray) else ()
        elif isinstance(value, type):
            key.append(value)
            self._note_class(value, False)
        elif isinstance(value, types.BuiltinFunctionType):
            key.append(value)
            self.sources += [(value.__self__, path)] if isinstance(value.__self__, GENERATORS) else ()
        else:
            self._seen[id(value)] = len(self.objects)
            self.objects.append(value)
            self._visit_object(value, path, place)

    def _visit_object(self, value: Any, path: Path, place: Place) -> None:
        kind = type(value)
        self._key.append(kind)
        self._note_class(kind, False)
        if isinstance(value, torch.optim.Optimizer):
            self._postponed.append((value, path))
        elif isinstance(value, list | deque):
            self._key.append(getattr(value, "maxlen", None))
            self._visit_container(ListScope, value, path, place)
        elif isinstance(value, dict) and (kind is dict or not dataclasses.is_dataclass(value)):
            self._visit_container(Scope, value, path, place)
        elif kind in _VIEWS:  # Only the garbage collector knows the dictionary behind one.
            self._visit(gc.get_referents(value)[0], path, place)
        elif isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            self._visit_callable(value, path, place)
        elif callable(value) and unwrapped(value) is not value:  # A compiled function, say.
            self._key.append(Identity(value))
            self._visit(unwrapped(value), path, place)
        elif id(value) in self._holders or _is_record(value):
            if kind in pytree.SUPPORTED_NODES and not dataclasses.is_dataclass(value):
                self._holders |= holders(value)
            if hasattr(value, "__dict__"):
                self._visit_scope(Scope, vars(value), path, place)
            if slots_of(value):
                self._visit_scope(SlotScope, value, path, place)
            if isinstance(value, dict):
                self._visit_scope(Scope, value, path, place)
        else:
            self._key.append(Identity(value))
            self._note_opaque(value, path, place)

    def _visit_container(self, kind: Callable[[Any], Scope], container: Any, path: Path, place: Place) -> None:
        self._visit_scope(kind, container, path, place)
        if getattr(container, "__dict__", None) and type(container) is not OrderedDict:  # A subclass's own attributes.
            self._visit(vars(container), path, place)

    def _visit_scope(self, kind: Callable[[Any], Scope], container: Any, path: Path, place: Place) -> None:
        self._scopes.append((kind, container, path, place))
        self._visit_items((container if kind is Scope else kind(container).read()).items(), len(self._scopes) - 1)
        self._key.append(None)

    def _visit_items(self, items: Iterable[tuple[Hashable, Any]], scope: int) -> None:
        _, _, path, place = self._scopes[scope]
        plain, append = _INERT if place in _VARYING else _PLAIN, self._key.append
        for name, value in items:
            if type(name) is not str and isinstance(name, Tensor):
                append(self.position(name))
            elif type(value) in plain:
                append((name, value))
                continue
            else:
                append(name)
            self._visit(value, (path, name), place, (scope, name))

    def _visit_module(self, module: Module, path: Path) -> None:
        attributes, scopes, append = module.__dict__, self._scopes, self._key.append
        kind, scope = type(module), len(scopes)
        append(kind)
        if (kind, False) not in self._classes:
            self._note_class(kind, False)
        scopes.append((Scope, attributes, path, _MODULE))
        self._modules.append((attributes, path))
        for group, place in _MEMBERS:
            members = attributes[group]
            scopes.append((Scope, members, path, place))
            if members:
                append(group)
                self._visit_items(members.items(), len(scopes) - 1)
        for name in _own_attributes(tuple(attributes)):
            value = attributes[name]
            if type(value) in _PLAIN:
                append((name, value))
            else:
                append(name)
                self._visit(value, (path, name), _MODULE, (scope, name))
        if any(hooks := _hooks_of(attributes)):
            self._visit_hooks(hooks, path)
        append(None)

    def _visit_hooks(self, groups: Iterable[dict[int, Any] | None], path: Path) -> None:
        for hooks in groups:
            for hook in hooks.values() if hooks else ():
                if not hasattr(hook, _OWN_HOOK):
                    self._visit(hook, (path, "hook"), _AMBIENT)
            self._key.append(None)

    def _visit_tensor(self, tensor: Tensor, path: Path, role: Role, place: Place) -> None:
        count = len(self.tensors)
        position = self._tensor_positions.setdefault(id(tensor), count)
        if position != count:
            self._key += "again", position
            return
        if place is _OPTIMIZER and role is _DATA and _fits_host(tensor):
            role = _HOST
        self.tensors.append(tensor)
        self.tensor_paths.append(path)
        self.roles.append(role)
        strides = getattr(tensor, "whole_strides", None) or tensor.stride()
        device = CPU if tensor.is_cpu or tensor.is_meta else tensor.device
        wants_gradient, leaf = tensor.requires_grad, tensor.is_leaf
        self._key.append((role, tensor.shape, strides, tensor.dtype, device, wants_gradient, leaf))
        if leaf:
            if wants_gradient and (tensor._backward_hooks or tensor._post_accumulate_grad_hooks):
                self._visit_hooks([tensor._backward_hooks, tensor._post_accumulate_grad_hooks], path)
            if (gradient := tensor.grad) is not None:
                self._visit_tensor(gradient, (path, "grad"), _GRADIENT if role is _STATE else role, place)

    def _visit_optimizer(self, optimizer: torch.optim.Optimizer, path: Path) -> None:
        self.optimizers.append(optimizer)
        attributes, scopes, key, positions = vars(optimizer), self._scopes, self._key, self._tensor_positions
        hooks = [name for name in attributes if name.endswith("_hooks")]
        self._visit_hooks([attributes[name] for name in hooks], path)
        for position, group in enumerate(optimizer.param_groups):
            parameters = group["params"]
            for number, parameter in enumerate(parameters):
                if id(parameter) not in positions:
                    self._visit_tensor(parameter, ((path, f"param_groups.{position}.params"), number), _STATE, _MODULE)
            if id(parameters) not in self._seen:
                self._seen[id(parameters)] = len(self.objects)
                self.objects.append(parameters)
                scopes.append((ListScope, parameters, (path, f"param_groups.{position}.params"), _OPTIMIZER))
                key.append(tuple([positions[id(parameter)] for parameter in parameters]))
        scopes.append((Scope, attributes, path, _OPTIMIZER))
        skipped = {"state", "defaults", _OWN_HOOK, *hooks}
        self._visit_items([item for item in attributes.items() if item[0] not in skipped], len(scopes) - 1)
        states, states_scope = (path, "state"), len(scopes)
        scopes.append((Scope, optimizer.state, states, _OPTIMIZER_STATE))
        for parameter, state in optimizer.state.items():
            owner = positions.get(id(parameter))
            key.append(owner)
            if owner is None or type(state) is not dict or id(state) in self._seen:
                self._visit(state, (states, str(parameter)), _OPTIMIZER_STATE, (states_scope, parameter))
                continue
            where, scope = (states, (self.tensor_paths[owner],)), len(scopes)
            scopes.append((Scope, state, where, _OPTIMIZER_STATE))
            for name, value in state.items():
                key.append(name)
                if isinstance(value, Tensor):
                    host = _fits_host(value) and (name in _COUNTERS or parameter.dim())
                    self._visit_tensor(value, (where, name), _HOST if host else _STATE, _OPTIMIZER_STATE)
                else:
                    self._visit(value, (where, name), _OPTIMIZER_STATE, (scope, name))

    def _visit_callable(self, function: Any, path: Path, place: Place) -> None:
        """Follows the step function, the others of its file and all of the user's own into what they name."""
        if isinstance(function, functools.partial):
            self._visit_scope(PartialScope, function, path, _AMBIENT)
            self._visit(function.keywords, path, _AMBIENT)
            function = function.func
        if isinstance(function, types.MethodType):
            self._visit(function.__self__, "self", place)
            function = function.__func__
        if not isinstance(function, types.FunctionType):
            self._visit(function, "", place)
            return
        if not self._is_followed(function):
            self._key.append(Identity(function))
            if self._is_followed(unwrapped(function)):
                self._visit(unwrapped(function), "", place)
            return
        names = names_in(function.__code__)
        self._names |= names.attributes
        self._key += function.__code__, Identity(function.__defaults__), Identity(function.__kwdefaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._visit_scope(CellScope, cell, name, _AMBIENT)
        self._visit_scope(functools.partial(Scope, names=names.globals), function.__globals__, "", _AMBIENT)

    def _is_followed(self, function: Any) -> bool:
        names = getattr(function, "__globals__", None)
        return names is not None and (names is self._home or not is_library(names.get("__name__", "builtins")))

    def _note_opaque(self, value: Any, path: Path, place: Place) -> None:
        """Of any other object, only the attributes that the code names count: the rest may be a whole data set."""
        kind = type(value)
        if isinstance(value, GENERATORS):
            self.sources.append((value, path))
        if isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._opaque.append((vars(value), len(self._scopes), set()))
                self._scopes.append((functools.partial(Scope, names=self._names), vars(value), path, place))
            return
        if hasattr(value, "__dict__"):
            self._opaque.append((vars(value), len(self._scopes), set()))
            self._scopes.append((Scope, vars(value), path, place))
            self._note_class(kind, True)
        if slots_of(value) and not is_library(kind.__module__):
            self._opaque.append((SlotScope(value).read(), len(self._scopes), set()))
            self._scopes.append((SlotScope, value, path, place))

    def _note_class(self, kind: type, methods_count: bool) -> None:
        """Has the named attributes of the user's own classes visited. With `methods_count`, those of any class."""
        if (kind, methods_count) not in self._classes:
            self._classes.add((kind, methods_count))
            for base in kind.__mro__[:-1]:
                if methods_count or not is_library(base.__module__):
                    self._opaque.append((base, -1, set()))

    def _visit_named_attributes(self) -> None:
        unfinished = True
        while unfinished:
            unfinished = False
            for thing, scope, done in self._opaque:
                wanted = sorted(self._names.intersection(vars(thing) if scope < 0 else thing) - done)
                done.update(wanted)
                unfinished = unfinished or bool(wanted)
                if wanted and scope < 0:
                    self._visit_class(thing, wanted)
                elif wanted:
                    self._key.append(scope)
                    self._visit_items([(name, thing[name]) for name in wanted], scope)

    def _visit_class(self, kind: type, names: Iterable[str]) -> None:
        attributes = vars(kind)
        for name in names:
            value, method = attributes[name], unwrapped(attributes[name])
            if isinstance(method, types.FunctionType):
                self._names |= names_in(method.__code__).attributes
                self._visit(method, name, _AMBIENT)
            elif type(value) in _PLAIN or self.is_number(value):
                self._key.append((name, repr(value)))
            else:
                self._key += name, Identity(value)


@functools.lru_cache(maxsize=4096)
def _own_attributes(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in _BOOKKEEPING)


def _fits_host(tensor: Tensor) -> bool:
    return not tensor.ndim and (tensor.is_cpu or tensor.is_meta) and not tensor.requires_grad


def _is_record(value: Any) -> bool:
    """Whether the object is plain data, to be compared by all of its attributes and not by identity."""
    return (hasattr(value, "__dict__") or bool(slots_of(value))) and (
        dataclasses.is_dataclass(value)
        or isinstance(value, Mapping | UserList | types.SimpleNamespace)
        or type(value) in pytree.SUPPORTED_NODES
    )

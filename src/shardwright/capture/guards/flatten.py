"""Flattens a call into its tensors, its host scalars and its guard key.

It starts at the arguments, the function and PyTorch's modes. It always enters modules and optimizers, and everything
else as far as its `VisitPolicy` says. The arguments' own containers come first, since they are new in each call.
"""

from __future__ import annotations

import enum
import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules import module as torch_module
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer

from shardwright.capture.dynamic.host_scalars import hint_of
from shardwright.capture.guards.access_log import ScopeId, scope_id
from shardwright.capture.guards.policies import Use, VisitPolicy
from shardwright.capture.introspection.modes import Modes
from shardwright.capture.introspection.objects import (
    COMPOSITE,
    CONTAINER,
    FUNCTION,
    INSTANCE,
    NAMESPACE,
    NUMBER,
    TENSOR,
    VALUE,
    Category,
    category_of,
    is_stateless,
    parts_of,
    unproxied,
    wrapped_by,
)
from shardwright.capture.introspection.scopes import (
    MISSING,
    CellScope,
    FunctionScope,
    ListScope,
    Scope,
    SetScope,
    attributes_of,
    items_of,
)
from shardwright.capture.introspection.sources import (
    CPU,
    Identity,
    NumberSource,
    Provenance,
    Role,
    Source,
    class_of,
    device_of,
    source_name,
)
from shardwright.capture.introspection.tensors import REAL_ID, hooks_of, is_internal, own_attributes, unsupported_kind
from shardwright.errors import GraphBreak
from shardwright.ir import Number
from shardwright.ir.sizes import hint

# Looking up an enum's member takes as long as looking at a tensor's shape.
_DATA, _STATE, _GRADIENT, _HOST = Role
_ARGUMENT, _AMBIENT, _MODULE, _BUFFERS, _OPTIMIZER, _OPTIMIZER_STATE = Provenance
_UNUSED, _INPUT, _ADDRESS, _CONSTANT = Use
_VARYING = (_ARGUMENT, _OPTIMIZER, _OPTIMIZER_STATE)

_COMPARABLE = {type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size, type(MISSING)}
COUNTERS = ("step", "mu_product", "eta", "mu")
_OWN_HOOK = "_shardwright_hook"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_TABLES = (*_HOOKS, "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
_GLOBAL_HOOKS += [torch_optimizer._global_optimizer_pre_hooks, torch_optimizer._global_optimizer_post_hooks]
_MEMBERS = (("_parameters", _MODULE), ("_buffers", _BUFFERS), ("_modules", _MODULE))
_OF_MODULES = frozenset([*_HOOK_TABLES, *(name for name, _ in _MEMBERS)])
_OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_OF_OPTIMIZERS = frozenset(["state", "param_groups", *_OPTIMIZER_HOOKS])
_hooks_of = operator.itemgetter(*_HOOKS)


_NAMED = (types.BuiltinFunctionType, types.MethodWrapperType)


class _Deferred(NamedTuple):
    thing: Any
    path: Source
    after: int
    """How many of the arguments' own tensors come before it."""


class Flattener:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    static: frozenset[str]
    modes: Modes

    def _begin(self, policy: VisitPolicy) -> None:
        self._policy = policy
        self.optimizer_positions: list[int] = []
        self.tensors: list[Tensor] = []
        self.tensor_sources: list[Source] = []
        self.roles: list[Role] = []
        self.ranks: list[int] = []
        """Sorting the tensors by these gives the order of the arguments that lead to them."""
        self.layout_entries: dict[int, int] = {}
        """For the tensors whose sizes may be symbolic, by position: where the key has their layouts."""
        self.numbers: list[Number] = []
        self.number_sources: list[NumberSource] = []
        self.objects: list[Any] = []
        self.walked: list[tuple[Scope, Source, Provenance]] = []
        self.hook_tables: list[tuple[dict[Any, Any], Source]] = []
        """They are scopes too, but few calls need those listed."""
        self.watched_tables: list[dict[Any, Any]] = []
        self.anchors: dict[int, Iterable[str]] = {}
        """For the attributes of a module or an optimizer, by position: those that lead to scopes of their own."""
        self.polls: list[tuple[Callable[..., Any], tuple[Any, ...], Any]] = []
        """The calls whose answers are in the key, with their arguments and those answers."""
        self.shared: set[int] = set()
        """The `id` of each tensor and object that was reached twice, or of which more than the layout counts."""
        self._key: list[Any] = []
        self._seen: dict[int, int] = {}
        self._tensor_positions: dict[int, int] = {}
        self._visited: dict[ScopeId, int] = {}
        self._deferred: deque[_Deferred] | None = deque()
        self._optimizers: deque[_Deferred] = deque()
        self._rank = -1

    def _walk_arguments(self) -> None:
        self._enter(Scope(self.arguments), "", _ARGUMENT)
        for name, value in self.arguments.items():
            self._key.append(name)
            self._visit(value, name, _AMBIENT if name in self.static else _ARGUMENT, (0, name, ()))
        self._visit(self.modes.interceptors, "the modes around the call", _AMBIENT)

    def _walk_rest(self, deferred: Iterable[_Deferred]) -> tuple[Any, ...]:
        self._deferred, last = None, 2 * len(self.tensors) + 1
        for thing, path, after in deferred:
            self._rank = 2 * after
            self._visit_stateful(thing, path)
        self._rank = last
        self._visit(self.function, "", _AMBIENT)
        self._visit_hooks(_GLOBAL_HOOKS, "nn.Module")
        for namespaces in (True, False):
            for kind, container, path in self._policy.roots(self._is_visited, namespaces):
                self._visit_scope(kind(container), None, path, _AMBIENT, always=True)
            while self._optimizers:  # After the modules, so that parameters get the model's names.
                self._visit_optimizer(*self._optimizers.popleft()[:2])
        for name, function, arguments in self._policy.queries():
            self._poll(name, function, *arguments)
        self._key.append(self._policy.is_complete())
        return tuple(self._key)

    def _is_visited(self, token: ScopeId) -> bool:
        return token in self._visited

    def _poll(self, path: Source, function: Callable[..., Any], *arguments: object) -> None:
        """Adds a function's result to the key. The cache calls it again for each call."""
        self.polls.append((function, arguments, answer := function(*arguments)))
        self._key.append((answer, type(answer)))

    def _visit(self, value: Any, path: Source, region: Provenance, site: tuple[Any, ...] | None = None) -> None:
        category, key = category_of(value), self._key
        if category is TENSOR:
            self._visit_loose_tensor(value, path, region)
        elif category is VALUE:
            unused = region is _ARGUMENT and self._policy.use_of(value, region) is _UNUSED
            key.append(type(value) if unused else _described(value))
        elif category is NUMBER:
            number = hint_of(value)
            use = self._policy.use_of(value, region) if site is not None and region in _VARYING else _CONSTANT
            if use is _INPUT and site is not None:
                self.numbers.append(number := float(number) if isinstance(number, float) else int(number))
                self.number_sources.append(NumberSource(*site))
            key.append(_described(number) if use is _CONSTANT else type(number))
        elif category is COMPOSITE:
            self._visit_composite(value, path, region, site)
        elif category is NAMESPACE or (category is FUNCTION and is_stateless(value) and wrapped_by(value) is None):
            key.append(Identity(value))
        else:
            value = unproxied(value)
            if id(value) in self._seen:
                key += "again", self._seen[id(value)]
                self.shared.add(id(value))
                return
            self._seen[id(value)] = len(self.objects)
            self.objects.append(value)
            self._visit_object(value, category, path, region)

    def _visit_composite(self, value: Any, path: Source, region: Provenance, site: tuple[Any, ...] | None) -> None:
        kind, key = type(value), self._key
        if not issubclass(kind, tuple):
            parts = parts_of(value)
            if parts:
                key += kind, len(parts), value.__name__ if kind in _NAMED else None
            else:
                key.append(value if kind in _NAMED or issubclass(kind, frozenset) else Identity(value))
            for part in sorted(parts, key=self._order) if issubclass(kind, frozenset) else parts:
                inert = category_of(part) in (VALUE, NUMBER) or kind is not types.MethodType
                self._visit(
                    part, "self" if kind is types.MethodType and not path else path, _AMBIENT if inert else region
                )
            return
        key.append(kind)
        if region is _ARGUMENT and self._policy.use_of(value, region) is _UNUSED:
            return
        key.append(len(parts := parts_of(value)))
        for position, item in enumerate(parts):
            self._visit(item, (path, position), region, site and (*site[:2], (*site[2], position)))
        if kind.__dictoffset__:
            self._visit_scope(Scope(vars(value)), value, path, region)

    def _order(self, member: object) -> tuple[int, str]:
        """A stable order for the members of a set, whose own order goes by addresses."""
        known = self._tensor_positions.get(id(member), self._seen.get(id(member), -1))
        return known, repr(member) if category_of(member) in (VALUE, NUMBER) else ""

    def _visit_object(self, value: object, category: Category, path: Source, region: Provenance) -> None:
        self._key.append(category if category is Category.FILE else type(value))
        if (category is INSTANCE or category is CONTAINER) and self._policy.use_of(value, region) is _ADDRESS:
            self._key.append(Identity(value))
        if category is FUNCTION or (category is INSTANCE and issubclass(type(value), Module | Optimizer)):
            if self._deferred is None:
                self._visit_stateful(value, path)
            else:
                self._deferred.append(_Deferred(value, path, len(self.tensors)))
        elif category is INSTANCE or category is CONTAINER:
            if (items := items_of(value) if category is CONTAINER else None) is not None:
                self._key.append(getattr(value, "maxlen", None) if type(items) is ListScope else None)
                inner = region if type(items) in (Scope, ListScope) else _AMBIENT
                self._visit_scope(items, value, path, inner, whole=region is _OPTIMIZER_STATE)
            for scope in attributes_of(value):
                self._visit_scope(scope, value, path, region)
        elif category is Category.ARRAY:
            if self._policy.use_of(value, _ARGUMENT) is not _UNUSED:
                self._poll(path, _contents_of, value)
        elif category is not Category.FILE and self._policy.use_of(value, region) is not _UNUSED:
            self._key.append(Identity(value))
            self._visit(wrapped_by(value), path, region)

    def _visit_stateful(self, value: Any, path: Source) -> None:
        if type(value) is types.FunctionType:
            self._visit_function(value, path)
        elif issubclass(type(value), Module):
            self._visit_module(value, path)
        else:
            self._optimizers.append(_Deferred(value, path, 0))

    def _visit_function(self, function: Any, path: Source) -> None:
        self._key += function.__code__, Identity(function.__globals__)
        if is_stateless(function):
            self._visit(wrapped_by(function), path, _AMBIENT)
            return
        self._visit_scope(FunctionScope(function), function, function.__name__, _AMBIENT)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._visit_scope(CellScope(cell), cell, name, _AMBIENT)
        self._visit_scope(Scope(vars(function)), function, function.__name__, _AMBIENT)

    def _enter(self, scope: Scope, path: Source, region: Provenance) -> int:
        self._visited[scope_id(scope)] = position = len(self.walked)
        self.walked.append((scope, path, region))
        return position

    def _visit_scope(
        self,
        scope: Scope,
        owner: object,
        path: Source,
        region: Provenance,
        whole: bool = False,
        always: bool = False,
        without: Callable[[Any], bool] | None = None,
    ) -> None:
        """`without` tells the keys that are visited in another way, or not at all."""
        if (earlier := self._visited.get(scope_id(scope))) is not None:
            self._key += "again", earlier
            self.shared.add(id(scope.container))
            return
        names = None if whole else self._policy.select(scope, owner, region)
        if names is not None and not names and not always:
            return
        scope.names = names
        position = self._enter(scope, path, region)
        items = scope.everything().items() if names is None else [(name, scope.get(name)) for name in names]
        if type(scope) is SetScope:
            items = sorted(items, key=lambda item: self._order(item[0]))
        overwritten = self._policy.overwritten(scope) if region is _MODULE or region is _AMBIENT else ()
        for name, value in items:
            if name in overwritten:
                self._key += name, class_of(value) if category_of(value) is TENSOR else type(value)
            elif without is None or not without(name):
                self._visit_item(name, value, position)
        self._key.append(None)

    def _visit_item(self, name: Hashable, value: object, scope: int) -> None:
        _, path, region = self.walked[scope]
        if type(name) is str:
            self._key.append(name)
            self._visit(value, (path, name), region, (scope, name, ()))
        elif category_of(name) in (VALUE, NUMBER):
            self._key.append(_described(name))
            self._visit(value, (path, name), region, (scope, name, ()))
        else:
            label = f"<entry {len(self._key)}>"
            self._visit(name, (path, label), _AMBIENT)
            self._visit(value, (path, label), region)

    def _visit_module(self, module: Module, path: Source) -> None:
        attributes = vars(module)
        if (earlier := self._visited.get((id(attributes), Scope))) is not None:  # As a compiled module has them.
            self._key += "again", earlier
            return
        for group, region in _MEMBERS:
            self._visit_scope(Scope(attributes[group]), None, path, region, whole=True)
        self.anchors[len(self.walked)] = _OF_MODULES
        self._visit_scope(Scope(attributes), module, path, _MODULE, always=True, without=_OF_MODULES.__contains__)
        for scope in attributes_of(module)[:-1]:
            self._visit_scope(scope, module, path, _MODULE)
        self._note_tables([(attributes[name], (path, name)) for name in _HOOK_TABLES[len(_HOOKS) :]], watched=False)
        self._visit_hooks(_hooks_of(attributes), path, _HOOKS)

    def _note_tables(self, tables: list[tuple[dict[Any, Any], Source]], watched: bool = True) -> None:
        """A table that only describes the hooks of another changes along with it, and need not be `watched`."""
        self.watched_tables += [table for table, _ in tables] if watched else ()
        self.hook_tables += tables
        self._visited.update({(id(table), Scope): -1 for table, _ in tables})

    def _visit_hooks(self, tables: Iterable[dict[int, Any]], path: Source, names: Iterable[str] | None = None) -> None:
        """The tables' keys are serial numbers, so they are left out of the guard key."""
        self._note_tables(
            [(table, (path, name)) for table, name in zip(tables, names or repeat("hooks"), strict=False)]
        )
        for table in tables:
            for hook in table.values():
                self._visit(hook, (path, "hook"), _AMBIENT)
            self._key.append(None)

    def _visit_loose_tensor(self, tensor: Tensor, path: Source, region: Provenance) -> None:
        state = region is _BUFFERS or region is _OPTIMIZER_STATE or issubclass(class_of(tensor), Parameter)
        use = self._policy.use_of(tensor, region)
        if use is _INPUT or use is _ADDRESS:
            self._visit_tensor(tensor, path, _STATE if state else _DATA, region)
            if use is _ADDRESS:
                self._key.append(vars(tensor).get(REAL_ID, id(tensor)))
                self.shared.add(id(tensor))
        elif use is _CONSTANT:
            self._key.append(Identity(tensor))
            self._poll(path, _layout_of, tensor)
        else:
            self._key.append(class_of(tensor))

    def _visit_tensor(self, tensor: Tensor, path: Source, role: Role, region: Provenance) -> None:
        count = len(self.tensors)
        position = self._tensor_positions.setdefault(id(tensor), count)
        if position != count:
            self._key += "again", position
            self.shared.add(id(tensor))
            return
        kind = type(tensor)
        if (kind is not Tensor and kind is not Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
            if reason := unsupported_kind(tensor):
                raise GraphBreak(f"{source_name(path)} is {reason}.")
            kind = class_of(tensor)
        if _fits_host(tensor):
            role = self._policy.role_of(tensor, _HOST if region is _OPTIMIZER and role is _DATA else role)
        self.tensors.append(tensor)
        self.tensor_sources.append(path)
        self.roles.append(role)
        self.ranks.append(2 * count + 1 if self._rank < 0 else self._rank)
        attributes = vars(tensor)
        strides = attributes.get("whole_strides") or tensor.stride()
        device = CPU if tensor.is_cpu or (role is _HOST and region is _OPTIMIZER_STATE) else device_of(tensor)
        wants_gradient, leaf = tensor.requires_grad, tensor.is_leaf
        if region is _ARGUMENT and role is _DATA and self._deferred is not None:
            self.layout_entries[count] = len(self._key)
        shape: Any = tensor.shape
        if tensor._has_symbolic_sizes_strides:  # The step after a first one is traced on what that has left.
            shape, strides = tuple(map(hint, shape)), tuple(map(hint, strides))
        self._key.append((role, shape, strides, tensor.dtype, device, wants_gradient, leaf, kind))
        scopes = len(self.walked)
        self._visit_scope(Scope(attributes), tensor, path, _MODULE, without=functools.partial(is_internal, tensor))
        if len(self.walked) > scopes and (role is _GRADIENT or own_attributes(tensor)):
            self.shared.add(id(tensor))
        if leaf:
            if wants_gradient:
                self._key.append(tensor.grad_dtype)
                if any(hooks := hooks_of(tensor, self._policy.accumulates)):
                    self._visit(tuple(hooks), (path, "hook"), _AMBIENT)
            if (gradient := tensor.grad) is not None:
                self._visit_tensor(gradient, (path, "grad"), _GRADIENT if role is _STATE else role, region)

    def _visit_optimizer(self, optimizer: Optimizer, path: Source) -> None:
        self.optimizer_positions.append(self._seen[id(optimizer)])
        attributes, key, positions = vars(optimizer), self._key, self._tensor_positions
        groups, states = attributes.get("param_groups"), attributes.get("state")
        if type(groups) is not list or not isinstance(states, dict):  # A wrapper around another optimizer.
            self._visit_scope(Scope(attributes), optimizer, path, _OPTIMIZER)
            return
        for name in _OPTIMIZER_HOOKS:
            self._note_tables([(table := attributes.get(name, {}), (path, name))])
            self._visit(tuple(x for x in table.values() if not hasattr(x, _OWN_HOOK)), (path, "hook"), _AMBIENT)
        self._enter(ListScope(groups), where := (path, "param_groups"), _OPTIMIZER)
        for position, group in enumerate(groups):
            self._enter(ListScope(group["params"]), listed := ((where, position), "params"), _OPTIMIZER)
            for number, parameter in enumerate(group["params"]):
                self._visit_tensor(parameter, (listed, number), _STATE, _MODULE)
            self._visit_scope(Scope(group), None, (where, position), _OPTIMIZER, whole=True, without="params".__eq__)
        self.anchors[len(self.walked)] = _OF_OPTIMIZERS
        self._visit_scope(
            Scope(attributes), optimizer, path, _OPTIMIZER, always=True, without=_OF_OPTIMIZERS.__contains__
        )
        self._enter(Scope(states), where := (path, "state"), _OPTIMIZER_STATE)
        scope = len(self.walked) - 1
        for parameter, state in states.items():
            owner = positions.get(id(parameter))
            if owner is None or type(state) is not dict or (id(state), Scope) in self._visited:
                self._visit_item(parameter, state, scope)
                continue
            key.append(owner)
            position = self._enter(Scope(state), own := (where, (self.tensor_sources[owner],)), _OPTIMIZER_STATE)
            for name, value in state.items():
                if isinstance(value, Tensor):
                    key.append(name)
                    host = _fits_host(value) and (name in COUNTERS or (parameter.dim() and not value.is_cuda))
                    self._visit_tensor(value, (own, name), _HOST if host else _STATE, _OPTIMIZER_STATE)
                else:
                    self._visit_item(name, value, position)


def _described(value: Any) -> tuple[Any, type]:
    """A value's entry in the key. Plain equality would not tell 0.0 from -0.0, and would fail for NaN."""
    kind = type(value)
    if kind in _COMPARABLE or kind is types.CodeType:
        return value, kind
    if kind.__dictoffset__ and not issubclass(kind, enum.Enum):  # As a subclass of `str` or `float` may have.
        return f"{value!r} with {vars(value)}", kind
    return repr(value) if not issubclass(kind, np.generic) else (value.tobytes(), repr(value)), kind


def _contents_of(array: object) -> tuple[Any, ...]:
    array = np.asarray(array)
    return array.shape, array.dtype.str, array.tobytes()


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    dense = unsupported_kind(tensor) is None
    return (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad) if dense else ()


def _fits_host(tensor: Tensor) -> bool:
    return not (tensor.ndim or tensor.requires_grad or "whole_strides" in vars(tensor))

"""Tells that a call has the key of the one before it, where checking that is quicker than making a new frame.

That is so for a plain function of tensors and numbers, whose closure and globals hold only more of those, functions,
lists and dictionaries. It is enough there that each scope still holds the very same objects.
"""

from __future__ import annotations

import operator
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from shardwright.capture.code import is_library
from shardwright.capture.frame import GLOBAL_HOOKS, Frame
from shardwright.capture.keys import modes
from shardwright.ir import Number

_TENSORS = (Tensor, torch.nn.Parameter)
_NUMBERS = (int, float)
_FIXED = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_OBJECTS = {types.FunctionType, types.ModuleType, dict, list}
_global_hooks = operator.attrgetter(*GLOBAL_HOOKS)
_code_of = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


@dataclass(slots=True)
class Inputs:
    """Stands for a frame in the recipes of a function that changes nothing."""

    tensors: list[Tensor]
    numbers: list[Number]
    objects: list[Any]


class Shortcut:
    def __init__(self, frame: Frame) -> None:
        """The frame has to be `simple`. None of its arguments is kept."""
        self._static, self._modes, self._objects = frame.static, modes(), frame.objects
        self._signatures = [(name, self._signature(name, value)) for name, value in frame.arguments.items()]
        self._others = frame.tensors[sum(type(value) in _TENSORS for value in frame.arguments.values()) :]
        self._layouts = [*map(_layout, self._others)]
        self._scopes = [(scope.read, list(held), list(held.values())) for scope, held in _ambient(frame)]
        functions = [thing for thing in (frame.function, *frame.objects) if type(thing) is types.FunctionType]
        self._functions = [(function, _code_of(function)) for function in functions]

    def inputs_of(self, arguments: dict[str, Any]) -> Inputs | None:
        """None unless the call has the key of the first."""
        if modes() != self._modes or any(_global_hooks(torch_module)):
            return None
        tensors, signatures = [], []
        numbers: list[Any] = []
        for name, value in arguments.items():
            if type(value) in _TENSORS:
                tensors.append(value)
                signatures.append((name, _layout(value)))
            else:
                signatures.append((name, signature := self._signature(name, value)))
                numbers += [value] if type(signature) is type else ()
        if signatures != self._signatures:
            return None
        for read, keys, values in self._scopes:
            held = read()
            if list(held) != keys or not all(map(operator.is_, held.values(), values)):
                return None
        for function, parts in self._functions:
            if not all(map(operator.is_, _code_of(function), parts)):
                return None
        if self._others and [*map(_layout, self._others)] != self._layouts:
            return None
        tensors += self._others
        return Inputs(tensors, numbers, self._objects) if len({*map(id, tensors)}) == len(tensors) else None

    def _signature(self, name: str, value: Any) -> Any:
        """For a number that is an input, its type."""
        kind = type(value)
        if kind in _TENSORS:
            return _layout(value)
        if kind in _NUMBERS and name not in self._static:
            return kind
        return (kind, repr(value)) if kind in _FIXED else None


def is_simple(frame: Frame) -> bool:
    values = frame.arguments.values()
    given = [value for value in values if type(value) in _TENSORS]
    if type(frame.function) is not types.FunctionType or frame.surprises or frame.sources:
        return False
    if not all(type(value) in _TENSORS or type(value) in _FIXED for value in values):
        return False
    if not all(type(thing) in _OBJECTS for thing in frame.objects) or any(_global_hooks(torch_module)):
        return False
    own = {*map(id, given)}
    return (
        len(own) == len(given)
        and all(map(_layout, frame.tensors))
        and all(_is_watched(item, own) for _, held in _ambient(frame) for item in held.items())
    )


def _ambient(frame: Frame) -> list[tuple[Any, Any]]:
    return [(scope, scope.read()) for scope, _, _ in frame.scopes[1:]]


def _is_watched(value: Any, arguments: set[int]) -> bool:
    """Whether all that counts of a value is its identity, or else is checked apart."""
    kind = type(value)
    if kind is tuple:
        return all(_is_watched(item, arguments) for item in value)
    if kind in _TENSORS:
        return id(value) not in arguments
    if isinstance(value, type):
        return is_library(value.__module__)
    return kind in _FIXED or kind in _OBJECTS or kind is types.BuiltinFunctionType


def _layout(tensor: Tensor) -> tuple[Any, ...] | None:
    """None if the tensor leads on to more: a gradient, a hook, a shard or a pending negation."""
    kind = type(tensor)
    if kind not in _TENSORS or tensor.is_neg():
        return None
    wants_gradient = tensor.requires_grad
    leaf = not wants_gradient or tensor.is_leaf
    hooked = wants_gradient and (tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    if leaf and (hooked or tensor.grad is not None):
        return None
    return kind, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu or tensor.device, wants_gradient, leaf

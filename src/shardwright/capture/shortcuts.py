"""Tells that a call has the key of the one before it, where checking that is quicker than making a new frame.

That is so for a function whose arguments are plain tensors and numbers, so that the walk over them is one loop.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.capture.frame import Frame
from shardwright.capture.guards.cache import CachedWalk
from shardwright.capture.modes import is_intercepted, settings
from shardwright.ir import Number

_TENSORS = (Tensor, torch.nn.Parameter)
_FIXED = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}


@dataclass(slots=True)
class Inputs:
    """Stands for a frame in the recipes of a function that changes nothing."""

    tensors: list[Tensor]
    numbers: list[Number]
    objects: list[Any]


class Shortcut:
    def __init__(self, frame: Frame, cached: CachedWalk) -> None:
        """The frame has to be simple. None of its arguments is kept."""
        self._settings, self._cached = frame.modes.settings, weakref.ref(cached)
        self._varying = {site.key for site in frame.number_sites if not site.scope}
        self._signatures = [(name, self._signature(name, value)) for name, value in frame.arguments.items()]

    def inputs_of(self, arguments: dict[str, Any]) -> Inputs | None:
        """None unless the call has the key of the first."""
        cached = self._cached()
        if cached is None or settings() != self._settings or is_intercepted():
            return None
        tensors, signatures = [], []
        numbers: list[Any] = []
        for name, value in arguments.items():
            if type(value) in _TENSORS:
                tensors.append(value)
                signatures.append((name, _layout(value)))
            else:
                signatures.append((name, self._signature(name, value)))
                numbers += [value] if name in self._varying else ()
        if signatures != self._signatures or not cached.refresh():
            return None
        tensors += cached.tensors()
        return Inputs(tensors, numbers, cached.objects) if len({*map(id, tensors)}) == len(tensors) else None

    def _signature(self, name: str, value: Any) -> Any:
        """For a number that is an input, its type."""
        kind = type(value)
        if kind in _TENSORS:
            return _layout(value)
        if name in self._varying:
            return kind
        return (kind, repr(value)) if kind in _FIXED else None


def shortcut_for(frame: Frame) -> Shortcut | None:
    values = frame.arguments.values()
    given = [value for value in values if type(value) in _TENSORS]
    if frame.cached is None or frame.surprises or frame.modes.interceptors or frame.optimizer_positions:
        return None
    if not all(type(value) in _TENSORS or type(value) in _FIXED for value in values):
        return None
    expected = [*given, *frame.cached.tensors()]
    if [*map(id, expected)] != [*map(id, frame.tensors)] or not all(map(_layout, frame.tensors)):
        return None
    return Shortcut(frame, frame.cached) if frame.cached.stands_alone else None


def _layout(tensor: Tensor) -> tuple[Any, ...] | None:
    """None if the tensor leads on to more: a gradient, a hook, a shard or a pending negation."""
    kind = type(tensor)
    if kind not in _TENSORS or tensor.is_neg() or tensor.layout is not torch.strided:
        return None
    wants_gradient = tensor.requires_grad
    leaf = not wants_gradient or tensor.is_leaf
    hooked = wants_gradient and (tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    if leaf and (hooked or tensor.grad is not None):
        return None
    return kind, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu or tensor.device, wants_gradient, leaf

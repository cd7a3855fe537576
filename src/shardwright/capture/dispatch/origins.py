"""Tells where the op that is being recorded comes from: which module, which line and which phase."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import shardwright.errors
from shardwright.ir import Origin, Phase, QualifiedName
from shardwright.ir.structure import NO_MODULE
from shardwright.torch_internals import bindings, current_autograd_node

_TORCH = os.path.dirname(torch.__file__) + os.sep
_INTERNAL = (_TORCH, os.path.dirname(shardwright.errors.__file__) + os.sep, contextlib.__file__)
_OPTIMIZER = (os.path.join(_TORCH, "optim"), os.path.join(_TORCH, "nn", "utils", "clip_grad"))


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


class Origins:
    def __init__(self, module_names: Mapping[int, QualifiedName]) -> None:
        self._names = module_names
        self._modules = [NO_MODULE]
        self._forward: dict[int, Origin] = {}
        self._backward_ran = False
        self._outer = current_autograd_node()
        """A derivative of a compiled function is captured in the middle of the caller's backward pass."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def enter(module: torch.nn.Module, _: Any) -> None:
            self._modules.append(self._names.get(id(module), self._modules[-1]))

        def leave(*_: Any) -> None:
            self._modules.pop()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def current(self, owner: QualifiedName) -> Origin:
        """An op of the optimizer belongs to `owner`, the module whose tensor it works on."""
        node = current_autograd_node()
        if node is not None and node is not self._outer:
            self._backward_ran = True
            forward = self._forward.get(node._sequence_nr(), Origin(owner))
            return Origin(self._modules[-1] if torch.is_grad_enabled() else forward.path, forward.line, Phase.BACKWARD)
        optimizing, line = self._backward_ran and not torch.is_grad_enabled(), ""
        for frame in _callers():
            file = frame.f_code.co_filename
            if not file.startswith(_INTERNAL):
                line = f"{os.path.basename(file)}:{frame.f_lineno}"
                break
            optimizing = optimizing or file.startswith(_OPTIMIZER)
        if optimizing and len(self._modules) == 1:
            return Origin(owner, line, Phase.OPTIMIZER)
        origin = Origin(self._modules[-1], line, Phase.FORWARD)
        # Autograd numbers its node before the op runs.
        self._forward.setdefault(bindings._autograd._get_sequence_nr() - 1, origin)
        return origin

"""Tells where the op that is being recorded comes from: which module, which line and which phase."""

import contextlib
import os
from collections.abc import Iterator, Mapping

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from shardwright.capture.introspection.callers import Author, author_of, callers, module_of
from shardwright.ir import Origin, Phase, QualifiedName
from shardwright.ir.structure import NO_MODULE
from shardwright.torch_internals import bindings, current_autograd_node

_OPTIMIZER_MODULES = ("torch.optim.", "torch.nn.utils.clip_grad")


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
        def enter(module: torch.nn.Module, _: object) -> None:
            self._modules.append(self._names.get(id(module), self._modules[-1]))

        def leave(*_: object) -> None:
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
        for frame in callers():
            if author_of(module := module_of(frame.f_globals)) > Author.TORCH:
                line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
                break
            optimizing = optimizing or module.startswith(_OPTIMIZER_MODULES)
        if optimizing and len(self._modules) == 1:
            return Origin(owner, line, Phase.OPTIMIZER)
        origin = Origin(self._modules[-1], line, Phase.FORWARD)
        # Autograd numbers its node before the op runs.
        self._forward.setdefault(bindings._autograd._get_sequence_nr() - 1, origin)
        return origin

"""The modes and hooks that surround a call, which apply inside the step as they do in eager code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from shardwright.capture.introspection.callers import Author, author_of

_C: Any = torch._C
_DEVICES = ("cpu", "cuda")
SETTINGS = ("the grad mode", "the default dtype", "inference mode", "autocast on the CPU", "autocast on CUDA")
"""What the entries of `settings` stand for."""


def settings() -> tuple[Any, ...]:
    on_cpu = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    on_gpu = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    return torch.is_grad_enabled(), torch.get_default_dtype(), _C.is_inference_mode_enabled(), on_cpu, on_gpu


def is_intercepted() -> bool:
    """Whether a mode or a hook may be there. It is quick to tell that none is."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks or _C._len_torch_function_stack() or _C._len_torch_dispatch_stack())


class Modes(NamedTuple):
    settings: tuple[Any, ...]
    function_modes: tuple[Any, ...] = ()
    dispatch_modes: tuple[Any, ...] = ()
    saved_tensors_hooks: tuple[Any, ...] = ()

    @staticmethod
    def current() -> Modes:
        """Checkpointing, `save_on_cpu` and tracers change no value, so they are left out."""
        if not is_intercepted():
            return Modes(settings())
        hooks = _C._autograd._top_saved_tensors_default_hooks(True) or ()
        own = all(author_of(getattr(hook, "__module__", None) or "__main__") is Author.TORCH for hook in hooks)
        return Modes(
            settings(),
            tuple(mode for mode in _get_current_function_mode_stack() if not _is_tracer(mode)),
            tuple(mode for mode in _get_current_dispatch_mode_stack() if not _is_tracer(mode)),
            () if own and not any(map(_is_builtin, hooks)) else tuple(hooks),
        )

    @property
    def is_inference(self) -> bool:
        return bool(self.settings[2])

    @property
    def interceptors(self) -> tuple[Any, ...]:
        return self[1:] if any(self[1:]) else ()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inference mode is left out, since it would hide the ops that autograd takes apart."""
        grad_mode, dtype, _, *autocast = self.settings
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(grad_mode))
            for kind, (enabled, narrow) in zip(_DEVICES, autocast, strict=True):
                stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
                stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, narrow)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
            yield

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """The modes are pushed, and not entered: they have been entered already."""
        with contextlib.ExitStack() as stack:
            if self.saved_tensors_hooks:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self.saved_tensors_hooks))
            for mode in self.dispatch_modes:
                _C._push_on_torch_dispatch_stack(mode)
                stack.callback(_C._pop_torch_dispatch_stack, None)
            for mode in self.function_modes:
                _C._push_on_torch_function_stack(mode)
                stack.callback(_C._pop_torch_function_stack)
            yield


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """The user's modes are for the step's ops, and must not see those by which its program is built and run."""
    with contextlib.ExitStack() as stack:
        while _C._len_torch_function_stack():
            stack.callback(_C._push_on_torch_function_stack, _C._pop_torch_function_stack())
        while (modes := _get_current_dispatch_mode_stack()) and not hasattr(modes[-1], "_mode_key"):
            stack.callback(_C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack(None))
        yield


def _is_tracer(mode: Any) -> bool:
    module = type(mode).__module__
    return hasattr(mode, "_mode_key") or module.startswith(("torch.fx.", "torch.utils.checkpoint", "shardwright."))


def _is_builtin(function: Any) -> bool:
    return not hasattr(function, "__code__")

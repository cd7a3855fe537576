"""Runs Python for real, and has the module calls and optimizer steps in it compiled, each as far as it can be."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import LBFGS, Optimizer

from shardwright.capture import is_capturing
from shardwright.capture.introspection import functorch
from shardwright.capture.introspection.callers import Author, is_checkpointed, user_line
from shardwright.capture.introspection.objects import author_of_class
from shardwright.capture.patches.functions import UNSCALES
from shardwright.capture.patches.table import Patch, patched
from shardwright.errors import GraphBreak
from shardwright.frontends.breaks.history import BreakHistory
from shardwright.frontends.deferred.tasks import TaskKind

_POSITIONAL, _STEP = "the arguments", "the step"


class Piece(Protocol):
    def __call__(self, arguments: dict[str, Any]) -> Any:
        """Raises `GraphBreak`, and changes nothing, if the call cannot be captured."""

    def note_break(self, reason: str) -> None: ...


class PieceCall:
    """The function that a piece compiles. It holds no state: the module or the optimizer is among its arguments."""

    def __init__(self, name: str, kind: TaskKind) -> None:
        self.name, self.kind = name, kind
        self.__qualname__ = f"{name}.step" if kind is TaskKind.STEP else name

    def __call__(self, /, **arguments: Any) -> Any:
        if self.kind is TaskKind.STEP:
            return arguments[_STEP]()
        module, positional = arguments.pop(self.name), arguments.pop(_POSITIONAL)
        return module._call_impl(*positional, **arguments)


class _Active(threading.local):
    call_module: Callable[..., Any] | None = None


_active = _Active()


class Pieces:
    """The pieces of one function, or of one prepared loop. They go by name, so they keep no model alive."""

    def __init__(
        self,
        history: BreakHistory,
        compile_: Callable[[PieceCall], Piece],
        adopt: Callable[[str, Module | Optimizer], None] = lambda *_: None,
        fullgraph: bool = False,
    ) -> None:
        """`adopt` is given each module and optimizer before it runs in Python."""
        self.history = history
        self._compile, self._adopt, self._fullgraph = compile_, adopt, fullgraph
        self._pieces: dict[tuple[str, TaskKind], Piece] = {}

    def piece(self, name: str, kind: TaskKind) -> Piece:
        if (name, kind) not in self._pieces:
            self._pieces[name, kind] = self._compile(PieceCall(name, kind))
        return self._pieces[name, kind]

    def attempt(self, piece: Piece, arguments: dict[str, Any]) -> tuple[Any, str | None]:
        """The piece's result, or else the reason why it has to run in Python."""
        try:
            return piece(arguments), None
        except GraphBreak as error:
            if self._fullgraph:
                raise
            piece.note_break(str(error))
            return None, str(error)

    @contextlib.contextmanager
    def compiling_modules(self, named: Iterable[tuple[str, object]], broken: object = None) -> Iterator[None]:
        """Within the block, calls of modules are pieces. That of the `broken` one is known not to be."""
        names, unnamed = {id(thing): (name, thing) for name, thing in named}, Counter[str]()

        def call_module(original: Callable[..., Any], module: Module, /, *args: object, **kwargs: object) -> Any:
            if is_capturing() or module is broken or next(state_in(module), None) is None:
                return original(module, *args, **kwargs)
            if id(module) not in names:
                unnamed[kind := type(module).__name__] += 1
                children = module.named_modules(prefix=f"{kind} {unnamed[kind]}")
                names.update({id(x): (name, x) for name, x in children if id(x) not in names})
            return self._call_module(names[id(module)][0], original, module, args, kwargs)

        outer, _active.call_module = _active.call_module, call_module
        try:
            with patched({} if outer else {Patch.CALL_MODULE: _call_active}):
                yield
        finally:
            _active.call_module = outer

    def _call_module(self, name: str, original: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        """A checkpoint's second pass may come when calls are no longer watched, and has to run what the first did."""
        if name in kwargs or functorch.may_be_transformed() or is_checkpointed():
            self._adopt(name, module)
            return original(module, *args, **kwargs)
        result, reason = self.attempt(self.piece(name, TaskKind.CALL), {name: module, _POSITIONAL: args, **kwargs})
        if reason is None:
            return result
        self._adopt(name, module)
        with self.history.measuring(name, reason):
            return original(module, *args, **kwargs)

    @contextlib.contextmanager
    def compiling_step(self, name: str, optimizer: Optimizer) -> Iterator[None]:
        """Within the block, the optimizer's step is a piece."""
        attributes, plain = vars(optimizer), optimizer.step

        @functools.wraps(getattr(plain, "__func__", plain))
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if is_capturing():
                return plain(*args, **kwargs)
            if len(args) > 1 or kwargs.keys() - {"closure"}:
                return self._step_in_python(name, optimizer, "is given further arguments", plain, *args, **kwargs)
            piece, closure = self.piece(name, TaskKind.STEP), next(iter((*args, *kwargs.values())), None)
            return self.step(name, optimizer, piece, step_arguments(name, optimizer, plain), plain, closure)

        # A scaler would leave its work to a fused kernel.
        changes: dict[str, Any] = {"step": types.MethodType(step, optimizer)}
        changes |= {UNSCALES: False} if getattr(optimizer, UNSCALES, False) else {}
        before = {key: attributes[key] for key in changes if key in attributes}
        attributes.update(changes)
        try:
            yield
        finally:
            for key in changes.keys() - before.keys():
                attributes.pop(key, None)
            attributes.update(before)

    def step(
        self,
        name: str,
        optimizer: Optimizer,
        piece: Piece,
        arguments: dict[str, Any],
        plain: Callable[..., Any],
        closure: Callable[[], Any] | None,
    ) -> Any:
        """Takes a step by the `piece` if it can be captured, and otherwise by the `plain` method."""
        if closure is not None and not _calls_closure_first(optimizer):
            return self._step_in_python(name, optimizer, "is given a closure, which it calls itself", plain, closure)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        result, reason = self.attempt(piece, arguments)
        if reason is not None:
            self._adopt(name, optimizer)
            with self.history.measuring(f"{name}.step", reason):
                result = plain()
        return result if closure is None else loss

    def _step_in_python(
        self, name: str, optimizer: Optimizer, why: str, plain: Callable[..., Any], /, *args: object, **kwargs: object
    ) -> Any:
        reason = f"{user_line()}: this {type(optimizer).__name__} {why}, so its step cannot be compiled."
        if self._fullgraph:
            raise GraphBreak(reason)
        self._adopt(name, optimizer)
        with self.history.measuring(f"{name}.step", reason):
            return plain(*args, **kwargs)


def step_arguments(name: str, optimizer: Optimizer, plain: Callable[..., Any]) -> dict[str, Any]:
    return {name: optimizer, _STEP: plain}


def state_in(thing: Module | Optimizer) -> Iterator[Tensor]:
    if isinstance(thing, Module):
        return itertools.chain(thing.parameters(), thing.buffers())
    groups: Iterable[Mapping[str, Any]] = getattr(thing, "param_groups", ())
    return (parameter for group in groups for parameter in group["params"])


def _call_active(original: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    assert _active.call_module is not None
    return _active.call_module(original, *args, **kwargs)


def _calls_closure_first(optimizer: Optimizer) -> bool:
    """PyTorch's own optimizers call a closure once, after their hooks and before anything else."""
    if author_of_class(type(optimizer)) is not Author.TORCH or isinstance(optimizer, LBFGS):
        return False
    return all(hasattr(hook, "_shardwright_hook") for hook in optimizer._optimizer_step_pre_hooks.values())

"""A compiled function: finds the program for each call, in agreement with the other ranks."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch

from shardwright.capture import Frame, is_capturing
from shardwright.cluster import join
from shardwright.compile import inputs
from shardwright.compile.arguments import Arguments
from shardwright.compile.compiler import MOST_PROGRAMS, Compiler
from shardwright.compile.entry import Entry
from shardwright.compile.lowered import Lowered
from shardwright.compile.options import KernelOptions
from shardwright.compile.planning import Planning
from shardwright.errors import Error
from shardwright.runtime import ranks

P = ParamSpec("P")
R = TypeVar("R")


class Function(Generic[P, R]):
    def __init__(
        self,
        function: Callable[P, R],
        static: Sequence[str],
        planning: Planning | None,
        device: torch.device | None,
        options: KernelOptions,
    ) -> None:
        if not callable(function):
            raise Error(f"Only a function can be compiled, not {function!r}. Give options by keyword.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._static, self._arguments = function, static, Arguments(function)
        name = getattr(function, "__qualname__", type(function).__name__)
        for argument in (argument for argument in static if not self._arguments.accepts(argument)):
            raise Error(f"static_argnames has {argument!r}, but {name} has no such argument.")
        self._compiler = Compiler(name, self._arguments.invoke, planning, device, options)
        self._entries: list[Entry] = []
        self._lock = threading.RLock()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_capturing() or os.environ.get("SHARDWRIGHT_DISABLE", "0") not in ("", "0"):
            return self._function(*args, **kwargs)
        parallel = self._compiler.planning is not None
        if parallel:
            join()
        with self._lock:
            return cast(
                R, (self._call_together if parallel and ranks.world()[1] > 1 else self._call_alone)(args, kwargs)
            )

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Lowered:
        """Captures and plans the steady step, without running or changing anything.

        With no `cluster` it measures the ranks, so all of them have to call it.
        """
        with self._lock:
            return self._compiler.lower(self._frame(args, kwargs))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        method = functools.update_wrapper(functools.partial(self, instance), self._function)
        vars(method).update(lower=functools.partial(self.lower, instance))
        return method

    def _frame(self, args: Any, kwargs: Any) -> Frame:
        return Frame(self._function, self._arguments.by_name(args, kwargs), self._static)

    def _find(self, frame: Frame) -> tuple[Entry | None, Any]:
        """The program that serves this call, and the host numbers for it."""
        for entry in reversed(self._entries):
            if entry.captured.key == frame.key and entry.accepts(frame):
                numbers = entry.captured.tape.replay(frame.host_inputs())
                if numbers is not None:
                    entry.check(frame)
                    return entry, numbers
        return None, None

    def _remember(self, entry: Entry) -> None:
        entry.number = self._entries[-1].number + 1 if self._entries else 0
        self._entries = [*self._entries, entry][-MOST_PROGRAMS:]

    def _call_alone(self, args: Any, kwargs: Any) -> Any:
        frame = self._frame(args, kwargs)
        entry, numbers = self._find(frame)
        if entry is None:
            self._remember(entry := self._compiler.alone(frame))
            entry.check(frame)
            numbers = entry.captured.tape.replay(frame.host_inputs())
        return entry.run(frame, numbers, _draw_seed() if entry.captured.random else 0)

    def _call_together(self, args: Any, kwargs: Any) -> Any:
        """One exchange decides for all ranks whether to run, to compile first or to raise."""
        seed, compiled = None, False
        while True:
            frame, entry, numbers, mark, failure = None, None, None, 0, None
            try:
                frame = self._frame(args, kwargs)
                mark = inputs.digest(frame)
                entry, numbers = self._find(frame)
                if entry is None and compiled:
                    raise Error(f"What {self._compiler.name} can see changes between calls even when nothing runs.")
                if entry is not None and entry.captured.random and seed is None:
                    seed = _draw_seed()
            except Exception as error:
                failure = error
            answers = ranks.roll_call(self._compiler.name, [mark, entry.number if entry else -1, seed or 0], failure)
            assert frame is not None
            if any(answer[0] != mark for answer in answers):
                raise inputs.difference(frame)
            if entry is not None and all(answer[1] == entry.number for answer in answers):
                return entry.run(frame, cast(Any, numbers), answers[0][2])
            self._remember(self._compiler.together(frame))
            compiled = True


def _draw_seed() -> int:
    """A step's one draw from PyTorch's generator, which is how `torch.manual_seed` decides its randomness."""
    return int(torch.randint(1 << 62, (), device="cpu"))

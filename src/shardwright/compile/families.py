"""Joins a compiled function to its transformed programs, which always run in one process."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch

from shardwright.capture import Captured, Frame, levels
from shardwright.capture.modes import is_intercepted, without_modes
from shardwright.capture.trace import Invoke
from shardwright.compile.admission import Admission
from shardwright.compile.compiler import MOST_PROGRAMS, Compiler
from shardwright.errors import Error
from shardwright.transform import Family, Run

_AS_THEY_ARE = contextlib.nullcontext()


class Families:
    def __init__(self, compiler: Compiler, invoke: Invoke, lock: threading.RLock) -> None:
        """The `lock` guards the arena, which a backward pass shares with the function's calls."""
        self._compiler, self._invoke, self._lock = compiler, invoke, lock
        self._known: dict[Captured, tuple[Family, Admission]] = {}

    def of(self, captured: Captured, frame: Frame) -> Family:
        if captured not in self._known:
            family = Family(captured, frame, self._invoke, self._build)
            self._known[captured] = family, Admission(captured.program, (), False)
            if len(self._known) > MOST_PROGRAMS:
                del self._known[next(iter(self._known))]
        return self._known[captured][0]

    def transformed(self, frame: Frame) -> Family:
        """For a call under a transformation. The plain function is captured, but not built."""
        captured = self._compiler.capture(frame)
        refusal = "assigns to a tensor's .data" if captured.rebound else captured.graph.refusal
        if refusal is not None:
            raise Error(f"{self._compiler.name} cannot be transformed from outside, since it {refusal}.")
        family = self.of(captured, frame)
        self._known[captured][1].check([levels.bare(frame.tensors[position]) for position in captured.tensors])
        return family

    def _build(self, captured: Captured) -> Run:
        with self._lock, levels.untransformed():
            entry = self._compiler.here(captured)

        def run(given: list[torch.Tensor], numbers: Sequence[Any], seed: int) -> list[torch.Tensor]:
            entry.admission.check(given)
            with (
                self._lock,
                without_modes() if is_intercepted() else _AS_THEY_ARE,
                torch._C.DisableTorchFunctionSubclass(),
            ):
                return entry.compute(given, numbers, seed)

        return run

"""The captures of one function: finds one that serves a call, or makes one, with symbolic sizes where they vary."""

import warnings
from collections import Counter

import torch

from shardwright.capture import Captured, Frame, capture
from shardwright.capture.dynamic.dimensions import STATIC, Dynamic, ShapeHistory, SymbolicDims
from shardwright.capture.guards.policies import HeuristicPolicy
from shardwright.capture.recompiles import recompile_reason
from shardwright.capture.tracer import Invoke
from shardwright.cluster.group import current_device
from shardwright.errors import GraphBreak
from shardwright.frontends.progress import announce

MOST_PROGRAMS = 64
_WARN_AT = (8, MOST_PROGRAMS)
"""The numbers of captures with one cause at which the user is warned."""


class Captures:
    def __init__(self, name: str, invoke: Invoke, dynamic: Dynamic, has_symbolic_backward: bool = False) -> None:
        self._name, self._invoke, self._has_symbolic_backward = name, invoke, has_symbolic_backward
        self.shapes = ShapeHistory(dynamic)
        self._known: list[Captured] = []
        self._traced_on: torch.device | None = None
        self.heuristic: HeuristicPolicy | None = None
        self.broken_by: str | None = None
        """Why the latest call that ran in Python did."""
        self._misses = 0
        self._causes: Counter[str] = Counter()

    def of(self, frame: Frame, device: torch.device | None, warns: bool, is_static: bool = False) -> Captured:
        """Leaves the frame following the capture's spec. The step is traced as if it ran on `device`."""
        if device != self._traced_on:
            self._known, self._traced_on = [], device
        for _ in frame.following(captured.spec for captured in self._known):
            for captured in self._known:
                if captured.is_for(frame) and captured.flatten(frame) and self._suits(captured, frame, is_static):
                    return captured
        if self.broken_by is not None:
            self._misses += 1
            if self._misses & (self._misses - 1):
                raise GraphBreak(self.broken_by)
        announce("capturing")
        with current_device(device):
            if device is not None and device.type == "cuda":
                # On an old card, the first such question makes a tensor. If `torch.autocast` asked it, that tensor
                # would be in this rank's program alone.
                torch.cuda.is_bf16_supported()
            captured = self._capture(frame, device, is_static, warns)
        if self._known:
            self._note_cause(frame, warns)
        self._known = [captured, *filter(None, [captured.steady]), *self._known][:MOST_PROGRAMS]
        return captured

    def note_break(self, reason: str) -> None:
        """A call runs in Python. Of those that no capture serves, only the 2nd, 4th, 8th and so on are tried again."""
        self.broken_by, self._misses = reason, max(self._misses, 1)

    def _suits(self, captured: Captured, frame: Frame, is_static: bool) -> bool:
        """One that was made with fixed sizes does not keep them from becoming symbolic."""
        if is_static or self.shapes.has_given_up:
            return captured.sizes is None
        return captured.tried_symbolic or not self.shapes.symbolic_dims(frame).symbols

    def _capture(self, frame: Frame, device: torch.device | None, is_static: bool, warns: bool) -> Captured:
        self.heuristic = heuristic = self.heuristic or HeuristicPolicy(frame.function)

        def with_dims(dims: SymbolicDims) -> Captured:
            return capture(frame, self._invoke, heuristic, device, dims=dims)

        if is_static or self.shapes.has_given_up:
            return with_dims(STATIC)
        frame.follow(heuristic)
        if not (dims := self.shapes.symbolic_dims(frame)).symbols:
            return with_dims(STATIC)
        try:
            captured = with_dims(dims)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        else:
            has_graph = captured.graph.refusal is None and any(captured.graph.reaches)
            if self._has_symbolic_backward or not (captured.sizes and has_graph):
                return captured
            self.shapes.has_given_up = True  # A backward pass from outside is captured for fixed sizes.
            return with_dims(STATIC)
        captured = with_dims(STATIC)  # If the fault is the step's own, this raises it.
        self.fix_sizes(problem, warns)
        return captured

    def fix_sizes(self, problem: str, warns: bool) -> None:
        """From now on, each shape gets a program of its own."""
        self.shapes.has_given_up = True
        if warns:
            message = f"{self._name} is compiled anew for each shape, since it fails with symbolic sizes. {problem}"
            warnings.warn(message, stacklevel=1)

    def _note_cause(self, frame: Frame, warns: bool) -> None:
        change = recompile_reason(self._known, frame)
        self._causes[change.what] += 1
        if (count := self._causes[change.what]) in _WARN_AT and warns:
            warnings.warn(
                f"{self._name} has been compiled again {count} times because of {change.what}, which now "
                f"{change.how}. {change.advice} A function keeps its {MOST_PROGRAMS} latest programs.",
                stacklevel=1,
            )

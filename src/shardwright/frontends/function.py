"""A compiled function: finds the program for each call, in agreement with the other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch

from shardwright import transform
from shardwright.capture import Captured, Frame, is_capturing
from shardwright.capture.guards.frame import FastPath, fast_path_for
from shardwright.capture.introspection import functorch
from shardwright.capture.introspection.modes import Modes, is_intercepted, without_modes
from shardwright.capture.tracer import Invoke
from shardwright.cluster import join
from shardwright.cluster.group import WORLD
from shardwright.errors import Error
from shardwright.frontends import agreement
from shardwright.frontends.batch.joining import SAME_BATCH, Batch, BatchJoiner, BatchOptions
from shardwright.frontends.binding import ArgumentBinder
from shardwright.frontends.compiler import MOST_PROGRAMS, Compiler
from shardwright.frontends.entry import CacheEntry, Match
from shardwright.frontends.lowered import Lowered
from shardwright.frontends.options import KernelOptions
from shardwright.frontends.planning import Planning
from shardwright.frontends.speeds import SpeedMonitor, slowed
from shardwright.ops.checks import AssumptionFailed
from shardwright.plan import Plan
from shardwright.profiling.chrome_trace import ChromeTrace
from shardwright.profiling.timer import StepTimer
from shardwright.runtime.input_checks import InputChecks
from shardwright.torch_internals import DisableTorchFunctionSubclass, bindings, in_torch_func
from shardwright.transform import Run, TransformCache

P = ParamSpec("P")
R = TypeVar("R")
_AS_THEY_ARE = contextlib.nullcontext()


@dataclasses.dataclass
class _Attempt:
    """What a call keeps when a branch goes the unusual way, and it starts again."""

    failed_assumptions: tuple[int, ...] = ()
    seed: Any = None
    modes: Modes | None = None

    def seed_for(self, captured: Captured | None) -> Any:
        """None if the program draws nothing."""
        if captured is None or not captured.random:
            return None
        if self.seed is None:
            self.seed = transform.draw_seed()
        return self.seed


class CompiledFunction(Generic[P, R]):
    def __init__(
        self,
        function: Callable[P, R],
        static: Sequence[str],
        planning: Planning | None,
        device: torch.device | None,
        options: KernelOptions,
        batch: BatchOptions = SAME_BATCH,
    ) -> None:
        if not callable(function):
            raise Error(f"Only a function can be compiled, not {function!r}. Give options by keyword.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._static, self._arguments = function, static, ArgumentBinder(function)
        name = getattr(function, "__qualname__", type(function).__name__)
        for argument in (argument for argument in static if not self._arguments.accepts(argument)):
            raise Error(f"static_argnames has {argument!r}, but {name} has no such argument.")
        self._batches = BatchJoiner(batch, name, static, self._arguments.accepts)
        self._compiler = Compiler(name, self._batches.on_copies(self._arguments.invoke), planning, device, options)
        self._entries: list[CacheEntry] = []
        self._lock = threading.RLock()
        self._families = _TransformCaches(self._compiler, self._arguments.invoke, self._lock)
        self._batch, self._speeds = batch.mode, SpeedMonitor(name)
        self._latest: CacheEntry | None = None
        self._previous: CacheEntry | None = None
        self._shortcut: FastPath | None = None
        """To the frames that the previous call's program serves."""
        self._recording: ChromeTrace | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_capturing() or _is_disabled():
            return self._function(*args, **kwargs)
        with self._lock:
            if (shortcut := self._shortcut) and (known := shortcut.inputs_of(self._arguments.by_name(args, kwargs))):
                entry: Any = self._previous
                numbers = entry.captured.tape.replay(known.numbers)
                if numbers is not None and not (self._recording or functorch.is_transformed(known.tensors)):
                    return entry.evaluate(known, numbers)  # type: ignore[no-any-return]
            attempt = _Attempt(modes=Modes.current())
            with without_modes() if is_intercepted() else _AS_THEY_ARE:
                call = self._call_together if self._joins_others() else self._call_alone
                while True:
                    try:
                        return cast(R, call(args, kwargs, attempt))
                    except AssumptionFailed as surprise:
                        attempt.failed_assumptions += (surprise.branch,)

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Lowered:
        """Captures and plans the steady step, without running or changing anything.

        All ranks have to call it if it has no `cluster`, since it measures them, or if `batch` is not "same".
        """
        modes = Modes.current()
        with self._lock, without_modes():
            collects = self._batch != "same" and self._joins_others()
            arguments = (
                self._whole(args, kwargs, None, modes).arguments if collects else self._arguments.by_name(args, kwargs)
            )
            return self._compiler.lower(self._frame(arguments, _Attempt(modes=modes)))

    def rebalance(self) -> Plan | None:
        """Plans again, by the speeds that the ranks showed in the last steps. Call it on all ranks.

        The next step moves the state. Returns the new plan, or None where there are no other ranks.
        """
        planning = self._compiler.planning
        if planning is None or _is_disabled() or not self._joins_others():
            return None
        with self._lock:
            name = self._compiler.name
            WORLD.handshake(f"{name}.rebalance", [])
            if self._latest is None or self._latest.target.plan is None:
                raise Error(f"rebalance() goes by the steps that have run, and {name} has run none since its plan.")
            cluster = slowed(self._latest.target.plan.cluster, self._speeds.slowdowns())
            plan = planning.start_over(name, self._latest.captured, cluster)
            self._entries, self._latest, self._speeds = [], None, SpeedMonitor(name)
            return plan

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes the calls made inside the block as a Chrome trace, beside the plan's prediction. Use on all ranks."""
        recording = self._recording = ChromeTrace(WORLD)
        try:
            yield
        finally:
            self._recording = None
        recording.write(Path(path))

    def _joins_others(self) -> bool:
        if self._compiler.planning is None:
            return False
        join()
        return WORLD.size > 1

    def _whole(self, args: Any, kwargs: Any, batch: Batch | None = None, modes: Modes | None = None) -> Batch:
        batch = batch or self._batches.of(self._arguments.by_name(args, kwargs))
        return self._batches.settled(
            batch, lambda named: self._frame(named, _Attempt(modes=modes)), self._compiler.capture
        )

    def _frame(self, arguments: dict[str, Any], attempt: _Attempt) -> Frame:
        spec = self._previous.captured.spec if self._previous else None
        return Frame(self._function, arguments, self._static, attempt.failed_assumptions, spec, attempt.modes)

    def _find(self, frame: Frame) -> Match | None:
        """Leaves the frame following the script of the program that it finds."""
        entries = self._entries[::-1]
        for _ in frame.following(entry.captured.spec for entry in entries):
            for entry in entries:
                if entry.captured.is_for(frame) and (match := entry.match(frame)):
                    return match
        return None

    def _remember(self, entry: CacheEntry) -> None:
        entry.number = self._entries[-1].number + 1 if self._entries else 0
        self._entries = [*self._entries, entry][-MOST_PROGRAMS:]

    def _call_alone(self, args: Any, kwargs: Any, attempt: _Attempt) -> Any:
        frame = self._frame(self._arguments.by_name(args, kwargs), attempt)
        if functorch.may_be_transformed():
            self._compiler.capture(frame)  # Only that tells which tensors to look at.
        if functorch.is_transformed(frame.tensors):
            family = self._families.transformed(frame)
            return transform.call(family, frame, attempt.seed_for(family.original.captured))
        match = self._serve(frame)
        entry = match.entry
        stopwatch = self._recording.timer(entry.traced) if self._recording else None
        return self._run(match, attempt.seed_for(entry.captured), stopwatch, entry.refusal)

    def _serve(self, frame: Frame) -> Match:
        """Compiles, if no program serves the call. A pure one that serves twice in a row gets the shortcut."""
        match = self._find(frame)
        if match is None:
            self._remember(entry := self._compiler.alone(frame))
            match = cast(Match, entry.match(frame))
        repeated, self._previous = match.entry is self._previous, match.entry
        qualifies = repeated and match.entry.is_pure and self._compiler.planning is None
        self._shortcut = fast_path_for(frame) if qualifies else None
        return match

    def _run(self, match: Match, seed: Any, stopwatch: StepTimer | None, refusal: str | None) -> Any:
        if match.entry.captured.has_subclasses and bindings._is_torch_function_enabled():
            with DisableTorchFunctionSubclass():  # The program has what their overrides do.
                return self._run(match, seed, stopwatch, refusal)
        entry, frame, _, _ = match
        if refusal or not entry.has_graph or torch.is_inference_mode_enabled():
            return entry.run(match, seed or 0, stopwatch, refusal)
        family, run = self._families.of(entry.captured, frame), functools.partial(entry.compute, stopwatch=stopwatch)
        return transform.call(family, frame, seed, run, adapts=entry.target.plan is None and stopwatch is None)

    def _call_together(self, args: Any, kwargs: Any, attempt: _Attempt) -> Any:
        """One exchange decides for all ranks whether to run, to compile first or to raise."""
        seed, captured, compiled = None, False, False
        batch = None if self._batch == "same" else self._batches.of(self._arguments.by_name(args, kwargs))
        while True:
            frame, entry, match, mark, failure = None, None, None, 0, None
            try:
                frame = self._frame(batch.arguments if batch else self._arguments.by_name(args, kwargs), attempt)
                match = None if in_torch_func() else self._find(frame)
                if match is None and captured:
                    self._compiler.capture(frame)
                if functorch.is_transformed(frame.tensors):
                    raise Error(
                        f"{self._compiler.name} is split over the ranks, so it cannot be transformed from outside. "
                        "Transform the plain function, and give the result to sw.parallelize."
                    )
                mark = agreement.digest(frame)
                entry = match.entry if match else None
                if entry is None and compiled:
                    raise Error(f"What {self._compiler.name} can see changes between calls even when nothing runs.")
                seed = attempt.seed_for(entry.captured if entry else None)
            except Exception as error:
                failure = error
            answers = WORLD.handshake(self._compiler.name, [mark, entry.number if entry else -1, seed or 0], failure)
            assert frame is not None
            if match is not None and entry is not None and all(row[:2] == [mark, entry.number] for row in answers):
                break
            if batch and not batch.settled:
                WORLD.compare_devices(self._compiler.device_for(frame))
                batch = self._whole(args, kwargs, batch, attempt.modes)
                continue
            if not captured:
                self._compiler.agree_on_capture(frame)
                captured = True
                continue
            if any(answer[0] != mark for answer in answers):
                raise agreement.difference(frame)
            self._remember(self._compiler.together(frame))
            compiled = True
        recording, self._previous = self._recording, entry
        stopwatch = recording.timer(entry.traced) if recording else StepTimer(entry.target.device, entry.stretches)
        refusal = entry.refusal or (f"takes batch={self._batch!r}" if batch else None)
        result = self._run(match, answers[0][2] if entry.captured.random else None, stopwatch, refusal)
        if batch:
            batch.pass_back(match, result)
        if not attempt.failed_assumptions and (self._latest is None or entry.trains or not self._latest.trains):
            self._latest = entry
        self._speeds.note(entry, stopwatch)
        return result


def _is_disabled() -> bool:
    return os.environ.get("SHARDWRIGHT_DISABLE", "0") not in ("", "0")


class _TransformCaches:
    def __init__(self, compiler: Compiler, invoke: Invoke, lock: threading.RLock) -> None:
        """The `lock` guards the arena, which a backward pass shares with the function's calls."""
        self._compiler, self._invoke, self._lock = compiler, invoke, lock
        self._known: dict[Captured, tuple[TransformCache, InputChecks]] = {}

    def of(self, captured: Captured, frame: Frame) -> TransformCache:
        if captured not in self._known:
            family = TransformCache(captured, frame, self._invoke, self._build)
            self._known[captured] = family, InputChecks(captured.program, (), False)
            if len(self._known) > MOST_PROGRAMS:
                del self._known[next(iter(self._known))]
        return self._known[captured][0]

    def transformed(self, frame: Frame) -> TransformCache:
        """For a call under a transformation. The plain function is captured, but not built."""
        captured = self._compiler.capture(frame)
        refusal = "assigns to a tensor's .data" if captured.rebound else captured.graph.refusal
        if refusal is not None:
            raise Error(f"{self._compiler.name} cannot be transformed from outside, since it {refusal}.")
        family = self.of(captured, frame)
        self._known[captured][1].check([functorch.unwrap_all(frame.tensors[position]) for position in captured.tensors])
        return family

    def _build(self, captured: Captured) -> Run:
        with self._lock, functorch.untransformed():
            entry = self._compiler.here(captured)

        def run(given: list[torch.Tensor], numbers: Sequence[Any], seed: int) -> list[torch.Tensor]:
            entry.admission.check(given)
            with (
                self._lock,
                without_modes() if is_intercepted() else _AS_THEY_ARE,
                DisableTorchFunctionSubclass(),
            ):
                return entry.compute(given, numbers, seed)

        return run

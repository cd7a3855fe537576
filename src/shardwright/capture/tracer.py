"""The tracer: runs a function once on fake tensors, in place of its real state, and puts everything back afterwards."""

import contextlib
import copy
import dataclasses
import gc
import inspect
import re
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from shardwright.capture.builder import CapturedBuilder
from shardwright.capture.captured import Captured
from shardwright.capture.dispatch.dispatch_mode import DispatchTracer
from shardwright.capture.dispatch.function_mode import FunctionTracer
from shardwright.capture.dispatch.origins import Origins
from shardwright.capture.dispatch.value_dependent import ValueDependentOps
from shardwright.capture.dynamic.counts import CountNotes
from shardwright.capture.dynamic.dimensions import STATIC, SymbolicDims
from shardwright.capture.dynamic.host_scalars import Symbol, Tape, symbol_of
from shardwright.capture.dynamic.size_env import Solutions
from shardwright.capture.fakification import FakeState, RetraceContext
from shardwright.capture.guards.access_log import Mutation, scope_id
from shardwright.capture.guards.frame import Frame
from shardwright.capture.guards.policies import GuardSpec, HeuristicPolicy, LogPolicy
from shardwright.capture.guards.recorder import AbortTrace
from shardwright.capture.guards.sizes import SizeGuards
from shardwright.capture.introspection.callers import Author, author_of, module_of
from shardwright.capture.introspection.functorch import untransformed
from shardwright.capture.introspection.modes import SETTINGS, Modes, settings, without_modes
from shardwright.capture.introspection.objects import (
    all_caches,
    clear_fake_caches,
    is_infrastructure,
    keeping_weight_lists,
)
from shardwright.capture.introspection.scopes import GradientScope
from shardwright.capture.introspection.sources import Key, Provenance, Role, qualified_name
from shardwright.capture.introspection.tensors import REAL_ID
from shardwright.capture.patches.functions import STATELESS_PATCHES, traceable_optimizers, traceable_scalers
from shardwright.capture.patches.kernels import overridden_kernels
from shardwright.capture.patches.table import patched
from shardwright.capture.reconstruction import varies
from shardwright.errors import Error, GraphBreak
from shardwright.ir import QualifiedName
from shardwright.ir.passes import infrequent_gc
from shardwright.ir.sizes import deciding, is_symbolic
from shardwright.torch_internals import DisableTorchFunction

Invoke = Callable[[dict[str, Any]], Any]
"""Calls the function on arguments that are given by name."""

_ONE_AT_A_TIME = threading.Lock()
"""Capture changes things that all threads share: PyTorch's dispatcher, its module hooks and its generator."""
_thread = threading.local()


def is_capturing() -> bool:
    return getattr(_thread, "capturing", False)


def read_structure(arguments: dict[str, Any]) -> None:
    """Guards the structure of the arguments, for an `Invoke` that gives the function copies of their containers."""
    _thread.observer.tracer.untraced(_thread.observer.read_structure, arguments)


@contextlib.contextmanager
def _capturing(modes: Modes) -> Iterator[None]:
    with _ONE_AT_A_TIME, without_modes(), overridden_kernels(), torch.inference_mode(False), modes.applied():
        _thread.capturing = True
        try:
            # Autograd would differentiate CUDA tensors on a thread of its own, out of sight of the caller's stack.
            with torch.autograd.set_multithreading_enabled(False), untransformed():
                yield
        finally:
            _thread.capturing, _thread.observer = False, None


@dataclasses.dataclass(frozen=True)
class _TraceOptions:
    invoke: Invoke
    heuristic: HeuristicPolicy
    device: torch.device | None
    all_arguments: bool
    retrace: RetraceContext | None
    dims: SymbolicDims
    made: list[tuple[weakref.ref[torch.Tensor], str]] = dataclasses.field(default_factory=list)
    solutions: Solutions = dataclasses.field(default_factory=dict)
    notes: tuple[CountNotes, CountNotes] = dataclasses.field(default_factory=lambda: (CountNotes(), CountNotes()))
    """For the call itself, and for the steady one after it."""


@infrequent_gc()
def capture(
    frame: Frame,
    invoke: Invoke,
    heuristic: HeuristicPolicy | None = None,
    device: torch.device | None = None,
    all_arguments: bool = False,
    retrace: RetraceContext | None = None,
    dims: SymbolicDims = STATIC,
) -> Captured:
    """Captures a call. Nothing real is changed, whether this returns or raises.

    Afterwards the frame follows the capture's spec. The step is traced as if its tensors were on `device`. With
    `all_arguments`, those that it never reads become inputs too.
    """
    options = _TraceOptions(invoke, heuristic or HeuristicPolicy(frame.function), device, all_arguments, retrace, dims)
    try:
        with _capturing(frame.modes):
            captured = _until_complete(frame, options)
    finally:
        options.heuristic.forget_objects()
    if captured.steady is not None:
        captured.steady.spec.cache = None  # It holds the fakes of the state that the first step creates.
    # Each way to let go of fakes takes longer than the one before.
    searches = (lambda: clear_fake_caches(all_caches()), gc.collect)  # They pass over frozen objects.
    for release in (lambda: gc.collect(0), *searches, gc.unfreeze, *searches):
        if any(reference() is not None for reference, _ in options.made):
            release()
    leaked = next((line for reference, line in options.made if reference() is not None), None)
    if leaked is not None:
        raise GraphBreak(
            f"{leaked}: a tensor made here outlives the call of {describe_function(frame)}, somewhere that "
            "later calls would "
            "not update (a hook's list, a cache, a logger). Return it instead."
        )
    return captured


def _until_complete(frame: Frame, options: _TraceOptions) -> Captured:
    """A trace that meets a real tensor restarts, with a fake for that one too. So does one that equates two sizes."""
    while True:
        if options.retrace is None:
            frame.follow(options.heuristic)
        try:
            return _Trace(frame, options).run()
        except AbortTrace as abort:
            error = abort.error
        if error is not None:
            raise error


def describe_function(frame: Frame) -> str:
    code = getattr(inspect.unwrap(frame.function), "__code__", None)
    name = getattr(frame.function, "__qualname__", type(frame.function).__name__)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else name


def module_names(frame: Frame) -> dict[int, QualifiedName]:
    """By the module's `id`."""
    paths = {id(scope.container): path for scope, path, _ in frame.walked}
    return {id(x): qualified_name(paths[id(vars(x))]) for x in frame.objects if isinstance(x, torch.nn.Module)}


class _Trace:
    def __init__(self, frame: Frame, options: _TraceOptions, repeated: bool = False) -> None:
        self.frame, self.options, self.repeated, self.title = frame, options, repeated, describe_function(frame)
        origins = Origins(options.retrace.module_names if options.retrace else module_names(frame))
        self.recorder = DispatchTracer(Tape(frame.host_inputs()), origins, frame.failed_assumptions, options.device)
        self.recorder.made = [] if repeated else options.made
        with DisableTorchFunction():
            self.fake_state = FakeState(
                frame,
                self.recorder,
                options.heuristic,
                options.retrace,
                options.dims,
                options.solutions,
                options.notes[repeated],
            )
        self.function_tracer = FunctionTracer(
            ValueDependentOps(self.recorder.memory, self.fake_state.sizes), self.fake_state.reads, self.fake_state.text
        )

    def run(self) -> Captured:
        with deciding(self.fake_state.sizes), contextlib.closing(self.fake_state.sizes):
            return self._run()

    def _run(self) -> Captured:
        fake_state, log = self.fake_state, self.fake_state.log
        gradients = [log.record(GradientScope(fake)) for fake in fake_state.fakes]
        for record in gradients:
            record.whole = True
            log.transient.add(id(record.scope.container))
        with fake_state.substitution:
            for scope, _, region in self.frame.scopes:  # Before capture's own hooks and settings are there.
                if scope.names is None or region is not Provenance.AMBIENT:
                    log.record(scope)
            changes: list[Mutation] = []
            try:
                try:
                    result = self._invoke()
                    with DisableTorchFunction():
                        after = self._frame_after()
                finally:
                    changes = list(log.changes())
                    clear_fake_caches(fake_state.observer.caches.values())
                self._note_results(result, changes)
            finally:
                for change in reversed(changes):
                    change.revert()
            spec, symbols = self._guard_spec(changes)
        if self.options.retrace is None:
            self.frame.follow(spec)
            self._match_host_tensors()
        key = (Frame(len, {}, policy=spec, modes=Modes(())) if self.options.retrace else self.frame).key
        if not key[1][-1]:
            raise Error(f"What {self.title} reads is changing while it is captured, perhaps in another thread.")
        builder = CapturedBuilder(self.frame, fake_state, self.function_tracer, self.title, self.repeated)
        with DisableTorchFunction():
            captured = builder.captured(key, spec, symbols, after, result, changes)
        captured = dataclasses.replace(
            captured, sizes=self._size_guards(key, builder.fakes), tried_symbolic=bool(self.options.dims.symbols)
        )
        if not builder.creates_state or self.repeated or self.frame.failed_assumptions:
            return captured
        return dataclasses.replace(captured, steady=self._steady(builder.lasting(changes)))

    def _size_guards(self, key: Key, fakes: Sequence[torch.Tensor]) -> SizeGuards | None:
        """None if the step has turned out to depend on every size."""
        frame, known, env = self.frame, self.fake_state.layouts, self.fake_state.sizes
        layouts = {at: known[id(fake)] for at, fake in enumerate(fakes) if id(fake) in known}
        if not any(is_symbolic(*map(env.solved, layout.shape)) for layout in layouts.values()):
            env.fix([stride for layout in layouts.values() for stride in map(env.solved, layout.strides)])
            return None
        bounds = env.bounds(self.options.dims.bounded_symbols())
        return SizeGuards(key, layouts, map(frame.layout_entries.__getitem__, layouts), env.guards, bounds)

    def _match_host_tensors(self) -> None:
        """Restarts if the trace took a tensor for a host scalar and the guards do not, or the other way round."""
        for tensor, role in zip(self.frame.tensors, self.frame.roles, strict=True):
            fake = self.fake_state.proxies[id(tensor)]
            if (role is Role.HOST) != (id(fake) in self.fake_state.symbols):
                self.options.heuristic.roles[vars(fake)[REAL_ID]] = role
                if self.options.heuristic.tries(fake):
                    raise AbortTrace(None)

    def _invoke(self) -> Any:
        frame, recorder, observer = self.frame, self.recorder, self.fake_state.observer
        recorder.untraced, _thread.observer = observer.tracer.untraced, observer
        for scaler in (thing for thing in frame.objects if isinstance(thing, GradScaler)):
            observer.know(scaler)
            observer.use(observer.attribute(scaler, "_per_optimizer_states").value)
        with (
            _explained(self.title, self.fake_state),
            self.fake_state.with_placeholders(),
            self.fake_state.generators.isolated(self.title),
            traceable_optimizers(frame.optimizers),
            traceable_scalers(frame.objects, self.title),
            patched(STATELESS_PATCHES),
            keeping_weight_lists(frame.objects),
            self.fake_state.observed(),
        ):
            observer.call(frame.function, [frame.arguments], unpacked=True)
            if self.options.all_arguments:
                observer.use(frame.arguments)
            before = settings()
            with (
                recorder.origins.watching(),
                recorder.fake_mode,
                recorder,
                self.function_tracer.active(),
                frame.modes.intercepting(),
                observer.active(),
            ):
                result = self.options.invoke(frame.arguments)
            torch.clear_autocast_cache()
        for name in (name for name, old, new in zip(SETTINGS, before, settings(), strict=True) if old != new):
            raise GraphBreak(f"{self.title} leaves {name} changed. Set it outside, or only within a `with` block.")
        self.fake_state.check(self.title)
        return result

    def _frame_after(self) -> Frame:
        """This frame tells what the new tensors are: buffers, gradients, optimizer state or just data."""
        if self.options.retrace is not None:
            return self.frame
        self.options.heuristic.learn(self.fake_state.log)
        heuristic = copy.copy(self.options.heuristic)
        heuristic.accumulates = False
        after = self.frame.again(heuristic)
        return self.frame.again(heuristic) if self._copy_data_kept_as_state(after) else after

    def _copy_data_kept_as_state(self, after: Frame) -> bool:
        """Copies the caller's tensors that the step keeps as state, since state gets sharded and overwritten."""
        data = {id(x) for x, role in zip(self.fake_state.fakes, self.frame.roles, strict=True) if role is Role.DATA}
        data |= {id(x) for x, role in zip(after.tensors, after.roles, strict=True) if role is Role.DATA}
        homes = [
            scope for scope, _, region in after.walked if region in (Provenance.BUFFERS, Provenance.OPTIMIZER_STATE)
        ]
        homes += [GradientScope(x) for x, role in zip(after.tensors, after.roles, strict=True) if role is Role.STATE]
        log, copied = self.fake_state.log, False
        for scope in homes:
            record, new = log.records.get(scope_id(scope)), scope.read()
            if record is None and id(scope.container) in self.fake_state.observer.known:
                continue
            for key, value in new.items():
                if id(value) in data and (record is None or record.before.get(key) is not value):
                    with self.recorder.fake_mode, self.recorder:
                        new[key], copied = value.detach().clone(), True
                    scope.write(new)
        return copied

    def _note_results(self, result: object, changes: Sequence[Mutation]) -> None:
        """Guards what the function returns or stores, even if no instruction looked at it."""
        observer, heuristic = self.fake_state.observer, self.options.heuristic
        guessed = {scope_id(scope): scope.names for scope, _, _ in self.frame.walked}
        for scope, old, new, _ in changes:
            observer.use(new)
            # A counter that the heuristic has missed may serve as an input.
            names, counters = guessed.get(scope_id(scope), ()), [k for k, x in old.items() if type(x) in (int, float)]
            missed = names is not None and not {*counters} <= {*names}
            real = self.options.retrace is None and id(scope.container) not in self.fake_state.log.transient
            if missed and real and heuristic.tries(scope.container):
                raise AbortTrace(None)
        observer.use(result)
        observer.use([effect.arguments for effect in self.fake_state.effects.recorded])
        self.fake_state.log.used.update(self.recorder.touched)

    def _guard_spec(self, changes: Sequence[Mutation]) -> tuple[GuardSpec, list[Symbol]]:
        """Flattens the state as the trace found it, by the access log. Also returns the host scalars' symbols."""
        fake_state, frame = self.fake_state, self.frame
        fakes = {*map(id, fake_state.fakes)}
        varying = {scope_id(x.scope): [key for key in x.old if varies(x.new.get(key))] for x in changes}
        recording = LogPolicy(fake_state.log, fakes, self.recorder.tape, self.function_tracer.accumulated, varying)
        if self.options.retrace is not None:
            Frame(len, {}, policy=recording, modes=Modes(()))
            return recording.spec(), self.recorder.tape.inputs[: len(frame.numbers)]
        walked = frame.again(recording)
        proxies = (walked.number_at(site) for site in walked.number_sources)
        return self.options.heuristic.share(recording.spec()), [*map(symbol_of, proxies)]

    def _steady(self, kept: list[Mutation]) -> Captured:
        """Traces the next call. It finds what this one added, but fresh arguments and gradients."""
        for number, (scope, old, new, order) in enumerate(kept):
            if isinstance(scope, GradientScope) and old.get("grad") is not None:
                kept[number] = Mutation(scope, old, new | {"grad": old["grad"]}, order)
        with self.fake_state.substitution:
            try:
                for change in kept:
                    change.apply()
                return _Trace(self.frame.again(self.options.heuristic), self.options, repeated=True).run()
            finally:
                for change in reversed(kept):
                    change.revert()


_MENTIONS_FAKES = re.compile(r"Fake|\bSym(Int|Float|Bool)|\b_(Int|Float)\b|FileProxy|IteratorProxy|\bmeta\b|\bMeta\b")
_INTERNAL_ERRORS = (KeyError, AttributeError, NotImplementedError, TypeError, AssertionError, StopIteration)


@contextlib.contextmanager
def _explained(title: str, fake_state: FakeState) -> Iterator[None]:
    """Turns an exception that only a trace would raise into an error that names the user's line.

    One that eager code would raise too stays as it is, and comes after what the step has printed. If that takes values,
    only running the step can do it.
    """
    try:
        yield
    except Error:
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        modules = [module_of(frame.f_globals) for frame, _ in frames]
        inside = is_infrastructure(modules[-1]) and not modules[-1].startswith(("torch._ops", "logging"))
        own = [entry for entry, module in zip(frames, modules, strict=True) if author_of(module) > Author.TORCH]
        if not (_MENTIONS_FAKES.search(str(error)) or (inside and isinstance(error, _INTERNAL_ERRORS))):
            if fake_state.reads.count:
                raise GraphBreak(
                    f"{title} raises {type(error).__name__} after it has read a tensor's value."
                ) from error
            for effect in fake_state.effects.recorded:
                effect.run_now()
            raise
        where = f"{own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else title
        raise GraphBreak(
            f"{where}: this cannot be captured, since it does not work on the fake "
            f"tensors and symbolic numbers that a step is traced with ({type(error).__name__}: {error}). Do it "
            "outside the compiled function, or run with SHARDWRIGHT_DISABLE=1 to see whether the plain one fails too."
        ) from error

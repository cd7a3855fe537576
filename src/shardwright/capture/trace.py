"""Runs a function once on fake tensors, in place of its real state, and puts everything back afterwards."""

import contextlib
import copy
import dataclasses
import gc
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from shardwright.capture.assembly import Assembly
from shardwright.capture.captured import Captured
from shardwright.capture.draws import isolated_generators
from shardwright.capture.failures import explained
from shardwright.capture.frame import Frame
from shardwright.capture.guards.journal import Change, token_of
from shardwright.capture.guards.reader import Abort
from shardwright.capture.guards.reads import Guess, Recording, Script
from shardwright.capture.host import Symbol, Tape, symbol_of
from shardwright.capture.interception import Interception
from shardwright.capture.keys import Place, Role, spell
from shardwright.capture.levels import untransformed
from shardwright.capture.maths import traceable_math
from shardwright.capture.memos import all_memos, forget_memos, keeping_weight_lists
from shardwright.capture.modes import SETTINGS, Modes, settings, without_modes
from shardwright.capture.optimizers import traceable
from shardwright.capture.origins import Origins
from shardwright.capture.overrides import overridden
from shardwright.capture.recorder import Recorder
from shardwright.capture.scaling import traceable_scalers
from shardwright.capture.scopes import GradientScope
from shardwright.capture.stand_ins import Inherited, StandIns
from shardwright.capture.tensors import fixed_modules, traceable_subclasses
from shardwright.errors import Error
from shardwright.ir.passes import infrequent_gc

Invoke = Callable[[dict[str, Any]], Any]
"""Calls the function on arguments that are given by name."""

_ONE_AT_A_TIME = threading.Lock()
"""Capture changes things that all threads share: PyTorch's dispatcher, its module hooks and its generator."""
_thread = threading.local()


def is_capturing() -> bool:
    return getattr(_thread, "capturing", False)


def read_structure(arguments: dict[str, Any]) -> None:
    """For an `Invoke` that gives the function copies of its arguments' containers, whose reads would go unnoticed."""
    _thread.observer.tracer.untraced(_thread.observer.read_structure, arguments)


@contextlib.contextmanager
def _capturing(modes: Modes) -> Iterator[None]:
    with _ONE_AT_A_TIME, without_modes(), overridden(), torch.inference_mode(False), modes.applied():
        _thread.capturing = True
        try:
            # Autograd would differentiate CUDA tensors on a thread of its own, out of sight of the caller's stack.
            with torch.autograd.set_multithreading_enabled(False), untransformed():
                yield
        finally:
            _thread.capturing, _thread.observer = False, None


@dataclasses.dataclass(frozen=True)
class _Job:
    invoke: Invoke
    guess: Guess
    device: torch.device | None
    all_arguments: bool
    inherited: Inherited | None
    made: list[tuple[weakref.ref[torch.Tensor], str]]


@infrequent_gc()
def capture(
    frame: Frame,
    invoke: Invoke,
    guess: Guess | None = None,
    device: torch.device | None = None,
    all_arguments: bool = False,
    inherited: Inherited | None = None,
) -> Captured:
    """Nothing real is changed, whether this returns or raises. Afterwards the frame follows the capture's script.

    The step is traced as if its tensors were on `device`. With `all_arguments`, those that it never reads count too.
    """
    job = _Job(invoke, guess or Guess(frame.function), device, all_arguments, inherited, [])
    try:
        with _capturing(frame.modes):
            captured = _until_complete(frame, job)
    finally:
        job.guess.forget_objects()
    # Each way to let go of fakes takes longer than the one before.
    for release in (lambda: gc.collect(0), lambda: forget_memos(all_memos()), gc.collect):
        if any(reference() is not None for reference, _ in job.made):
            release()
    leaked = next((line for reference, line in job.made if reference() is not None), None)
    if leaked is not None:
        raise Error(
            f"{leaked}: a tensor made here outlives the call of {title_of(frame)}, somewhere that later calls would "
            "not update (a hook's list, a cache, a logger). Return it instead."
        )
    return captured


def _until_complete(frame: Frame, job: _Job) -> Captured:
    """A trace that comes upon a real tensor starts again, with a stand-in for that one too."""
    while True:
        if job.inherited is None:
            frame.follow(job.guess)
        try:
            return _Trace(frame, job).run()
        except Abort as abort:
            error = abort.error
        if error is not None:
            raise error


def title_of(frame: Frame) -> str:
    code = getattr(inspect.unwrap(frame.function), "__code__", None)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else type(frame.function).__name__


class _Trace:
    def __init__(self, frame: Frame, job: _Job, repeated: bool = False) -> None:
        self.frame, self.job, self.repeated, self.title = frame, job, repeated, title_of(frame)
        paths = {id(scope.container): path for scope, path, _ in frame.walked}
        modules = (thing for thing in frame.objects if isinstance(thing, torch.nn.Module))
        origins = Origins({id(module): spell(paths[id(vars(module))]) for module in modules})
        self.recorder = Recorder(Tape(frame.host_inputs()), origins, frame.surprises, job.device)
        self.recorder.made = [] if repeated else job.made
        with torch._C.DisableTorchFunction():
            self.stand_ins = StandIns(frame, self.recorder, job.guess, job.inherited)
        self.interception = Interception(self.recorder)

    def run(self) -> Captured:
        stand_ins, journal = self.stand_ins, self.stand_ins.journal
        gradients = [journal.record(GradientScope(fake)) for fake in stand_ins.fakes]
        for record in gradients:
            record.whole = True
            journal.transient.add(id(record.scope.container))
        with stand_ins.substitution:
            for scope, _, place in self.frame.scopes:  # Before capture's own hooks and settings are there.
                if scope.names is None or place is not Place.AMBIENT:
                    journal.record(scope)
            changes: list[Change] = []
            try:
                try:
                    result = self._invoke()
                    with torch._C.DisableTorchFunction():
                        after = self._frame_after()
                finally:
                    changes = list(journal.changes())
                    forget_memos(stand_ins.observer.memos.values())
                self._note_results(result, changes)
            finally:
                for change in reversed(changes):
                    change.revert()
            script, symbols = self._script()
        if self.job.inherited is None:
            self.frame.follow(script)
        key = (Frame(len, {}, reads=script, modes=Modes(())) if self.job.inherited else self.frame).key
        if not key[1][-1]:
            raise Error(f"What {self.title} reads is changing while it is captured, perhaps in another thread.")
        assembly = Assembly(self.frame, stand_ins, self.interception, self.title, self.repeated)
        with torch._C.DisableTorchFunction():
            captured = assembly.captured(key, script, symbols, after, result, changes)
        if not assembly.lasting or self.repeated or self.frame.surprises:
            return captured
        kept = [change for change in changes if assembly.places[token_of(change.scope)] is not Place.ARGUMENT]
        return dataclasses.replace(captured, steady=self._steady(kept))

    def _invoke(self) -> Any:
        frame, recorder, observer = self.frame, self.recorder, self.stand_ins.observer
        recorder.untraced, _thread.observer = observer.tracer.untraced, observer
        for scaler in (thing for thing in frame.objects if isinstance(thing, GradScaler)):
            observer.know(scaler)
            observer.use(observer.attribute(scaler, "_per_optimizer_states").value)
        with (
            explained(self.title, self.stand_ins.effects.held),
            isolated_generators(self.title),
            traceable(frame.optimizers),
            traceable_scalers(frame.objects, self.title),
            traceable_math(),
            traceable_subclasses(),
            fixed_modules(),
            keeping_weight_lists(frame.objects),
            self.stand_ins.observed(),
        ):
            observer.call(frame.function, [frame.arguments], unpacked=True)
            if self.job.all_arguments:
                observer.use(frame.arguments)
            before = settings()
            with (
                recorder.origins.watching(),
                recorder.fake_mode,
                recorder,
                self.interception.active(),
                frame.modes.intercepting(),
                observer.active(),
            ):
                result = self.job.invoke(frame.arguments)
            torch.clear_autocast_cache()
        for name in (name for name, old, new in zip(SETTINGS, before, settings(), strict=True) if old != new):
            raise Error(f"{self.title} leaves {name} changed. Set it outside, or only within a `with` block.")
        self.stand_ins.check(self.title)
        return result

    def _frame_after(self) -> Frame:
        """It tells what the new tensors are: buffers, gradients, optimizer state or just data."""
        if self.job.inherited is not None:
            return self.frame
        self.job.guess.learn(self.stand_ins.journal)
        guess = copy.copy(self.job.guess)
        guess.accumulates = False
        after = self.frame.again(guess)
        return self.frame.again(guess) if self._copy_data_kept_as_state(after) else after

    def _copy_data_kept_as_state(self, after: Frame) -> bool:
        """State gets split and overwritten, which must not happen to a tensor that is also the caller's."""
        data = {id(x) for x, role in zip(self.stand_ins.fakes, self.frame.roles, strict=True) if role is Role.DATA}
        data |= {id(x) for x, role in zip(after.tensors, after.roles, strict=True) if role is Role.DATA}
        homes = [scope for scope, _, place in after.walked if place in (Place.BUFFERS, Place.OPTIMIZER_STATE)]
        homes += [GradientScope(x) for x, role in zip(after.tensors, after.roles, strict=True) if role is Role.STATE]
        journal, copied = self.stand_ins.journal, False
        for scope in homes:
            record, new = journal.records.get(token_of(scope)), scope.read()
            if record is None and id(scope.container) in self.stand_ins.observer.known:
                continue
            for key, value in new.items():
                if id(value) in data and (record is None or record.before.get(key) is not value):
                    with self.recorder.fake_mode, self.recorder:
                        new[key], copied = value.detach().clone(), True
                    scope.write(new)
        return copied

    def _note_results(self, result: Any, changes: Sequence[Change]) -> None:
        """What the function hands on is used, even if no instruction looked at it."""
        observer, guess = self.stand_ins.observer, self.job.guess
        guessed = {token_of(scope): scope.names for scope, _, _ in self.frame.walked}
        for scope, old, new, _ in changes:
            observer.use(new)
            # A counter that the guess has missed may serve as an input.
            names, counters = guessed.get(token_of(scope), ()), [k for k, x in old.items() if type(x) in (int, float)]
            missed = names is not None and not {*counters} <= {*names}
            real = self.job.inherited is None and id(scope.container) not in self.stand_ins.journal.transient
            if missed and real and guess.tries(scope.container):
                raise Abort(None)
        observer.use(result)
        observer.use([effect.arguments for effect in self.stand_ins.effects.held])
        self.stand_ins.journal.used.update(self.recorder.touched)

    def _script(self) -> tuple[Script, list[Symbol]]:
        """Walks the state as the trace found it, by the journal. Also gives the symbols of the numbers on the way."""
        stand_ins, frame = self.stand_ins, self.frame
        fakes = {*map(id, stand_ins.fakes)}
        recording = Recording(stand_ins.journal, fakes, self.recorder.tape, self.interception.accumulated)
        if self.job.inherited is not None:
            Frame(len, {}, reads=recording, modes=Modes(()))
            return recording.script(), self.recorder.tape.inputs[: len(frame.numbers)]
        walked = frame.again(recording)
        proxies = (walked.number_at(site) for site in walked.number_sites)
        return self.job.guess.share(recording.script()), [*map(symbol_of, proxies)]

    def _steady(self, kept: list[Change]) -> Captured:
        """Traces the next call. It finds what this one added, but fresh arguments and gradients."""
        for number, (scope, old, new, order) in enumerate(kept):
            if isinstance(scope, GradientScope) and old.get("grad") is not None:
                kept[number] = Change(scope, old, new | {"grad": old["grad"]}, order)
        with self.stand_ins.substitution:
            try:
                for change in kept:
                    change.apply()
                return _Trace(self.frame.again(self.job.guess), self.job, repeated=True).run()
            finally:
                for change in reversed(kept):
                    change.revert()

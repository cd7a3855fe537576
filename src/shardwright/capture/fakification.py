"""The fakes and proxies that a trace runs on, in place of the call's tensors, numbers, files and iterators."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from shardwright.capture.autograd_boundary import attach_external_graph
from shardwright.capture.dispatch.dispatch_mode import DispatchTracer
from shardwright.capture.dispatch.schemas import type_of
from shardwright.capture.dynamic.counts import CountNotes
from shardwright.capture.dynamic.dimensions import SymbolicDims
from shardwright.capture.dynamic.host_scalars import Symbol, hint_of, proxy
from shardwright.capture.dynamic.reads import ValueReads
from shardwright.capture.dynamic.size_builtins import SIZE_BUILTINS
from shardwright.capture.dynamic.size_env import Solutions, sizes_of
from shardwright.capture.guards.access_log import AccessLog
from shardwright.capture.guards.calls import CallObserver
from shardwright.capture.guards.frame import Frame
from shardwright.capture.guards.policies import HeuristicPolicy
from shardwright.capture.guards.recorder import AbortTrace, Covered
from shardwright.capture.guards.sizes import SymbolicLayout
from shardwright.capture.introspection.callers import Author, author_of_frame, module_of, user_line
from shardwright.capture.introspection.objects import Category, category_of, fakes_in, is_proxy
from shardwright.capture.introspection.scopes import Contents, Substitution, swapped, with_numbers
from shardwright.capture.introspection.sources import Role, class_of, source_name, state_at, strides_of
from shardwright.capture.introspection.tensors import (
    REAL_ID,
    copy_autograd,
    hooks_of,
    own_attributes,
    unsupported_kind,
    with_class,
)
from shardwright.capture.log_text import LogText
from shardwright.capture.patches.functions import class_shown, new_subclass
from shardwright.capture.patches.table import Patch, patched
from shardwright.capture.side_effects import EffectRecorder, FileProxy, GeneratorWatch, IteratorProxy, advancing_error
from shardwright.errors import GraphBreak
from shardwright.ir import Program, QualifiedName, Value
from shardwright.ir.sizes import hint
from shardwright.torch_internals import DisableTorchFunction, FakeTensor

_PREPARED = (torch.nn.Module, torch.optim.Optimizer, GradScaler)
"""These have to be known before the trace begins."""


class RetraceContext(NamedTuple):
    """For tracing a function again under a transformation. Its caller puts the function's state in place."""

    objects: Sequence[Any]
    covers: Covered
    proxies: dict[int, Any]
    """Receives the proxies for the files and iterators among the `objects`."""
    module_names: Mapping[int, QualifiedName]
    """Those that the modules among the `objects` had in the function's own frame, by `id`."""


class FakeState:
    def __init__(
        self,
        frame: Frame,
        recorder: DispatchTracer,
        heuristic: HeuristicPolicy,
        retrace: RetraceContext | None,
        dims: SymbolicDims,
        solutions: Solutions,
        notes: CountNotes,
    ) -> None:
        """In a `retrace`, the frame is complete as it is, and any other tensor is a constant."""
        self._frame, self.recorder, self._heuristic, self._may_restart = frame, recorder, heuristic, retrace is None
        self._objects = [*frame.objects, *(retrace.objects if retrace else ())]
        self._memoized: list[tuple[Tensor, Value, str]] = []
        self.log, self.generators = AccessLog(), GeneratorWatch()
        self.observer = CallObserver(self.log, self, retrace.covers if retrace else None)
        self.values: dict[int, Value] = {}
        """The program's input for each fake, by `id`. A host tensor has a symbol instead."""
        self.symbols: dict[int, Symbol] = {}
        self.sizes = recorder.size_env(solutions, notes, functools.partial(self.observer.stop, None))
        self.reads = ValueReads(recorder.memory, self.sizes)
        self.text = LogText(self.reads.snapshot, notes.formatted_early)
        self.effects = EffectRecorder(self.observer.tracer, self.observer.stop, self.text)
        self.layouts: dict[int, SymbolicLayout] = {}
        """Of the fakes with symbolic sizes, by `id`."""
        self._dims = dims
        recorder.fake_mode.cache_enabled &= not dims.symbols  # Its keys would need PyTorch's own symbolic sizes.
        self._accumulators: list[Any] = []
        hosts = iter(recorder.tape.inputs[len(frame.numbers) :])
        self.fakes = [self._fake(position, hosts) for position in range(len(frame.tensors))]
        self.proxies: dict[int, Any] = dict(zip(map(id, frame.tensors), self.fakes, strict=True))
        for thing in self._objects:
            if category_of(thing) is Category.FILE:
                self.proxies[id(thing)] = FileProxy(thing, self.effects)
            elif category_of(thing) is Category.ITERATOR:
                self.proxies[id(thing)] = IteratorProxy(thing, self.observer.stop)
        if retrace is not None:
            retrace.proxies.update(self.proxies)
        self._link()
        self.storages = {id(fake): recorder.memory.storage(fake) for fake in self.fakes}
        self.strides = {id(fake): sizes_of(fake.stride()) for fake in self.fakes}
        self.nodes = {id(fake): fake.grad_fn for fake in self.fakes}
        """Like `storages`, as they are before the trace."""
        self._autograd = [_autograd_of(fake) for fake in self.fakes]
        self.substitution = Substitution([scope for scope, _, _ in frame.walked], self._replaced)
        self._patches, self._shown = contextlib.ExitStack(), contextlib.ExitStack()

    def _fake(self, position: int, hosts: Iterator[Symbol]) -> Tensor:
        real, name = self._frame.tensors[position], source_name(self._frame.tensor_sources[position])
        is_host = self._frame.roles[position] is Role.HOST
        layout, given = self._symbolic_layout(position, name), None
        if layout is not None:
            given = [*map(self.sizes.symint, layout.shape)], [*map(self.sizes.symint, layout.strides)]
        fake: Tensor = self.recorder.fake_like(real, on_host=is_host, layout=given)
        self.layouts |= {id(fake): layout} if layout else {}
        vars(fake)[REAL_ID] = vars(real).get(REAL_ID, id(real))
        if is_host:
            self.symbols[id(fake)] = symbol = next(hosts)
            self.recorder.bind_host(fake, symbol)
        else:
            self.recorder.note_home(real, self._frame.roles[position] is Role.STATE)
            self.values[id(fake)] = value = Value(type_of(fake), name=name)
            owner = state_at(self._frame.tensor_sources[position], self._frame.roles[position], real).module
            self.recorder.memory.bind(fake, value, owner)
            if real.is_leaf:
                self._accumulators.append(copy_autograd(real, fake))
        return with_class(fake, class_of(real))

    def _symbolic_layout(self, position: int, name: str) -> SymbolicLayout | None:
        if name not in self._dims.symbols or position not in self._frame.layout_entries:
            return None
        real, number = self._frame.tensors[position], list(self._dims.symbols).index(name)
        shape, strides = tuple(map(hint, real.shape)), tuple(map(hint, strides_of(real)))
        return SymbolicLayout.of(shape, strides, self._dims.symbols[name], f"t{number}")

    def _link(self) -> None:
        leaves = [fake for fake in self.fakes if fake.requires_grad]
        for real, fake, path in zip(self._frame.tensors, self.fakes, self._frame.tensor_sources, strict=True):
            if real.is_leaf:
                fake.grad = self.proxies.get(id(real.grad))
            else:
                attach_external_graph(fake, source_name(path), leaves)

    def _replaced(self, saved: list[Contents]) -> list[Contents]:
        numbers = [*map(proxy, self.recorder.tape.inputs)]
        return with_numbers([swapped(held, self.proxies) for held in saved], self._frame.number_sources, numbers)

    @contextlib.contextmanager
    def observed(self) -> Iterator[None]:
        """For the trace itself, while the `substitution` is in place."""
        observer, log = self.observer, self.log
        for real, fake, path in zip(self._frame.tensors, self.fakes, self._frame.tensor_sources, strict=True):
            attributes = own_attributes(real)
            for name in attributes.keys() & vars(fake).keys():
                raise GraphBreak(
                    f"{source_name(path)} has an attribute {name}, which a traced tensor needs for itself. Rename it."
                )
            vars(fake).update(attributes)
            observer.know(fake)
            observer.know(vars(fake))
            log.transient.add(id(vars(fake)))
        for thing in self._objects:
            observer.know(self.proxies.get(id(thing), thing))
        for scope, _, _ in self._frame.scopes:
            observer.know(scope.container)
        observer.inspect(self._frame.arguments)
        for argument in self._frame.arguments.values():  # A function's `*args` is another tuple than the frame's.
            observer.inspect(argument if type(argument) is tuple else None)
        with self._patches, self.effects.recording():
            self._patches.enter_context(patched({Patch.IS_INFERENCE_MODE: self._is_inference}))
            yield

    @contextlib.contextmanager
    def with_placeholders(self) -> Iterator[None]:
        """For the trace itself. Whatever it comes to counts only if each placeholder in its text has reached a log."""
        self.recorder.tape.placeholder = self.text.placeholder
        try:
            yield
        except AbortTrace:
            raise
        except Exception:
            if not self.text.exclude_strays():
                raise
        finally:
            self.recorder.tape.placeholder = None
        if self.text.exclude_strays():
            raise AbortTrace(None)

    def meet(self, value: Any, known: bool) -> None:
        """The traced code is about to use the value."""
        category = category_of(value)
        if category is Category.NAMESPACE:
            if issubclass(value, Tensor) and value.__new__ is Tensor.__new__ and value is not Tensor:
                self._patches.enter_context(patched({Patch.NEW_SUBCLASS: new_subclass}, value))
        elif not known or is_proxy(value):
            return
        elif category is Category.ARRAY or category is Category.GENERATOR:
            self.generators.watch(value)
        elif category is Category.TENSOR:
            if isinstance(value, FakeTensor) and value.fake_mode is self.recorder.fake_mode:
                return
            if reason := unsupported_kind(value):
                self.observer.stop(GraphBreak(f"{user_line()}: this tensor is {reason}."))
            self._restart(value)
        elif category is Category.ITERATOR:
            self._restart(value)
            self.observer.stop(advancing_error())
        elif category is Category.FILE:
            self._restart(value)
            self.observer.stop(
                GraphBreak(f"{user_line()}: capture cannot tell what this does to the file. Pass it in.")
            )
        elif issubclass(type(value), _PREPARED) and self._frame.object_position(value) is None:
            tables = (vars(value).get(table, True) for table in ("_parameters", "_buffers", "_modules"))
            if any(tables):
                self._restart(value)

    def _restart(self, value: object) -> None:
        """Restarts the trace with a fake for the value, unless that has been tried in vain."""
        if self._may_restart and self._heuristic.tries(value, self.observer.frame):
            self._heuristic.learn(self.log, self.observer.callers())
            self.observer.stop(None)

    def show_class(self) -> None:
        self._shown.close()
        self._shown = self._patches.enter_context(class_shown())

    def _is_inference(self, original: Callable[[], bool]) -> bool:
        caller = author_of_frame(sys._getframe(2))
        return original() or (caller > Author.TORCH and self._frame.modes.is_inference)

    def memoized(self, result: object) -> None:
        """A function under `functools.cache` has computed this, and eager code would never do so again."""
        if fakes := fakes_in(result):
            with DisableTorchFunction():
                self._memoized += [(fake, self.recorder.memory.base(fake), user_line()) for fake in fakes]
        else:
            self.observer.know(result)

    def check(self, title: str) -> None:
        """After the trace, refuses what it has done that no call could repeat."""
        frame, memory = self._frame, self.recorder.memory
        entries = list(zip(self.fakes, self._autograd, frame.tensor_sources, frame.roles, strict=True))
        state = {self.values[id(fake)] for fake, _, _, role in entries if role is Role.STATE}
        with DisableTorchFunction():
            for fake, before, path, role in entries:
                if role is not Role.DATA and before and _autograd_of(fake) not in (before, None):
                    raise GraphBreak(
                        f"{title} leaves a hook on {source_name(path)}, or changes its grad_dtype. Do that "
                        "before the call."
                    )
            for fake, value, line in self._memoized:
                read = {x for node in Program.of([], [value]).nodes for x in node.operands} | {value}
                if memory.base(fake) is not value or read & {self.recorder.draws.seed, *state}:
                    raise GraphBreak(
                        f"{line}: this caches a tensor that is random, comes from a parameter or is overwritten later, "
                        "and a compiled function would compute it anew on each call. Call that function once before."
                    )

    def require_among(self, fakes: Sequence[Tensor], title: str) -> None:
        """Refuses a step that has used a tensor which later calls could not find."""
        kept = {*map(id, fakes)}
        for number in (number for number in self.recorder.touched if number not in kept and number in self.values):
            raise GraphBreak(
                f"Capture cannot tell how {title} gets to {self.values[number].name}. Pass it as an argument."
            )

    def for_builtin(self, function: Any, author: Author) -> Any:
        """Replacements for `type` and `id`, which would describe the fake, and for those that would fix a size."""
        if function is id:
            return _address if author is Author.USER else None
        if author <= Author.TORCH:
            computes = author is Author.TORCH and function in (min, max) and self.sizes.counts.notes.reads_values
            return SIZE_BUILTINS[function] if computes else None
        has_symbols = self.layouts or self.sizes.counts or self.sizes.counts.notes.reaches_python
        return _type if function is type else SIZE_BUILTINS[function] if has_symbols else None


def _autograd_of(fake: Tensor) -> Any:
    return (hooks_of(fake, False), fake.grad_dtype) if fake.is_leaf and fake.requires_grad else None


def _type(*args: Any, **options: Any) -> type:
    if len(args) != 1:
        name, bases, members = args
        return type(name, bases, {"__module__": module_of(sys._getframe(1).f_globals)} | members, **options)
    (thing,) = args
    if category_of(thing) is Category.TENSOR:
        return class_of(thing)
    return type(vars(thing)["original"] if is_proxy(thing) else hint_of(thing))


def _address(thing: object) -> int:
    return vars(thing).get(REAL_ID, id(thing)) if isinstance(thing, FakeTensor) else id(thing)

"""Runs a function once on fake tensors, in place of its real state, and puts everything back afterwards."""

import contextlib
import dataclasses
import gc
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardwright.capture.arguments import type_of
from shardwright.capture.branches import behind_assumptions
from shardwright.capture.captured import Address, Assignment, Captured
from shardwright.capture.crossings import Graph, from_outside, reaches_of
from shardwright.capture.draws import isolated_generators
from shardwright.capture.frame import Frame
from shardwright.capture.host import Symbol, Tape, hint_of, proxy, symbol_of
from shardwright.capture.interception import Interception
from shardwright.capture.keys import Path, Place, Role, device_of, spell, strides_of
from shardwright.capture.levels import untransformed
from shardwright.capture.maths import traceable_math
from shardwright.capture.memos import forget_memos, keeping_weight_lists
from shardwright.capture.optimizers import traceable
from shardwright.capture.origins import Origins
from shardwright.capture.overrides import overridden
from shardwright.capture.recipes import Cook, number_recipe
from shardwright.capture.recorder import Recorder
from shardwright.capture.scaling import traceable_scalers
from shardwright.capture.scopes import Contents, GradientScope, ListScope, Scope
from shardwright.capture.sources import HaltedIterator, is_iterator, undisturbed
from shardwright.capture.substitution import map_items, swap_tensors, with_numbers
from shardwright.errors import Error
from shardwright.ir import Boundary, Program, Value, simplify
from shardwright.ir.boundary import owner_of
from shardwright.ir.garbage import rare_collections

Invoke = Callable[[dict[str, Any]], Any]
"""Calls the function on arguments that are given by name."""

_NOWHERE: Address = ((-1, None), ())
"""Of gradients and of optimizers' state, which only a function that trains leaves behind."""
_ONE_AT_A_TIME = threading.Lock()
"""Capture changes things that all threads share: PyTorch's dispatcher, its module hooks and its generator."""
_thread = threading.local()


def is_capturing() -> bool:
    return getattr(_thread, "capturing", False)


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    differentiating = torch.is_grad_enabled()
    with _ONE_AT_A_TIME, overridden(), torch.inference_mode(False), torch.set_grad_enabled(differentiating):
        _thread.capturing = True
        try:
            # Autograd would differentiate CUDA tensors on a thread of its own, out of sight of the caller's stack.
            with torch.autograd.set_multithreading_enabled(False), untransformed():
                yield
        finally:
            _thread.capturing = False


@rare_collections()
def capture(frame: Frame, invoke: Invoke) -> Captured:
    """Nothing real is changed, whether this returns or raises."""
    with _capturing():
        trace = _Trace(frame, invoke)
        captured, made = trace.run(), trace.recorder.made
        del trace
    if captured.steady or any(reference() is not None for reference, _ in made):
        forget_memos()
    if any(reference() is not None for reference, _ in made):
        gc.collect()
    leaked = next((line for reference, line in made if reference() is not None), None)
    if leaked is not None:
        raise Error(
            f"{leaked}: a tensor made here outlives the call of {title_of(frame)}, somewhere that later calls would "
            "not update (a hook's list, a cache, a logger). Return it instead."
        )
    return captured


def title_of(frame: Frame) -> str:
    code = getattr(inspect.unwrap(frame.function), "__code__", None)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else type(frame.function).__name__


class _Trace:
    def __init__(self, frame: Frame, invoke: Invoke, repeated: bool = False) -> None:
        self.frame, self.invoke, self.repeated = frame, invoke, repeated
        self.names = [spell(path) for path in frame.tensor_paths]
        paths = {id(scope.container): path for scope, path, _ in frame.scopes}
        names = {id(m): spell(paths[id(vars(m))]) for m in frame.objects if isinstance(m, torch.nn.Module)}
        self.recorder = Recorder(Tape(frame.host_inputs()), Origins(names), frame.surprises)
        self.inputs: dict[int, Value] = {}
        hosts = iter(self.recorder.tape.inputs[len(frame.numbers) :])
        self.fakes = [self._fake(position, hosts) for position in range(len(frame.tensors))]
        self.storages = [self.recorder.memory.storage(fake) for fake in self.fakes]
        self.scopes: list[tuple[Scope, Path, Place]] = frame.scopes + [
            (GradientScope(fake), path, Place.ARGUMENT if role is Role.DATA else Place.MODULE)
            for fake, path, role in zip(self.fakes, frame.tensor_paths, frame.roles, strict=True)
        ]
        self.twins = dict(zip(map(id, frame.tensors), self.fakes, strict=True))
        leaves = [fake for fake in self.fakes if fake.requires_grad]
        for real, fake, name in zip(frame.tensors, self.fakes, self.names, strict=True):
            if real.is_leaf:
                fake.grad = self.twins.get(id(real.grad))
            else:
                from_outside(fake, name, leaves)
        self.entries = {position: (fake, fake.grad_fn) for position, fake in enumerate(self.fakes)}
        self.interception = Interception(self.recorder)

    def _fake(self, position: int, hosts: Iterator[Symbol]) -> torch.Tensor:
        real, name = self.frame.tensors[position], self.names[position]
        fake: torch.Tensor = self.recorder.fake_like(real)
        if self.frame.roles[position] is Role.HOST:
            self.recorder.bind_host(fake, next(hosts))
            return fake
        self.inputs[position] = Value(type_of(real), name=name)
        self.recorder.memory.bind(fake, self.inputs[position], owner_of(name))
        fake.requires_grad_(real.requires_grad and real.is_leaf)
        if isinstance(real, torch.nn.Parameter):
            fake._is_param = True
        for hook in (real._backward_hooks or {}).values() if real.is_leaf else ():
            fake.register_hook(hook)
        for hook in (real._post_accumulate_grad_hooks or {}).values():
            fake.register_post_accumulate_grad_hook(hook)
        return fake

    def _halted(self, value: Any) -> Any:
        return HaltedIterator(value) if is_iterator(value) and self.frame.object_position(value) is not None else value

    @contextlib.contextmanager
    def _substituted(self) -> Iterator[list[Contents]]:
        """Puts fakes and proxies into every scope. Yields what the scopes then hold."""
        frame = self.frame
        saved = [scope.read() for scope, _, _ in frame.scopes]
        swapped = [swap_tensors(contents, self.twins) for contents in saved]
        swapped = with_numbers(swapped, frame.number_sites, [*map(proxy, self.recorder.tape.inputs)])
        try:
            for (scope, _, _), contents in zip(frame.scopes, swapped, strict=True):
                scope.write({key: map_items(self._halted, value) for key, value in contents.items()})
            yield [scope.read() for scope, _, _ in self.scopes]
        finally:
            for (scope, _, _), contents in zip(frame.scopes, saved, strict=True):
                scope.write(contents)

    def run(self) -> Captured:
        frame, recorder, title = self.frame, self.recorder, title_of(self.frame)
        with self._substituted() as before:
            with (
                isolated_generators(title),
                undisturbed(frame.sources, title),
                traceable(frame.optimizers),
                traceable_scalers(frame.objects, title),
                traceable_math(),
                keeping_weight_lists(frame.objects),
            ):
                with recorder.origins.watching(), recorder.fake_mode, recorder, self.interception.active():
                    result = self.invoke(frame.arguments)
                torch.clear_autocast_cache()
            after = self._frame_now()
            after = self._frame_now() if self._copy_data_kept_as_state(before, after) else after
            cook = Cook(recorder, frame, self.fakes, after)
            assignments, grew = self._assignments(before, cook)
            captured = self._assemble(cook, assignments, result)
            return dataclasses.replace(captured, steady=self._steady(before)) if grew else captured

    def _frame_now(self) -> Frame:
        return Frame(self.frame.function, self.frame.arguments, self.frame.static)

    def _copy_data_kept_as_state(self, before: Sequence[Contents], after: Frame) -> bool:
        """State gets split and overwritten, which must not happen to a tensor that is also the caller's."""
        data = {id(x) for x, role in zip(self.fakes, self.frame.roles, strict=True) if role is Role.DATA}
        data |= {id(x) for x, role in zip(after.tensors, after.roles, strict=True) if role is Role.DATA}
        held = {id(scope.container): old for (scope, _, _), old in zip(self.scopes, before, strict=True)}
        homes = [scope for scope, _, place in after.scopes if place in (Place.BUFFERS, Place.OPTIMIZER_STATE)]
        homes += [GradientScope(x) for x, role in zip(after.tensors, after.roles, strict=True) if role is Role.STATE]
        copied = False
        for scope in homes:
            old, new = held.get(id(scope.container), {}), scope.read()
            for key, value in new.items():
                if id(value) in data and old.get(key) is not value:
                    with self.recorder.fake_mode, self.recorder:
                        new[key], copied = value.detach().clone(), True
                    scope.write(new)
        return copied

    def _assignments(self, before: Sequence[Contents], cook: Cook) -> tuple[list[Assignment], bool]:
        """What the function did to the scopes, and whether it left something there that the next call will find."""
        assignments, grew = [], False
        for position, ((scope, path, place), old) in enumerate(zip(self.scopes, before, strict=True)):
            new, on_tensor = scope.read(), isinstance(scope, GradientScope)
            if not on_tensor:
                gone = old.keys() - new.keys()
                assignments += [Assignment(position, cook.recipe(key, _NOWHERE), None) for key in gone]
            for key, value in new.items():
                if key in old and _unchanged(old[key], value):
                    continue
                address = _NOWHERE if on_tensor or isinstance(key, torch.Tensor) else ((position, key), ())
                assignments.append(Assignment(position, cook.recipe(key, _NOWHERE), cook.recipe(value, address)))
                if place is Place.ARGUMENT and not isinstance(scope, ListScope):
                    continue
                if value is None or (key in old and _same_kind(old[key], value)):
                    continue
                grew = grew or place is not Place.ARGUMENT
                if (self.repeated and not on_tensor) or (isinstance(scope, ListScope) and key not in old):
                    what = spell(path if isinstance(scope, ListScope) else (path, key))
                    raise Error(
                        f"{title_of(self.frame)} changes {what} on every call, but its Python runs only once. "
                        "Return the value, or keep it in a tensor."
                    )
        return assignments, grew and not (self.repeated or self.frame.surprises)

    def _steady(self, before: Sequence[Contents]) -> Captured:
        """Traces the next call. It finds what this one added, but fresh arguments and gradients."""
        for (scope, _, place), old in zip(self.scopes, before, strict=True):
            if place is Place.ARGUMENT:
                scope.write(old)
            elif isinstance(scope, GradientScope) and old.get("grad") is not None:
                scope.write(scope.read() | {"grad": old["grad"]})
        forget_memos()
        return _Trace(self._frame_now(), self.invoke, repeated=True).run()

    def _assemble(self, cook: Cook, assignments: Sequence[Assignment], result: Any) -> Captured:
        recorder, frame = self.recorder, self.frame
        recipe = cook.recipe(result, (None, ()))
        host_updates = []
        for position, fake in enumerate(self.fakes):
            storage = recorder.memory.storage(fake)
            if position not in self.inputs and storage is not None and storage.host not in recorder.tape.inputs:
                update = cook.recipe(fake.detach(), _NOWHERE) if storage.host is None else number_recipe(storage.host)
                host_updates.append((position, update))
        held = [(self.fakes[position], value) for position, value in self.inputs.items()]
        held += [(fake, value) for _, fake, value in recorder.constants]
        outputs, updates = list(cook.values), {}
        for position, (fake, value) in enumerate(held):
            final = recorder.memory.read(fake) if recorder.memory.storage(fake) else value
            if final.type != value.type:
                raise Error(f"{title_of(frame)} changes the shape or dtype of {value.name}. Do that before the call.")
            if final is not value:
                updates[len(outputs)] = position
                outputs.append(final)
        inputs = [value for _, value in held] + list(recorder.host_inputs.values())
        inputs += [recorder.draws.seed] if recorder.draws.any else []
        reals = [frame.tensors[position] for position in self.inputs] + [real for real, _, _ in recorder.constants]
        roles = [frame.roles[position] for position in self.inputs]
        gradients = [value.name for value, role in zip(inputs, roles, strict=False) if role is Role.GRADIENT]
        gradients += [name for output, name in cook.created.items() if cook.outputs[output].role is Role.GRADIENT]
        state = frozenset(position for position, role in enumerate(roles) if role is not Role.DATA)
        program = behind_assumptions(simplify(Program.of(inputs, outputs, updates, recorder.effects)))
        return Captured(
            key=frame.key,
            program=program,
            boundary=Boundary(state, cook.created, frozenset(gradients)),
            tape=recorder.tape,
            tensors=tuple(self.inputs),
            constants=tuple(real for real, _, _ in recorder.constants),
            layouts=tuple((strides_of(x), device_of(x)) for x in reals),
            numbers=tuple(symbol.position for symbol, _ in recorder.host_inputs),
            random=recorder.draws.any,
            outputs=tuple(cook.outputs),
            host_updates=tuple(host_updates),
            assignments=tuple(assignments),
            result=recipe,
            rebound=tuple(
                (position, storage.base is not self.inputs[position])
                for position, storage in enumerate(self.storages)
                if position in self.inputs and storage and recorder.memory.storage(self.fakes[position]) is not storage
            ),
            graph=self._graph(cook, program, bool(host_updates)),
        )

    def _graph(self, cook: Cook, program: Program, steps_optimizer: bool) -> Graph:
        positions, differentiates = list(self.inputs), self.interception.differentiated
        if any(position >= len(positions) for position in program.updates.values()):
            return Graph(refusal="overwrites a tensor that it neither receives nor names")
        written = [self.fakes[positions[position]] for position in program.updates.values()]
        if (
            self.interception.accumulated
            or steps_optimizer
            or (differentiates and any(x.is_leaf and x.requires_grad for x in written))
            or any(output.address[0] == _NOWHERE[0] for output in cook.outputs)
        ):
            return Graph(refusal="trains, by calling backward() or updating its parameters")
        read = {position for position, value in self.inputs.items() if program.users[value]}
        reaches = reaches_of([*cook.fakes, *written], self.entries, read)
        if reaches is None:
            return Graph(refusal="hands out a new tensor that requires a gradient")
        for number, x in enumerate(written, len(cook.fakes)):
            reaches[number] = frozenset() if x.is_leaf else reaches[number]
        return Graph(tuple(reaches), differentiates)


def _unchanged(old: Any, new: Any) -> bool:
    return new is old or (type(new) is type(old) and type(new) in (bool, int, float, str) and repr(new) == repr(old))


def _same_kind(old: Any, new: Any) -> bool:
    """Whether a program that was captured with `old` in some place serves for `new` too."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return type_of(old) == type_of(new)
    if isinstance(symbol_of(old), Symbol):
        return type(hint_of(old)) is type(hint_of(new))
    if type(old) is type(new) and isinstance(new, list | tuple) and len(old) == len(new):
        return all(_unchanged(a, b) or _same_kind(a, b) for a, b in zip(old, new, strict=True))
    return type(old) is type(new) and isinstance(new, dict) and not (old or new)

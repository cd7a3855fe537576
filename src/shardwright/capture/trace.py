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
from shardwright.capture.captured import Assignment, Captured
from shardwright.capture.draws import isolated_generators
from shardwright.capture.frame import Frame, Place, Role, device_of, spell, strides_of
from shardwright.capture.host import Symbol, Tape, hint_of, proxy, symbol_of
from shardwright.capture.origins import Origins
from shardwright.capture.overrides import overridden
from shardwright.capture.recipes import Cook, number_recipe
from shardwright.capture.recorder import Recorder
from shardwright.capture.scopes import Contents, GradientScope, ListScope
from shardwright.errors import Error
from shardwright.ir import Boundary, Program, Value, simplify
from shardwright.ir.boundary import owner_of
from shardwright.ir.garbage import rare_collections

Invoke = Callable[[dict[str, Any]], Any]
"""Calls the function on arguments that are given by name."""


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
            with torch.autograd.set_multithreading_enabled(False):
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
    if any(reference() is not None for reference, _ in made):
        gc.collect()
    leaked = next((line for reference, line in made if reference() is not None), None)
    if leaked is not None:
        raise Error(
            f"{leaked}: a tensor made here outlives the call of {_title(frame)}, somewhere that later calls would not "
            "update (a hook's list, a cache, a logger). Return it instead."
        )
    return captured


def _title(frame: Frame) -> str:
    code = getattr(inspect.unwrap(frame.function), "__code__", None)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else type(frame.function).__name__


class _Trace:
    def __init__(self, frame: Frame, invoke: Invoke, repeated: bool = False) -> None:
        self.frame, self.invoke, self.repeated = frame, invoke, repeated
        self.names = [spell(path) for path in frame.tensor_paths]
        modules = {id(scope.container): spell(path) for scope, path, _ in frame.scopes}
        names = {id(m): modules[id(vars(m))] for m in frame.objects if isinstance(m, torch.nn.Module)}
        self.recorder = Recorder(Tape(frame.host_inputs()), Origins(names))
        self.inputs: dict[int, Value] = {}
        hosts = iter(self.recorder.tape.inputs[len(frame.numbers) :])
        self.fakes = [self._fake(position, hosts) for position in range(len(frame.tensors))]
        self.scopes = [
            GradientScope(self._swap(scope.container)) if isinstance(scope, GradientScope) else scope
            for scope, _, _ in frame.scopes
        ]

    def _fake(self, position: int, hosts: Iterator[Symbol]) -> torch.Tensor:
        real, name = self.frame.tensors[position], self.names[position]
        fake: torch.Tensor = self.recorder.fake_like(real)
        if self.frame.roles[position] is Role.HOST:
            self.recorder.bind_host(fake, next(hosts))
            return fake
        self.inputs[position] = Value(type_of(real), name=name)
        self.recorder.memory.bind(fake, self.inputs[position], owner_of(name))
        fake.requires_grad_(real.requires_grad)
        if isinstance(real, torch.nn.Parameter):
            fake._is_param = True  # type: ignore[attr-defined]
        if real.requires_grad and not real.is_leaf:
            fake.register_hook(lambda _, name=name: _refuse_gradient(name))
        for hook in (real._backward_hooks or {}).values() if real.is_leaf else ():
            fake.register_hook(hook)
        for hook in (real._post_accumulate_grad_hooks or {}).values():
            fake.register_post_accumulate_grad_hook(hook)
        return fake

    def _swap(self, value: Any, numbers: Iterator[Symbol] | None = None) -> Any:
        if isinstance(value, torch.Tensor):
            position = self.frame.position(value)
            return value if position is None else self.fakes[position]
        if isinstance(value, tuple):
            items = [self._swap(item, numbers) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return proxy(next(numbers)) if numbers and Frame.is_number(value) else value

    @contextlib.contextmanager
    def _substituted(self) -> Iterator[list[Contents]]:
        """Puts fakes and proxies into every scope. Yields what the scopes then hold."""
        frame = self.frame
        sites: dict[tuple[int, Any], list[Symbol]] = {}
        for site, symbol in zip(frame.number_sites, self.recorder.tape.inputs, strict=False):
            sites.setdefault(site, []).append(symbol)
        saved = [scope.read() for scope, _, _ in frame.scopes]
        try:
            for position, (scope, contents) in enumerate(zip(self.scopes, saved, strict=True)):
                swapped = {}
                for key, value in scope.read().items() if not isinstance(scope, GradientScope) else contents.items():
                    numbers = None if isinstance(key, torch.Tensor) else sites.get((position, key))
                    swapped[self._swap(key)] = self._swap(value, iter(numbers) if numbers else None)
                scope.write(swapped)
            yield [scope.read() for scope in self.scopes]
        finally:
            for (scope, _, _), contents in zip(frame.scopes, saved, strict=True):
                if not isinstance(scope, GradientScope):
                    scope.write(contents)

    def run(self) -> Captured:
        frame, recorder = self.frame, self.recorder
        with self._substituted() as before:
            with isolated_generators(_title(frame)), _one_tensor_at_a_time(frame.optimizers):
                with recorder.origins.watching(), recorder.fake_mode, recorder:
                    result = self.invoke(frame.arguments)
                torch.clear_autocast_cache()
            after = Frame(frame.function, frame.arguments, frame.static)
            cook = Cook(recorder, frame, self.fakes, after)
            assignments, grew = self._assignments(before, cook)
            captured = self._assemble(cook, assignments, result)
            return dataclasses.replace(captured, steady=self._steady(before)) if grew else captured

    def _assignments(self, before: Sequence[Contents], cook: Cook) -> tuple[list[Assignment], bool]:
        """What the function did to the scopes, and whether it left something there that the next call will find."""
        assignments, grew = [], False
        for position, (scope, old) in enumerate(zip(self.scopes, before, strict=True)):
            _, path, place = self.frame.scopes[position]
            new = scope.read()
            assignments += [Assignment(position, cook.recipe(key), None) for key in old.keys() - new.keys()]
            for key, value in new.items():
                if key in old and _unchanged(old[key], value):
                    continue
                assignments.append(Assignment(position, cook.recipe(key), cook.recipe(value)))
                if place is Place.ARGUMENT and not isinstance(scope, ListScope) and key in old:
                    continue
                if value is None or (key in old and _same_kind(old[key], value)):
                    continue
                grew = grew or place is not Place.ARGUMENT
                if self.repeated or (isinstance(scope, ListScope) and key not in old):
                    what = spell(path if isinstance(scope, ListScope) else (path, key))
                    raise Error(
                        f"{_title(self.frame)} changes {what} on every call, but its Python runs only once. "
                        "Return the value, or keep it in a tensor."
                    )
        return assignments, grew

    def _steady(self, before: Sequence[Contents]) -> Captured:
        """Traces the next call. It finds what this one added, but fresh arguments and gradients."""
        for scope, (_, _, place), old in zip(self.scopes, self.frame.scopes, before, strict=True):
            if place is Place.ARGUMENT or (isinstance(scope, GradientScope) and old["grad"] is not None):
                scope.write(old)
        frame = Frame(self.frame.function, self.frame.arguments, self.frame.static)
        return _Trace(frame, self.invoke, repeated=True).run()

    def _assemble(self, cook: Cook, assignments: Sequence[Assignment], result: Any) -> Captured:
        recorder, frame = self.recorder, self.frame
        recipe = cook.recipe(result, returned=True)
        host_updates = []
        for position, fake in enumerate(self.fakes):
            storage = recorder.memory.storage(fake)
            if position not in self.inputs and storage is not None and storage.host not in recorder.tape.inputs:
                update = cook.recipe(fake.detach()) if storage.host is None else number_recipe(storage.host)
                host_updates.append((position, update))
        held = [(self.fakes[position], value) for position, value in self.inputs.items()]
        held += [(fake, value) for _, fake, value in recorder.constants]
        outputs, updates = list(cook.values), {}
        for position, (fake, value) in enumerate(held):
            final = recorder.memory.read(fake) if recorder.memory.storage(fake) else value
            if final.type != value.type:
                raise Error(f"{_title(frame)} changes the shape or dtype of {value.name}. Do that before the call.")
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
        return Captured(
            key=frame.key,
            program=simplify(Program.of(inputs, outputs, updates, recorder.effects)),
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
        )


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
    return False


def _refuse_gradient(name: str) -> None:
    raise Error(
        f"backward() reaches {name}, which was computed outside the compiled function, and cannot go on from there. "
        "Compute it inside, or detach it."
    )


@contextlib.contextmanager
def _one_tensor_at_a_time(optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
    """Switches off the optimizers' own ways of fusing, which hide the arithmetic that we split and fuse."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    saved = [{name: group[name] for name in ("foreach", "fused", "capturable") if name in group} for group in groups]
    try:
        for group, options in zip(groups, saved, strict=True):
            group.update(dict.fromkeys(options, False))
        yield
    finally:
        for group, options in zip(groups, saved, strict=True):
            group.update(options)

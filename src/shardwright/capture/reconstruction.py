"""Makes a `Captured` of a finished trace: its program, and closures that rebuild its results and side effects."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardwright.capture.autograd_boundary import LOGS, AutogradInfo, gradient_targets, inspect_graph
from shardwright.capture.captured import Assignment, Captured, FlatCall, Output, Rebuild, ResultPath
from shardwright.capture.dispatch.dispatch_mode import DispatchTracer
from shardwright.capture.dispatch.function_mode import FunctionTracer
from shardwright.capture.dispatch.schemas import type_of
from shardwright.capture.dynamic.branches import behind_assumptions
from shardwright.capture.dynamic.device_scalars import DeviceScalar, is_read_from_tensor
from shardwright.capture.dynamic.host_scalars import Symbol, hint_of, symbol_of
from shardwright.capture.dynamic.size_env import env_of, sizes_of
from shardwright.capture.fakification import FakeState
from shardwright.capture.guards.access_log import Mutation, ScopeId, is_unchanged, scope_id
from shardwright.capture.guards.frame import Frame
from shardwright.capture.guards.policies import GuardSpec
from shardwright.capture.introspection.callers import Author
from shardwright.capture.introspection.objects import (
    Category,
    author_of_class,
    category_of,
    is_proxy,
    leaves_of,
    parts_of,
    with_parts,
)
from shardwright.capture.introspection.scopes import (
    Contents,
    GradientScope,
    ListScope,
    Scope,
    SetScope,
    attributes_of,
    items_of,
)
from shardwright.capture.introspection.sources import (
    Key,
    Provenance,
    Role,
    Source,
    class_of,
    device_of,
    source_name,
    state_at,
    strides_of,
)
from shardwright.capture.introspection.tensors import own_attributes
from shardwright.capture.output_aliasing import find_aliases
from shardwright.capture.side_effects import RecordedEffect
from shardwright.errors import GraphBreak
from shardwright.ir import Boundary, Number, Program, State, Value, simplify
from shardwright.ir.counts import counts_in, counts_shown
from shardwright.ops.views import reshape
from shardwright.plan.passes.masking import mask_selections
from shardwright.torch_internals import FakeTensor, pytree


def rebuild_number(number: Symbol | Number) -> Rebuild:
    if isinstance(number, Symbol):
        position = number.position
        return lambda call: call.numbers[position]
    return lambda call: number


def _scopes_of(thing: object) -> list[Scope]:
    items = items_of(thing) if category_of(thing) is Category.CONTAINER else None
    return [*([items] if items and items.container is thing else []), *attributes_of(thing)]


def _children(thing: Any) -> list[Any]:
    """What a new object is made of, one level deep."""
    category = category_of(thing)
    if category is Category.TENSOR:
        return list(own_attributes(thing).values())
    if _is_registered(thing):
        return list(pytree.SUPPORTED_NODES[type(thing)].flatten_fn(thing)[0])
    if category is Category.COMPOSITE:
        return list(parts_of(thing))
    if category in (Category.CONTAINER, Category.INSTANCE):
        return [part for scope in _scopes_of(thing) for item in scope.read().items() for part in item]
    return []


def _is_registered(thing: object) -> bool:
    return type(thing) in pytree.SUPPORTED_NODES and author_of_class(type(thing)) is not Author.PYTHON


def value_at(address: ResultPath, result: object, contents: Sequence[Contents]) -> Any:
    """What another run of the function has left at a path, given its result and what its scopes hold."""
    root, way = address
    thing = result if root is None else contents[root[0]][root[1]]
    for step in way:
        thing = _children(thing)[step]
    return thing


class Reconstructor:
    """Turns the Python values that a trace built into closures that rebuild them for each call.

    It collects the program's outputs on the way. No closure holds on to a fake tensor.
    """

    def __init__(self, recorder: DispatchTracer, before: Frame, fakes: Sequence[torch.Tensor], after: Frame) -> None:
        self._recorder, self._before, self._after = recorder, before, after
        self._inputs = {id(fake): position for position, fake in enumerate(fakes)}
        self._made: dict[tuple[int, bool], int] = {}
        self._built: dict[int, tuple[Any, Rebuild]] = {}
        self.fakes: list[torch.Tensor] = []
        self.values: list[Value] = []
        self.outputs: list[Output] = []
        self.created: dict[int, State] = {}

    def rebuild(self, thing: Any, address: ResultPath, within: tuple[int, ...] = ()) -> Rebuild:
        category = category_of(thing)
        if isinstance(thing, FakeTensor):
            return self._tensor(thing, address, within)
        if category is Category.NUMBER and isinstance(number := symbol_of(thing), Symbol) and number.depends_on_values:
            return self._counted(thing, address)
        if category is Category.NUMBER:
            return rebuild_number(symbol_of(thing))
        if type(thing) is torch.Size and any(isinstance(symbol_of(size), Symbol) for size in thing):
            sizes = [self.rebuild(size, address) for size in thing]
            return lambda call: torch.Size([size(call) for size in sizes])
        if category is not Category.VALUE and is_proxy(thing):
            thing = thing.original
            if thing is None:
                raise GraphBreak("A file that a compiled function opens cannot outlive its call. Open it outside.")
        known = self._before.object_position(thing)
        if known is not None:
            return lambda call: call.frame.objects[known]
        if category is Category.ARRAY:
            return lambda call: np.copy(thing) if type(thing) is np.ndarray else copy.copy(thing)
        if category is Category.ITERATOR:
            raise GraphBreak(
                f"A compiled function cannot hand out a {type(thing).__name__}, which runs out. Make it a list."
            )
        if id(thing) in within or not self._is_rebuilt(thing):
            return lambda call: thing
        if category is Category.COMPOSITE:
            return self._rebuilt(thing, address, within)
        if id(thing) not in self._built:
            self._built[id(thing)] = thing, _once(len(self._built), self._rebuilt(thing, address, within))
        return self._built[id(thing)][1]

    def _counted(self, number: Any, address: ResultPath) -> Rebuild:
        """A number that only the program knows leaves it as a tensor."""
        recorder, dtype = self._recorder, torch.float64 if isinstance(number, float) else torch.int64
        is_computed = isinstance(symbol := symbol_of(number), DeviceScalar)  # PyTorch would ask an integer's value.
        with recorder.fake_mode, recorder:
            fake = torch.empty(1, dtype=dtype) if is_computed else torch.full((), number, dtype=dtype)
        if is_computed:
            recorder.memory.write(fake, reshape(recorder.host_value(symbol, dtype), (1,)))
        tensor = self._tensor(fake, address, ())
        return lambda call: tensor(call).item()

    def _is_rebuilt(self, thing: object) -> bool:
        """Each call gets a new object, as in eager code, unless it may be one of PyTorch's or Python's own."""
        category = category_of(thing)
        if category is Category.COMPOSITE:
            return any(category_of(x) not in (Category.VALUE, Category.FUNCTION) for x in parts_of(thing))
        if category is Category.INSTANCE and author_of_class(type(thing)) <= Author.TORCH:
            return _is_registered(thing) or isinstance(thing, torch.nn.Module) or _is_traced(thing, set())
        return category in (Category.CONTAINER, Category.INSTANCE)

    def _parts(self, thing: object, address: ResultPath, within: tuple[int, ...]) -> list[Rebuild]:
        (root, way), within = address, (*within, id(thing))
        return [self.rebuild(child, (root, (*way, number)), within) for number, child in enumerate(_children(thing))]

    def _rebuilt(self, thing: object, address: ResultPath, within: tuple[int, ...]) -> Rebuild:
        parts, kind = self._parts(thing, address, within), type(thing)
        if _is_registered(thing):
            node = pytree.SUPPORTED_NODES[kind]
            context = node.flatten_fn(thing)[1]
            return lambda call: node.unflatten_fn([part(call) for part in parts], context)
        if kind is tuple:
            return lambda call: tuple([part(call) for part in parts])
        if kind is list:
            items = parts[1::2]
            return lambda call: [item(call) for item in items]
        if kind is dict:
            pairs = list(zip(parts[::2], parts[1::2], strict=True))
            return lambda call: {key(call): value(call) for key, value in pairs}
        if category_of(thing) is Category.COMPOSITE:
            like = with_parts(thing, [None] * len(parts)) if isinstance(thing, tuple) else thing
            return lambda call: with_parts(like, [part(call) for part in parts])
        shell, counts = _emptied(thing), [len(scope.read()) for scope in _scopes_of(thing)]

        def build(call: FlatCall) -> Any:
            built, values = _emptied(shell), (part(call) for part in parts)
            for scope, count in zip(_scopes_of(built), counts, strict=True):
                scope.write({next(values): next(values) for _ in range(count)})
            return built

        return build

    def _tensor(self, fake: torch.Tensor, address: ResultPath, within: tuple[int, ...]) -> Rebuild:
        """State that is returned is an output too, which serves as a whole copy if the state is split."""
        position, returned = self._inputs.get(id(fake)), address[0] is None
        if position is not None and not (returned and self._before.roles[position] in (Role.STATE, Role.GRADIENT)):
            return lambda call: call.frame.tensors[position]
        region = None if returned else self._after.position(fake)
        role = Role.DATA if region is None else self._after.roles[region]
        storage, dtype = self._recorder.memory.storage(fake), fake.dtype
        if role is Role.HOST and storage is not None and storage.host is not None:
            number = rebuild_number(storage.host)
            return lambda call: torch.tensor(number(call), dtype=dtype, device="cpu")
        state = role in (Role.STATE, Role.GRADIENT)
        output = self._made.setdefault((id(fake), state), len(self.values))
        if output == len(self.values):
            self.values.append(self._recorder.memory.read(fake))
            self.fakes.append(fake)
            role, device = role if state else Role.DATA, self._recorder.home_of(fake, state)
            if state and (env := env_of([fake])):  # State has one shape, by which it is sharded and saved.
                env.fix(sizes_of((*fake.shape, *fake.stride())))
                if counts_in(sizes_of(fake.shape)):
                    line = next(line for made, line in reversed(self._recorder.made) if made() is fake)
                    raise GraphBreak(
                        f"{line}: the size of this tensor depends on values, so it cannot be kept as a buffer or as an "
                        "optimizer's state. Return it instead."
                    )
            self.outputs.append(Output(role, sizes_of(fake.stride()), device, fake.requires_grad, address))
            if state and region is not None:
                self.created[output] = state_at(self._after.tensor_sources[region], role, fake)
        kind, names = class_of(fake), list(own_attributes(fake))
        if position is not None or id(fake) in within or (kind is torch.Tensor and not names):
            return lambda call: call.outputs[output]
        parts = self._parts(fake, address, within)

        def with_attributes(call: FlatCall) -> torch.Tensor:
            tensor = call.outputs[output]
            tensor.__class__ = kind if type(tensor) is torch.Tensor else type(tensor)
            vars(tensor).update(zip(names, [part(call) for part in parts], strict=True))
            return tensor

        return with_attributes


def _once(number: int, rebuild: Rebuild) -> Rebuild:
    """An object that the function leaves in two places is rebuilt once for each call."""

    def build(call: FlatCall) -> Any:
        if number not in call.built:
            call.built[number] = rebuild(call)
        return call.built[number]

    return build


def _emptied(thing: object) -> Any:
    """An object of the same class that holds nothing."""
    if category_of(thing) is Category.INSTANCE and not isinstance(thing, BaseException):
        return object.__new__(type(thing))
    shell = copy.copy(thing)
    for scope in _scopes_of(shell):
        scope.write({})
    return shell


def _is_traced(thing: object, seen: set[int]) -> bool:
    if isinstance(thing, FakeTensor) or isinstance(symbol_of(thing), Symbol):
        return True
    if id(thing) in seen:
        return False
    seen.add(id(thing))
    return any(_is_traced(child, seen) for child in _children(thing))


def varies(thing: object, within: tuple[int, ...] = ()) -> bool:
    """Whether it holds a number or a shape that differs from call to call. No other trace knows its symbols."""
    if isinstance(thing, FakeTensor):
        return bool(thing._has_symbolic_sizes_strides)
    if isinstance(symbol_of(thing), Symbol):
        return True
    if id(thing) in within or isinstance(thing, torch.nn.Module | torch.optim.Optimizer):
        return False
    parts = thing if type(thing) is torch.Size else _children(thing)
    return any(varies(part, (*within, id(thing))) for part in parts)


_WITH_INPUTS = (Provenance.OPTIMIZER, Provenance.OPTIMIZER_STATE)
"""A trace makes new symbols for the numbers there."""
_NOWHERE: ResultPath = ((-1, None), ())
"""The path of gradients and optimizer state, which only a function that trains leaves behind."""


class CapturedBuilder:
    def __init__(
        self, frame: Frame, fake_state: FakeState, function_tracer: FunctionTracer, title: str, repeated: bool
    ) -> None:
        """The frame follows the capture's spec, and holds the real tensors again."""
        self.frame, self.fake_state, self.function_tracer = frame, fake_state, function_tracer
        self.recorder, self.title, self.repeated = fake_state.recorder, title, repeated
        self.fakes: list[torch.Tensor] = [fake_state.proxies[id(real)] for real in frame.tensors]
        self.regions: dict[ScopeId, Provenance] = {}
        """The region of each scope that the function may have changed."""
        self.creates_state = False
        """Whether the function leaves something behind that the next call will find."""

    def captured(
        self,
        key: Key,
        spec: GuardSpec,
        symbols: list[Symbol],
        after: Frame,
        result: object,
        changes: Sequence[Mutation],
    ) -> Captured:
        recorder, frame, fake_state = self.recorder, self.frame, self.fake_state
        hosts = [fake_state.symbols[id(fake)] for fake in self.fakes if id(fake) in fake_state.symbols]
        used = {symbol_of(x) for x in fake_state.log.used.values() if type(symbol_of(x)) is Symbol}
        recorder.keep_symbols([*symbols, *hosts], used)
        positions = sorted(range(len(self.fakes)), key=frame.ranks.__getitem__)
        inputs = {p: fake_state.values[id(self.fakes[p])] for p in positions if id(self.fakes[p]) in fake_state.values}
        for position, value in inputs.items():
            value.name = source_name(frame.tensor_sources[position])
        results = Reconstructor(recorder, frame, self.fakes, after)
        assignments = self._assignments([change for change in changes if not self._only_appends(change)], results)
        appends = tuple(self._append(change, results) for change in changes if self._only_appends(change))
        effects = tuple(_repeated(effect, results) for effect in fake_state.effects.recorded)
        rebuild = results.rebuild(result, (None, ()))
        host_updates = []
        for position, fake in enumerate(self.fakes):
            storage = recorder.memory.storage(fake)
            if position not in inputs and storage is not None and storage.host not in hosts:
                update = (
                    results.rebuild(fake.detach(), _NOWHERE) if storage.host is None else rebuild_number(storage.host)
                )
                host_updates.append((position, update))
        held = [(self.fakes[position], value) for position, value in inputs.items()]
        held += [(fake, value) for _, fake, value in recorder.constants]
        outputs, updates = list(results.values), {}
        for position, (fake, value) in enumerate(held):
            final = recorder.memory.read(fake) if recorder.memory.storage(fake) else value
            if final.type != value.type:
                raise GraphBreak(f"{self.title} changes the shape or dtype of {value.name}. Do that before the call.")
            if final is not value:
                updates[len(outputs)] = position
                outputs.append(final)
        fake_state.require_among(self.fakes, self.title)
        values = [value for _, value in held] + list(recorder.host_inputs.values())
        values += [recorder.draws.seed] if recorder.draws.any else []
        reals = [frame.tensors[position] for position in inputs] + [real for real, _, _ in recorder.constants]
        state = {
            number: state_at(frame.tensor_sources[position], frame.roles[position], frame.tensors[position])
            for number, position in enumerate(inputs)
            if frame.roles[position] is not Role.DATA
        }
        program = behind_assumptions(mask_selections(simplify(Program.of(values, outputs, updates, recorder.effects))))
        views = find_aliases(
            results.fakes, [output.role for output in results.outputs], [fake for fake, _ in held], recorder.memory
        )
        if counts_in(views) - counts_shown(results.values).keys():
            raise GraphBreak(f"{self.title} returns a view whose place depends on a tensor's values. Return a clone.")
        storages = [(position, fake_state.storages[id(self.fakes[position])]) for position in inputs]
        return Captured(
            key=key,
            spec=spec,
            program=program,
            boundary=Boundary(state, results.created),
            tape=recorder.tape,
            tensors=tuple(inputs),
            constants=tuple(real for real, _, _ in recorder.constants),
            layouts=tuple(
                (fake_state.strides.get(id(fake)) or strides_of(x), device_of(x))
                for (fake, _), x in zip(held, reals, strict=True)
            ),
            numbers=tuple(symbol.position for symbol, _ in recorder.host_inputs),
            random=recorder.draws.any,
            outputs=tuple(results.outputs),
            views=views,
            host_updates=tuple(host_updates),
            assignments=tuple(assignments),
            appends=appends,
            reads=fake_state.reads.count,
            effects=effects,
            result=rebuild,
            rebound=tuple(
                (position, storage.base is not inputs[position])
                for position, storage in storages
                if storage and recorder.memory.storage(self.fakes[position]) is not storage
            ),
            has_subclasses=any(class_of(x) not in (torch.Tensor, torch.nn.Parameter) for x in reals),
            graph=self._graph(results, program, inputs, bool(host_updates), changes),
        )

    def lasting(self, changes: Sequence[Mutation]) -> list[Mutation]:
        """The part of the changes that every next call finds, whatever this one's sizes and numbers are."""
        kept = []
        for scope, old, new, order in (change for change in changes if not self._only_appends(change)):
            if (region := self.regions[scope_id(scope)]) is not Provenance.ARGUMENT:
                varying = [key for key, value in new.items() if region not in _WITH_INPUTS and varies(value)]
                old, new = ({key: x for key, x in each.items() if key not in varying} for each in (old, new))
                kept.append(Mutation(scope, old, new, order))
        return kept

    def _only_appends(self, change: Mutation) -> bool:
        record = self.fake_state.log.records.get(scope_id(change.scope))
        return record is not None and record.grows and not record.is_read

    def _append(self, change: Mutation, results: Reconstructor) -> tuple[int, Rebuild]:
        if (position := self.frame.object_position(change.scope.container)) is None:
            raise GraphBreak(f"{self.title} appends to a list that a later call could not find.")
        return position, results.rebuild(tuple(change.new.values()), _NOWHERE)

    def _require_input(self, path: Source, old: object, new: object) -> None:
        """For a value outside the arguments, which is a constant. A new one in each call would be captured anew."""
        is_used = any(id(x) in self.fake_state.log.used for x in leaves_of(old) if category_of(x) is Category.NUMBER)
        if is_used and any(is_read_from_tensor(symbol_of(x)) for x in leaves_of(new)):
            raise GraphBreak(
                f"{self.title} reads {source_name(path)}, and changes it on every call. Keep it in a tensor, or in "
                "an argument."
            )

    def _assignments(self, changes: Sequence[Mutation], results: Reconstructor) -> list[Assignment]:
        """Turns the trace's mutations into assignments that each call repeats, or refuses them."""
        frame, assignments = self.frame, []
        homes = {scope_id(scope): (n, path, region) for n, (scope, path, region) in enumerate(frame.scopes)}
        for number, (fake, path, role) in enumerate(zip(self.fakes, frame.tensor_sources, frame.roles, strict=True)):
            region = Provenance.ARGUMENT if role is Role.DATA else Provenance.MODULE
            homes[id(fake), GradientScope] = len(frame.scopes) + number, path, region
            if (attributes := homes.get((id(vars(frame.tensors[number])), Scope))) is not None:
                homes[id(vars(fake)), Scope] = attributes[0], path, region
        self.regions = {token: region for token, (_, _, region) in homes.items()}
        for scope, old, new, _ in changes:
            if scope_id(scope) not in homes:
                raise GraphBreak(
                    f"{self.title} changes Python state in a way that cannot be repeated. If it does so in its "
                    "backward pass, call backward() inside the compiled function."
                )
            position, path, region = homes[scope_id(scope)]
            if not (old or new):
                raise GraphBreak(
                    f"{self.title} changes the order of {source_name(path)}, but its Python runs only once."
                )
            on_tensor, grows = isinstance(scope, GradientScope), isinstance(scope, ListScope | SetScope)
            if not on_tensor:
                assignments += [
                    Assignment(position, results.rebuild(key, _NOWHERE), None) for key in old if key not in new
                ]
            for key, value in new.items():
                address = _NOWHERE if on_tensor or isinstance(key, torch.Tensor) else ((position, key), ())
                assignments.append(
                    Assignment(position, results.rebuild(key, _NOWHERE), results.rebuild(value, address))
                )
                if region is Provenance.ARGUMENT and not grows:
                    continue
                if value is None or (key in old and _same_kind(old[key], value)):
                    continue
                if region not in _WITH_INPUTS and not (grows and key not in old) and varies(value):
                    self._require_input((path, key), old.get(key), value)
                    continue
                self.creates_state = self.creates_state or region is not Provenance.ARGUMENT
                if (self.repeated and not on_tensor) or (isinstance(scope, ListScope) and key not in old):
                    raise GraphBreak(
                        f"{self.title} changes {source_name(path if grows else (path, key))} on every call, "
                        "but its Python "
                        "runs only once. Return the value, or keep it in a tensor."
                    )
        return assignments

    def _graph(
        self,
        results: Reconstructor,
        program: Program,
        inputs: dict[int, Value],
        steps_optimizer: bool,
        changes: Sequence[Mutation],
    ) -> AutogradInfo:
        positions, differentiates = list(inputs), self.function_tracer.differentiated
        if any(position >= len(positions) for position in program.updates.values()):
            return AutogradInfo(refusal="overwrites a tensor that it neither receives nor names")
        written = [self.fakes[positions[position]] for position in program.updates.values()]
        flags = [change for change in changes if isinstance(change.scope, GradientScope)]
        for change in flags:
            change.apply()
        try:
            trains = (
                self.function_tracer.accumulated
                or steps_optimizer
                or (differentiates and any(x.is_leaf and x.requires_grad for x in written))
            )
            if not trains and (self.fake_state.reads.count or any(map(self._only_appends, changes))):
                if any(x.requires_grad for x in (*results.fakes, *(x for x in written if not x.is_leaf))):
                    raise GraphBreak(f"{self.title} {LOGS}, and has results that a backward pass may go through.")
                return AutogradInfo(refusal=LOGS)
            if trains or any(output.address[0] == _NOWHERE[0] for output in results.outputs):
                return AutogradInfo(refusal="trains, by calling backward() or updating its parameters")
            read = {position for position, value in inputs.items() if program.users[value]}
            entries = {position: (fake, self.fake_state.nodes[id(fake)]) for position, fake in enumerate(self.fakes)}
            reaches = gradient_targets([*results.fakes, *written], entries, read)
        finally:
            for change in flags:
                change.revert()
        if reaches is None:
            return AutogradInfo(refusal="hands out a new tensor that requires a gradient")
        for number, x in enumerate(written, len(results.fakes)):
            reaches[number] = frozenset() if x.is_leaf else reaches[number]
        tracer, count = self.function_tracer, len(results.fakes)
        is_custom, interior = inspect_graph([*results.fakes, *written], {*self.fake_state.nodes.values()})
        return AutogradInfo(
            tuple(reaches),
            differentiates,
            runs_python=tracer.has_hooks or is_custom,
            retains_gradients=tracer.retains_gradients,
            interior=tuple(number for number in interior if number < count),
        )


def _repeated(effect: RecordedEffect, results: Reconstructor) -> Rebuild:
    function, arguments = effect.function, results.rebuild(effect.arguments, _NOWHERE)
    return lambda call: function(*arguments(call))


def _same_kind(old: Any, new: Any) -> bool:
    """Whether a program that was captured with `old` in some place serves for `new` too."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return type_of(old) == type_of(new)
    if isinstance(symbol_of(old), Symbol):
        return type(hint_of(old)) is type(hint_of(new))
    if type(old) is type(new) and isinstance(new, list | tuple) and len(old) == len(new):
        return all(is_unchanged(a, b) or _same_kind(a, b) for a, b in zip(old, new, strict=True))
    return type(old) is type(new) and isinstance(new, dict) and not (old or new)

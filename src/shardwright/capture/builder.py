"""Makes a `Captured` of a finished trace: its program, the changes that each call repeats, and its autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwright.capture.autograd_boundary import LOGS, AutogradInfo, gradient_targets, inspect_graph
from shardwright.capture.captured import Assignment, Captured, Rebuild, ResultPath
from shardwright.capture.dispatch.function_mode import FunctionTracer
from shardwright.capture.dispatch.schemas import type_of
from shardwright.capture.dynamic.branches import behind_assumptions
from shardwright.capture.dynamic.device_scalars import is_read_from_tensor
from shardwright.capture.dynamic.host_scalars import Symbol, hint_of, symbol_of
from shardwright.capture.fakification import FakeState
from shardwright.capture.guards.access_log import Mutation, ScopeId, is_unchanged, scope_id
from shardwright.capture.guards.frame import Frame
from shardwright.capture.guards.policies import GuardSpec
from shardwright.capture.introspection.objects import Category, category_of, leaves_of
from shardwright.capture.introspection.scopes import GradientScope, ListScope, Scope, SetScope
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
from shardwright.capture.output_aliasing import find_aliases
from shardwright.capture.reconstruction import Reconstructor, rebuild_number, varies
from shardwright.capture.side_effects import RecordedEffect
from shardwright.errors import GraphBreak
from shardwright.ir import Boundary, Program, Value, simplify
from shardwright.ir.counts import counts_in, counts_shown
from shardwright.plan.passes.masking import mask_selections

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

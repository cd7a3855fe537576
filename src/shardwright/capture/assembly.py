"""Makes a `Captured` of a finished trace: its program, and the recipes for all that it did in Python."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwright.capture.arguments import type_of
from shardwright.capture.branches import behind_assumptions
from shardwright.capture.captured import Address, Assignment, Captured, Recipe
from shardwright.capture.crossings import Graph, reaches_of
from shardwright.capture.effects import Effect
from shardwright.capture.frame import Frame
from shardwright.capture.guards.journal import Change, Token, is_unchanged, token_of
from shardwright.capture.guards.reads import Script
from shardwright.capture.host import Symbol, hint_of, symbol_of
from shardwright.capture.interception import Interception
from shardwright.capture.keys import Key, Place, Role, class_of, device_of, spell, strides_of
from shardwright.capture.recipes import Cook, number_recipe
from shardwright.capture.scopes import GradientScope, ListScope, Scope, SetScope
from shardwright.capture.stand_ins import StandIns
from shardwright.capture.views import views_among
from shardwright.errors import Error
from shardwright.ir import Boundary, Program, Value, simplify

_NOWHERE: Address = ((-1, None), ())
"""Of gradients and of optimizers' state, which only a function that trains leaves behind."""


class Assembly:
    def __init__(
        self, frame: Frame, stand_ins: StandIns, interception: Interception, title: str, repeated: bool
    ) -> None:
        """The frame follows the capture's script, and holds the real tensors again."""
        self.frame, self.stand_ins, self.interception = frame, stand_ins, interception
        self.recorder, self.title, self.repeated = stand_ins.recorder, title, repeated
        self.fakes: list[torch.Tensor] = [stand_ins.twins[id(real)] for real in frame.tensors]
        self.places: dict[Token, Place] = {}
        """Of each scope that the function may have changed."""
        self.lasting = False
        """Whether the function leaves something behind that the next call will find."""

    def captured(
        self, key: Key, script: Script, symbols: list[Symbol], after: Frame, result: Any, changes: Sequence[Change]
    ) -> Captured:
        recorder, frame, stand_ins = self.recorder, self.frame, self.stand_ins
        hosts = [stand_ins.symbols[id(fake)] for fake in self.fakes if id(fake) in stand_ins.symbols]
        used = {symbol_of(x) for x in stand_ins.journal.used.values() if type(symbol_of(x)) is Symbol}
        recorder.keep_symbols([*symbols, *hosts], used)
        positions = sorted(range(len(self.fakes)), key=frame.ranks.__getitem__)
        inputs = {p: stand_ins.values[id(self.fakes[p])] for p in positions if id(self.fakes[p]) in stand_ins.values}
        for position, value in inputs.items():
            value.name = spell(frame.tensor_paths[position])
        cook = Cook(recorder, frame, self.fakes, after)
        assignments = self._assignments(changes, cook)
        effects = tuple(_repeated(effect, cook) for effect in stand_ins.effects.held)
        recipe = cook.recipe(result, (None, ()))
        host_updates = []
        for position, fake in enumerate(self.fakes):
            storage = recorder.memory.storage(fake)
            if position not in inputs and storage is not None and storage.host not in hosts:
                update = cook.recipe(fake.detach(), _NOWHERE) if storage.host is None else number_recipe(storage.host)
                host_updates.append((position, update))
        held = [(self.fakes[position], value) for position, value in inputs.items()]
        held += [(fake, value) for _, fake, value in recorder.constants]
        outputs, updates = list(cook.values), {}
        for position, (fake, value) in enumerate(held):
            final = recorder.memory.read(fake) if recorder.memory.storage(fake) else value
            if final.type != value.type:
                raise Error(f"{self.title} changes the shape or dtype of {value.name}. Do that before the call.")
            if final is not value:
                updates[len(outputs)] = position
                outputs.append(final)
        stand_ins.require_among(self.fakes, self.title)
        values = [value for _, value in held] + list(recorder.host_inputs.values())
        values += [recorder.draws.seed] if recorder.draws.any else []
        reals = [frame.tensors[position] for position in inputs] + [real for real, _, _ in recorder.constants]
        roles = [frame.roles[position] for position in inputs]
        gradients = [value.name for value, role in zip(values, roles, strict=False) if role is Role.GRADIENT]
        gradients += [name for output, name in cook.created.items() if cook.outputs[output].role is Role.GRADIENT]
        state = frozenset(position for position, role in enumerate(roles) if role is not Role.DATA)
        program = behind_assumptions(simplify(Program.of(values, outputs, updates, recorder.effects)))
        storages = [(position, stand_ins.storages[id(self.fakes[position])]) for position in inputs]
        return Captured(
            key=key,
            script=script,
            program=program,
            boundary=Boundary(state, cook.created, frozenset(gradients)),
            tape=recorder.tape,
            tensors=tuple(inputs),
            constants=tuple(real for real, _, _ in recorder.constants),
            layouts=tuple((strides_of(x), device_of(x)) for x in reals),
            numbers=tuple(symbol.position for symbol, _ in recorder.host_inputs),
            random=recorder.draws.any,
            outputs=tuple(cook.outputs),
            views=views_among(cook.fakes, cook.outputs, [fake for fake, _ in held], recorder.memory),
            host_updates=tuple(host_updates),
            assignments=tuple(assignments),
            effects=effects,
            result=recipe,
            rebound=tuple(
                (position, storage.base is not inputs[position])
                for position, storage in storages
                if storage and recorder.memory.storage(self.fakes[position]) is not storage
            ),
            has_subclasses=any(class_of(x) not in (torch.Tensor, torch.nn.Parameter) for x in reals),
            graph=self._graph(cook, program, inputs, bool(host_updates), changes),
        )

    def _assignments(self, changes: Sequence[Change], cook: Cook) -> list[Assignment]:
        """What the function did to the scopes."""
        frame, assignments = self.frame, []
        homes = {token_of(scope): (n, path, place) for n, (scope, path, place) in enumerate(frame.scopes)}
        for number, (fake, path, role) in enumerate(zip(self.fakes, frame.tensor_paths, frame.roles, strict=True)):
            place = Place.ARGUMENT if role is Role.DATA else Place.MODULE
            homes[id(fake), GradientScope] = len(frame.scopes) + number, path, place
            if (attributes := homes.get((id(vars(frame.tensors[number])), Scope))) is not None:
                homes[id(vars(fake)), Scope] = attributes[0], path, place
        self.places = {token: place for token, (_, _, place) in homes.items()}
        for scope, old, new, _ in changes:
            if token_of(scope) not in homes:
                raise Error(
                    f"{self.title} changes Python state in a way that cannot be repeated. If it does so in its "
                    "backward pass, call backward() inside the compiled function."
                )
            position, path, place = homes[token_of(scope)]
            if not (old or new):
                raise Error(f"{self.title} changes the order of {spell(path)}, but its Python runs only once.")
            on_tensor, grows = isinstance(scope, GradientScope), isinstance(scope, ListScope | SetScope)
            if not on_tensor:
                assignments += [Assignment(position, cook.recipe(key, _NOWHERE), None) for key in old if key not in new]
            for key, value in new.items():
                address = _NOWHERE if on_tensor or isinstance(key, torch.Tensor) else ((position, key), ())
                assignments.append(Assignment(position, cook.recipe(key, _NOWHERE), cook.recipe(value, address)))
                if place is Place.ARGUMENT and not grows:
                    continue
                if value is None or (key in old and _same_kind(old[key], value)):
                    continue
                self.lasting = self.lasting or place is not Place.ARGUMENT
                if (self.repeated and not on_tensor) or (isinstance(scope, ListScope) and key not in old):
                    raise Error(
                        f"{self.title} changes {spell(path if grows else (path, key))} on every call, but its Python "
                        "runs only once. Return the value, or keep it in a tensor."
                    )
        return assignments

    def _graph(
        self, cook: Cook, program: Program, inputs: dict[int, Value], steps_optimizer: bool, changes: Sequence[Change]
    ) -> Graph:
        positions, differentiates = list(inputs), self.interception.differentiated
        if any(position >= len(positions) for position in program.updates.values()):
            return Graph(refusal="overwrites a tensor that it neither receives nor names")
        written = [self.fakes[positions[position]] for position in program.updates.values()]
        flags = [change for change in changes if isinstance(change.scope, GradientScope)]
        for change in flags:
            change.apply()
        try:
            if (
                self.interception.accumulated
                or steps_optimizer
                or (differentiates and any(x.is_leaf and x.requires_grad for x in written))
                or any(output.address[0] == _NOWHERE[0] for output in cook.outputs)
            ):
                return Graph(refusal="trains, by calling backward() or updating its parameters")
            read = {position for position, value in inputs.items() if program.users[value]}
            entries = {position: (fake, self.stand_ins.nodes[id(fake)]) for position, fake in enumerate(self.fakes)}
            reaches = reaches_of([*cook.fakes, *written], entries, read)
        finally:
            for change in flags:
                change.revert()
        if reaches is None:
            return Graph(refusal="hands out a new tensor that requires a gradient")
        for number, x in enumerate(written, len(cook.fakes)):
            reaches[number] = frozenset() if x.is_leaf else reaches[number]
        return Graph(tuple(reaches), differentiates)


def _repeated(effect: Effect, cook: Cook) -> Recipe:
    function, arguments = effect.function, cook.recipe(effect.arguments, _NOWHERE)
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

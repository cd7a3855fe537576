"""Turns the Python values that a traced function built into recipes that build them again for each call."""

import copy
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from shardwright.capture.captured import Address, Output, Recipe
from shardwright.capture.code import slots_of
from shardwright.capture.frame import Frame
from shardwright.capture.host import Symbol, symbol_of
from shardwright.capture.keys import Role, spell
from shardwright.capture.recorder import Recorder
from shardwright.capture.scopes import Contents, SlotScope
from shardwright.ir import Number, Value


def number_recipe(number: Symbol | Number) -> Recipe:
    if isinstance(number, Symbol):
        position = number.position
        return lambda call: call.numbers[position]
    return lambda call: number


def _attributes(thing: Any) -> Contents:
    return {**getattr(thing, "__dict__", {}), **SlotScope(thing).read()}


def _replaced(thing: Any, attributes: Contents) -> Any:
    twin, slots = copy.copy(thing), slots_of(thing)
    SlotScope(twin).write({name: value for name, value in attributes.items() if name in slots})
    getattr(twin, "__dict__", {}).update({name: value for name, value in attributes.items() if name not in slots})
    return twin


def follow(address: Address, result: Any, contents: Sequence[Contents]) -> Any:
    """What another run of the function has left at an address, given its result and what its scopes hold."""
    root, way = address
    thing = result if root is None else contents[root[0]][root[1]]
    for step in way:
        thing = pytree.tree_leaves(thing)[step] if isinstance(step, int) else _attributes(thing)[step]
    return thing


class Cook:
    """Collects the program's outputs on the way. No recipe holds on to a fake tensor."""

    def __init__(self, recorder: Recorder, before: Frame, fakes: Sequence[torch.Tensor], after: Frame) -> None:
        self._recorder, self._before, self._after = recorder, before, after
        self._inputs = {id(fake): position for position, fake in enumerate(fakes)}
        self._made: dict[tuple[int, bool], int] = {}
        self.fakes: list[torch.Tensor] = []
        self.values: list[Value] = []
        self.outputs: list[Output] = []
        self.created: dict[int, str] = {}

    def recipe(self, thing: Any, address: Address, within: tuple[int, ...] = ()) -> Recipe:
        if isinstance(thing, FakeTensor):
            return self._tensor(thing, address)
        if isinstance(symbol_of(thing), Symbol):
            return number_recipe(symbol_of(thing))
        known = self._before.object_position(thing)
        if known is not None:
            return lambda call: call.frame.objects[known]
        if id(thing) in within or isinstance(thing, type | types.ModuleType | types.FunctionType | torch.Tensor):
            return lambda call: thing
        within, (root, way) = (*within, id(thing)), address
        leaves, spec = pytree.tree_flatten(thing)
        if not spec.is_leaf():
            parts = [self.recipe(leaf, (root, (*way, number)), within) for number, leaf in enumerate(leaves)]
            if (kind := type(thing)) in (list, tuple) and [*map(id, thing)] == [*map(id, leaves)]:
                return lambda call: kind([part(call) for part in parts])
            return lambda call: pytree.tree_unflatten([part(call) for part in parts], spec)
        if not self._is_traced(thing, set()):
            return lambda call: thing
        attributes = {name: self.recipe(x, (root, (*way, str(name))), within) for name, x in _attributes(thing).items()}
        shell = _replaced(thing, dict.fromkeys(attributes))
        return lambda call: _replaced(shell, {name: part(call) for name, part in attributes.items()})

    def _is_traced(self, thing: Any, seen: set[int]) -> bool:
        if isinstance(thing, FakeTensor) or isinstance(symbol_of(thing), Symbol):
            return True
        if id(thing) in seen or isinstance(thing, type | types.ModuleType | types.FunctionType):
            return False
        seen.add(id(thing))
        return any(self._is_traced(leaf, seen) for leaf in pytree.tree_leaves(_attributes(thing)))

    def _tensor(self, fake: torch.Tensor, address: Address) -> Recipe:
        """State that is returned is handed over as a whole copy."""
        position, returned = self._inputs.get(id(fake)), address[0] is None
        if position is not None and not (returned and self._before.roles[position] in (Role.STATE, Role.GRADIENT)):
            return lambda call: call.frame.tensors[position]
        place = None if returned else self._after.position(fake)
        role = Role.DATA if place is None else self._after.roles[place]
        storage, dtype = self._recorder.memory.storage(fake), fake.dtype
        if role is Role.HOST and storage is not None and storage.host is not None:
            number = number_recipe(storage.host)
            return lambda call: torch.tensor(number(call), dtype=dtype, device="cpu")
        state = role in (Role.STATE, Role.GRADIENT)
        output = self._made.setdefault((id(fake), state), len(self.values))
        if output == len(self.values):
            self.values.append(self._recorder.memory.read(fake))
            self.fakes.append(fake)
            role = role if state else Role.DATA
            self.outputs.append(Output(role, fake.stride(), fake.device, fake.requires_grad, address))
            if state and place is not None:
                self.created[output] = spell(self._after.tensor_paths[place])
        return lambda call: call.outputs[output]

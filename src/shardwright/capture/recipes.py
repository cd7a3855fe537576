"""Turns the Python values that a traced function built into recipes that build them again for each call."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from shardwright.capture.captured import Address, Call, Output, Recipe
from shardwright.capture.code import Author
from shardwright.capture.frame import Frame
from shardwright.capture.host import Symbol, symbol_of
from shardwright.capture.keys import Role, class_of, spell
from shardwright.capture.objects import Category, author_of_class, category_of, parts_of, with_parts
from shardwright.capture.recorder import Recorder
from shardwright.capture.scopes import Contents, Scope, attributes_of, items_of
from shardwright.capture.tensors import own_attributes
from shardwright.errors import Error
from shardwright.ir import Number, Value


def number_recipe(number: Symbol | Number) -> Recipe:
    if isinstance(number, Symbol):
        position = number.position
        return lambda call: call.numbers[position]
    return lambda call: number


def _scopes_of(thing: Any) -> list[Scope]:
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


def _is_registered(thing: Any) -> bool:
    return type(thing) in pytree.SUPPORTED_NODES and author_of_class(type(thing)) is not Author.PYTHON


def follow(address: Address, result: Any, contents: Sequence[Contents]) -> Any:
    """What another run of the function has left at an address, given its result and what its scopes hold."""
    root, way = address
    thing = result if root is None else contents[root[0]][root[1]]
    for step in way:
        thing = _children(thing)[step]
    return thing


class Cook:
    """Collects the program's outputs on the way. No recipe holds on to a fake tensor."""

    def __init__(self, recorder: Recorder, before: Frame, fakes: Sequence[torch.Tensor], after: Frame) -> None:
        self._recorder, self._before, self._after = recorder, before, after
        self._inputs = {id(fake): position for position, fake in enumerate(fakes)}
        self._made: dict[tuple[int, bool], int] = {}
        self._built: dict[int, tuple[Any, Recipe]] = {}
        self.fakes: list[torch.Tensor] = []
        self.values: list[Value] = []
        self.outputs: list[Output] = []
        self.created: dict[int, str] = {}

    def recipe(self, thing: Any, address: Address, within: tuple[int, ...] = ()) -> Recipe:
        category = category_of(thing)
        if isinstance(thing, FakeTensor):
            return self._tensor(thing, address, within)
        if category is Category.NUMBER:
            return number_recipe(symbol_of(thing))
        if category is not Category.VALUE and hasattr(type(thing), "_stands_for"):
            thing = thing.original
            if thing is None:
                raise Error("A file that a compiled function opens cannot outlive its call. Open it outside.")
        known = self._before.object_position(thing)
        if known is not None:
            return lambda call: call.frame.objects[known]
        if category is Category.ARRAY:
            return lambda call: np.copy(thing) if type(thing) is np.ndarray else copy.copy(thing)
        if category is Category.ITERATOR:
            raise Error(
                f"A compiled function cannot hand out a {type(thing).__name__}, which runs out. Make it a list."
            )
        if id(thing) in within or not self._is_rebuilt(thing):
            return lambda call: thing
        if category is Category.COMPOSITE:
            return self._rebuilt(thing, address, within)
        if id(thing) not in self._built:
            self._built[id(thing)] = thing, _once(len(self._built), self._rebuilt(thing, address, within))
        return self._built[id(thing)][1]

    def _is_rebuilt(self, thing: Any) -> bool:
        """Each call gets a new object, as in eager code, unless it may be one of PyTorch's or Python's own."""
        category = category_of(thing)
        if category is Category.COMPOSITE:
            return any(category_of(x) not in (Category.VALUE, Category.FUNCTION) for x in parts_of(thing))
        if category is Category.INSTANCE and author_of_class(type(thing)) <= Author.TORCH:
            return _is_registered(thing) or isinstance(thing, torch.nn.Module) or _is_traced(thing, set())
        return category in (Category.CONTAINER, Category.INSTANCE)

    def _parts(self, thing: Any, address: Address, within: tuple[int, ...]) -> list[Recipe]:
        (root, way), within = address, (*within, id(thing))
        return [self.recipe(child, (root, (*way, number)), within) for number, child in enumerate(_children(thing))]

    def _rebuilt(self, thing: Any, address: Address, within: tuple[int, ...]) -> Recipe:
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

        def build(call: Call) -> Any:
            built, values = _emptied(shell), (part(call) for part in parts)
            for scope, count in zip(_scopes_of(built), counts, strict=True):
                scope.write({next(values): next(values) for _ in range(count)})
            return built

        return build

    def _tensor(self, fake: torch.Tensor, address: Address, within: tuple[int, ...]) -> Recipe:
        """State that is returned is an output too, which serves as a whole copy if the state is split."""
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
            role, device = role if state else Role.DATA, self._recorder.home_of(fake, state)
            self.outputs.append(Output(role, fake.stride(), device, fake.requires_grad, address))
            if state and place is not None:
                self.created[output] = spell(self._after.tensor_paths[place])
        kind, names = class_of(fake), list(own_attributes(fake))
        if position is not None or id(fake) in within or (kind is torch.Tensor and not names):
            return lambda call: call.outputs[output]
        parts = self._parts(fake, address, within)

        def dressed(call: Call) -> torch.Tensor:
            tensor = call.outputs[output]
            tensor.__class__ = kind if type(tensor) is torch.Tensor else type(tensor)
            vars(tensor).update(zip(names, [part(call) for part in parts], strict=True))
            return tensor

        return dressed


def _once(number: int, recipe: Recipe) -> Recipe:
    """An object that the function leaves in two places is one object."""

    def build(call: Call) -> Any:
        if number not in call.built:
            call.built[number] = recipe(call)
        return call.built[number]

    return build


def _emptied(thing: Any) -> Any:
    """An object of the same class that holds nothing."""
    if category_of(thing) is Category.INSTANCE and not isinstance(thing, BaseException):
        return object.__new__(type(thing))
    shell = copy.copy(thing)
    for scope in _scopes_of(shell):
        scope.write({})
    return shell


def _is_traced(thing: Any, seen: set[int]) -> bool:
    if isinstance(thing, FakeTensor) or isinstance(symbol_of(thing), Symbol):
        return True
    if id(thing) in seen:
        return False
    seen.add(id(thing))
    return any(_is_traced(child, seen) for child in _children(thing))

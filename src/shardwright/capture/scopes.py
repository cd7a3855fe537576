"""Scopes: the mutable containers through which a function reaches its state, behind one interface."""

from collections.abc import Collection, Hashable
from types import CellType
from typing import Any

import torch

from shardwright.capture.code import slots_of

Contents = dict[Hashable, Any]


class Scope:
    """A mapping, such as an object's attributes. `names` narrows it to those keys."""

    def __init__(self, container: Any, names: Collection[str] | None = None) -> None:
        self.container = container
        self.names = names

    def read(self) -> Contents:
        if self.names is None:
            return dict(self.container)
        return {name: self.container[name] for name in self.names if name in self.container}

    def write(self, contents: Contents) -> None:
        """Makes `contents` all that the scope holds, in that order."""
        current = self.read()
        if self.names is None and list(map(id, current)) != list(map(id, contents)):
            current = {}
            self.container.clear()
        for key in current.keys() - contents.keys():
            del self.container[key]
        for key, value in contents.items():
            if key not in current or current[key] is not value:
                self.container[key] = value


class ListScope(Scope):
    """A list or a deque."""

    def read(self) -> Contents:
        return dict(enumerate(self.container))

    def write(self, contents: Contents) -> None:
        self.container.clear()
        self.container.extend(contents.values())


class SlotScope(Scope):
    def read(self) -> Contents:
        thing = self.container
        return {name: getattr(thing, name) for name in slots_of(thing) if hasattr(thing, name)}

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            object.__delattr__(self.container, str(name))
        for name, value in contents.items():
            object.__setattr__(self.container, str(name), value)  # Even in a frozen dataclass.


class PartialScope(Scope):
    """The positional arguments of a `functools.partial`."""

    def read(self) -> Contents:
        return {"args": self.container.args}

    def write(self, contents: Contents) -> None:
        partial = self.container
        partial.__setstate__((partial.func, contents["args"], partial.keywords, vars(partial)))


class CellScope(Scope):
    container: CellType

    def read(self) -> Contents:
        try:
            return {"": self.container.cell_contents}
        except ValueError:
            return {}

    def write(self, contents: Contents) -> None:
        if contents:
            self.container.cell_contents = contents[""]


class GradientScope(Scope):
    """What autograd keeps on a leaf tensor."""

    container: torch.Tensor

    def read(self) -> Contents:
        tensor = self.container
        return {"requires_grad": tensor.requires_grad, "grad": tensor.grad} if tensor.is_leaf else {}

    def write(self, contents: Contents) -> None:
        if not (contents and self.container.is_leaf):
            return
        if self.container.requires_grad != contents["requires_grad"]:
            self.container.requires_grad_(contents["requires_grad"])
        self.container.grad = contents["grad"]

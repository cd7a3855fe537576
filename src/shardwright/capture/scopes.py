"""Scopes: the mutable containers through which a function reaches its state, behind one interface."""

from collections.abc import Collection, Hashable
from types import CellType
from typing import Any

import torch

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
    def read(self) -> Contents:
        return dict(enumerate(self.container))

    def write(self, contents: Contents) -> None:
        self.container[:] = contents.values()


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
    container: torch.Tensor

    def read(self) -> Contents:
        return {"grad": self.container.grad}

    def write(self, contents: Contents) -> None:
        self.container.grad = contents["grad"]

"""What can be told from Python code without running it: the names that it uses, and whose code it is."""

import enum
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(types.__file__) + os.sep
_INSTALLED = (sysconfig.get_path("purelib") + os.sep, sysconfig.get_path("platlib") + os.sep)


class Author(enum.IntEnum):
    """Up to `TORCH`, what code keeps in its own modules and classes is its own affair: caches, counters, registries."""

    SHARDWRIGHT = enum.auto()
    PYTHON = enum.auto()
    TORCH = enum.auto()
    LIBRARY = enum.auto()
    USER = enum.auto()


@functools.lru_cache(maxsize=8192)
def author_of(module_name: str) -> Author:
    package = module_name.partition(".")[0]
    if package in ("torch", "shardwright"):
        return Author[package.upper()]
    if module_name == "__main__" or module_name not in sys.modules:
        return Author.PYTHON if package in sys.stdlib_module_names else Author.USER
    file = getattr(sys.modules[module_name], "__file__", None) or ""
    if file.startswith(_INSTALLED) or "-packages" in file:
        return Author.LIBRARY
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY))
    return Author.PYTHON if is_standard else Author.USER


def module_of(namespace: Mapping[str, Any]) -> str:
    """The name of the module with these globals. Generated code may have none."""
    name = namespace.get("__name__")
    return name if type(name) is str else "__main__"


def is_library(module_name: str) -> bool:
    """Whether the module is built in or installed, and so not the user's own."""
    return author_of(module_name) is not Author.USER


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that the code mentions, in its nested functions too."""
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*nested)


def slots_of(thing: object) -> dict[str, Any]:
    """The descriptors that the object's class declares in `__slots__`, by their mangled names."""
    kind: type = type(thing)
    return _declared_slots(kind)


@functools.lru_cache(maxsize=4096)
def _declared_slots(kind: type) -> dict[str, Any]:
    members = (item for base in kind.__mro__[::-1] if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}

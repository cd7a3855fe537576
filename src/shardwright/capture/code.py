"""What can be told from Python code without running it: the names that it uses, and whose code it is."""

import dis
import functools
import os
import sys
import types
from typing import Any, NamedTuple

_STANDARD_LIBRARY = os.path.dirname(types.__file__) + os.sep
_REFLECTION = {"getattr", "hasattr", "setattr", "vars", "attrgetter", "methodcaller", "__dict__"}


def unwrapped(function: Any) -> Any:
    """The plain function inside methods, properties, partial applications and decorators."""
    while True:
        if isinstance(function, types.MethodType | staticmethod | classmethod):
            function = function.__func__
        elif isinstance(function, functools.partial | functools.cached_property):
            function = function.func
        elif isinstance(function, property):
            function = function.fget
        elif callable(function) and "__wrapped__" in getattr(function, "__dict__", ()):
            function = function.__wrapped__
        else:
            return function


class Names(NamedTuple):
    """Kept apart, so that `optimizer.step()` does not make a loop's global `step` part of the guard."""

    globals: tuple[str, ...]
    attributes: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """What the code mentions, in its nested functions too. Where it looks names up by string, its strings count."""
    named: dict[str, None] = {}
    attributes: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_GLOBAL", "_NAME")):
            named[instruction.argval] = None
        elif instruction.opcode in dis.hasname:
            attributes.add(instruction.argval)
    for nested in (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        named.update(dict.fromkeys(nested.globals))
        attributes |= nested.attributes
    strings = sorted(_identifiers(code))
    if _REFLECTION & (attributes | named.keys()):
        attributes.update(strings)
    return Names((*named, *(strings if "globals" in named else ())), frozenset(attributes))


def _identifiers(constant: Any) -> set[str]:
    if isinstance(constant, str):
        return {part for part in constant.split(".") if part.isidentifier()}
    parts = constant.co_consts if isinstance(constant, types.CodeType) else constant
    return set().union(*map(_identifiers, parts)) if isinstance(parts, tuple | frozenset) else set()


def slots_of(thing: object) -> tuple[str, ...]:
    """The attributes that the object's class declares in `__slots__`, by their mangled names."""
    kind: type = type(thing)
    return _declared_slots(kind)


@functools.lru_cache(maxsize=4096)
def _declared_slots(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


@functools.lru_cache(maxsize=4096)
def is_library(module_name: str) -> bool:
    """Whether the module is built in or installed, and so not the user's own."""
    if module_name == "__main__" or module_name not in sys.modules:
        return False
    file = getattr(sys.modules[module_name], "__file__", None)
    return (
        not file or "-packages" in file or file.startswith(_STANDARD_LIBRARY) or module_name.startswith("shardwright")
    )

"""What can be told from Python code without running it: the names that it uses, and whose code it is."""

import functools
import os
import sys
import types
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(types.__file__) + os.sep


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


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code mentions, in its nested functions too."""
    nested = [names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return tuple(dict.fromkeys([*code.co_names, *(name for names in nested for name in names)]))


@functools.lru_cache(maxsize=4096)
def is_library(module_name: str) -> bool:
    """Whether the module is built in or installed, and so not the user's own."""
    if module_name == "__main__" or module_name not in sys.modules:
        return False
    file = getattr(sys.modules[module_name], "__file__", None)
    return (
        not file or "-packages" in file or file.startswith(_STANDARD_LIBRARY) or module_name.startswith("shardwright")
    )

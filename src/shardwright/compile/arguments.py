"""A call's arguments as one dictionary by name, and back."""

import inspect
from collections.abc import Callable
from typing import Any

_EXTRA = "**"
"""Marks an extra keyword that has the name of a positional parameter."""


class Arguments:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # A built-in function may not tell.
            self._signature = inspect.signature(lambda *args, **kwargs: None)

    def accepts(self, name: str) -> bool:
        parameters = self._signature.parameters
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """Defaults are included, since a default may be a tensor or a number like any other."""
        named = dict(self._signature.bind(*args, **kwargs).arguments)
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                extras = named.pop(name, {}).items()
                named |= {_EXTRA * (key in self._signature.parameters) + key: value for key, value in extras}
            elif name not in named and parameter.default is not parameter.empty:
                named[name] = parameter.default
        return named

    def invoke(self, named: dict[str, Any]) -> Any:
        rest, args = dict(named), []
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += rest.pop(name, ())
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                args.append(rest.pop(name))
        return self._function(*args, **{name.removeprefix(_EXTRA): value for name, value in rest.items()})

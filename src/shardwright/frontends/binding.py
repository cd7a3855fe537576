"""Binds a call's arguments to their names, and calls the function with arguments that are given by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch

Args = Sequence[object]
Kwargs = Mapping[str, object]

_EXTRA = "**"
"""Marks an extra keyword that has the name of a positional parameter."""
_BY_POSITION = "*"
"""The key under which a forwarded call lists the arguments that came by position."""
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_STATEFUL = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


class ArgumentBinder:
    """A decorator's wrapper and a module's hooks forward a call: they can tell positions from keywords, and may add
    arguments. So they get the call as it was made, and the signature behind them only lends its names.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        own = _signature(function, follow_wrapped=False)
        inner = inspect.unwrap(function)
        innermost = _signature(inner.forward if isinstance(inner, torch.nn.Module) else function, follow_wrapped=True)
        self._forwards = _outline(own) != _outline(innermost)
        self._signature = innermost if self._forwards else own
        parameters = self._signature.parameters.values()
        self._positional = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "*args")
        self._all_positional = len(self._positional) == len(parameters)

    def accepts(self, name: str) -> bool:
        parameters = self._signature.parameters
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def by_name(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """Defaults are included, since a default may be a tensor or a number like any other."""
        if self._forwards:
            return self._as_given(args, kwargs)
        if self._all_positional and not kwargs and len(args) == len(self._positional):
            return dict(zip(self._positional, args, strict=True))
        named = dict(self._signature.bind(*args, **kwargs).arguments)
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                extras = named.pop(name, {}).items()
                named |= {_EXTRA * (key in self._signature.parameters) + key: value for key, value in extras}
            elif name not in named and parameter.default is not parameter.empty:
                named[name] = parameter.default
        return named

    def _as_given(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False))
        if len(args) > len(named):
            named[self._rest] = tuple(args[len(named) :])
        named[_BY_POSITION] = " ".join(named)
        named |= {_EXTRA * (key in named or key == self._rest) + key: value for key, value in kwargs.items()}
        for name, parameter in self._signature.parameters.items():
            if isinstance(parameter.default, _STATEFUL) and parameter.kind is not parameter.POSITIONAL_ONLY:
                named.setdefault(name, parameter.default)
        return named

    def spread(self, named: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The positional arguments and the keywords, both by name. Extra positional ones are `args.0` and so on."""
        keywords = dict(named)
        positional: dict[str, Any] = {}
        for name in keywords.pop(_BY_POSITION).split() if self._forwards else [*self._positional, self._rest]:
            if name == self._rest:
                positional |= {f"{name}.{position}": item for position, item in enumerate(keywords.pop(name, ()))}
            else:
                positional[name] = keywords.pop(name)
        return positional, keywords

    def invoke(self, named: dict[str, Any], instead: Callable[..., Any] | None = None) -> Any:
        (positional, keywords), function = self.spread(named), instead or self._function
        return function(*positional.values(), **{name.removeprefix(_EXTRA): x for name, x in keywords.items()})


def _signature(function: Callable[..., Any], follow_wrapped: bool) -> Signature:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except ValueError:  # A built-in function may not tell.
        return inspect.signature(lambda *args, **kwargs: None)


def _outline(signature: Signature) -> list[Any]:
    return [(parameter.name, parameter.kind) for parameter in signature.parameters.values()]

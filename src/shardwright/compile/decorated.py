"""What `jit` and `parallelize` give back: an object that stands wherever the function, method or module stood."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast, overload

import torch

from shardwright.compile.function import Function
from shardwright.compile.lowered import Lowered

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Decorated(Function[P, R]):
    _decorator: Callable[[Any], Any]
    """With its options. A copy is made by it, and so compiles afresh."""

    def __repr__(self) -> str:
        return f"<compiled {self._compiler.name}>"

    def __reduce__(self) -> Any:
        """Like a plain function, one that has a global name is pickled as that name."""
        try:
            if operator.attrgetter(self._compiler.name)(sys.modules[self.__module__]) is self:
                return self._compiler.name
        except (AttributeError, KeyError):
            pass
        return self._decorator, (self._function,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        function = copy.deepcopy(self._function, memo)  # A bound method's copy has a copy of its object.
        return self if function is self._function else self._decorator(function)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Decorated[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Method[Q, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Binds whatever the function itself would bind: an instance, a class or nothing."""
        bind = getattr(type(self._function), "__get__", None)
        bound = bind(self._function, instance, owner) if bind else None
        if isinstance(bound, types.MethodType | Method) and bound is not self._function:
            return Method(self, bound)
        return self


class Method(functools.partial[R], Generic[P, R]):
    """A compiled function that is bound to its first argument. All instances share its programs."""

    func: Decorated[..., R]

    def __new__(cls, function: Decorated[..., R], plain: Any) -> Self:
        method = super().__new__(cls, function, plain.__self__)
        functools.update_wrapper(method, plain, updated=())
        return method

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @property
    def __self__(self) -> Any:
        return self.args[0]

    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> Lowered:
        return cast("Function[..., R]", self.func).lower(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name) if not name.startswith("_") else object.__getattribute__(self, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Method) and other.func is self.func and other.__self__ is self.__self__

    def __hash__(self) -> int:
        return hash((self.func, id(self.__self__)))

    def __repr__(self) -> str:
        return f"<compiled method {self.func._compiler.name}>"

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, vars(self)["__name__"])


def decorate(function: Any, decorator: Callable[[Any], Any], *settings: Any) -> Any:
    """`settings` are those of `Function`."""
    if isinstance(function, _Twin):
        function = function._compiled._function
    compiled: Decorated[..., Any] = Decorated(function, *settings)
    compiled._decorator = decorator
    if not isinstance(function, torch.nn.Module):
        return compiled
    twin: Any = object.__new__(_twin_class(type(function)))
    object.__setattr__(twin, "__dict__", vars(function))
    object.__setattr__(twin, "_compiled", compiled)
    return twin


def function_behind(compiled: Any) -> Any:
    """The `Function` that a compiled module calls. Anything else is returned as it is."""
    return compiled._compiled if isinstance(compiled, _Twin) else compiled


class _Twin:
    """A compiled module. It is of its module's class and has the very same attributes, so parameters keep their names,
    and `train()` or `to()` on either holds for both. Only a call differs."""

    __slots__ = ()
    _compiled: Decorated[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name in ("lower", "rebalance", "trace"):
                return getattr(self._compiled, name)
            raise

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._compiled._decorator, (self._compiled._function,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._compiled._decorator(copy.deepcopy(self._compiled._function, memo))


def _twin_class(kind: type) -> type:
    members = {"__slots__": ("_compiled",), "__doc__": inspect.getdoc(kind), "__module__": __name__}
    return types.new_class(kind.__name__, (_Twin, kind), exec_body=lambda namespace: namespace.update(members))

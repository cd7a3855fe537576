"""Sorts Python objects by how their state can be read, compared and replaced, without running any of their code."""

import array
import collections
import contextlib
import contextvars
import datetime
import decimal
import enum
import fractions
import functools
import gc
import io
import operator
import os
import pathlib
import random
import re
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch

from shardwright.capture.introspection.callers import Author, author_of, module_of
from shardwright.torch_internals import FakeTensor


class Category(enum.Enum):
    VALUE = enum.auto()
    """Immutable, and compared by equality."""
    NUMBER = enum.auto()
    TENSOR = enum.auto()
    COMPOSITE = enum.auto()
    """Immutable, but holds other objects: a tuple, a bound method, a weak reference."""
    CONTAINER = enum.auto()
    """A dict, list, set or the like, whose contents C code reads too."""
    INSTANCE = enum.auto()
    """An object whose state is in its attributes."""
    FUNCTION = enum.auto()
    NAMESPACE = enum.auto()
    """A class or a Python module."""
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    """Of random numbers."""
    FILE = enum.auto()
    ITERATOR = enum.auto()
    LRU_CACHE = enum.auto()
    """A function under `functools.lru_cache`."""
    OPAQUE = enum.auto()
    """Compared by identity."""


# Looking up an enum's member takes as long as the test that it is for.
VALUE, NUMBER, TENSOR, COMPOSITE, CONTAINER, INSTANCE, FUNCTION, NAMESPACE = list(Category)[:8]
LRU_CACHE: type = type(functools.cache(id))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_VALUES = (
    *(type(None), bool, str, bytes, complex, range, slice, enum.Enum, types.EllipsisType, types.NotImplementedType),
    *(torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout, types.CodeType, re.Pattern),
    *(pathlib.PurePath, decimal.Decimal, fractions.Fraction, datetime.date, datetime.timedelta),
    *(operator.attrgetter, operator.itemgetter, np.dtype),
)
_CATEGORIES: Sequence[tuple[Any, Category]] = (
    (_VALUES, Category.VALUE),
    ((int, float, torch.SymInt, torch.SymFloat), Category.NUMBER),
    (np.generic, Category.VALUE),
    (torch.Tensor, Category.TENSOR),
    (torch.nn.Module, Category.INSTANCE),
    (type(os.environ), Category.OPAQUE),
    ((type, types.ModuleType), Category.NAMESPACE),
    (types.FunctionType, Category.FUNCTION),
    ((tuple, frozenset, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType), Category.COMPOSITE),
    ((weakref.ref, *weakref.ProxyTypes, property, staticmethod, classmethod, *_VIEWS), Category.COMPOSITE),
    ((dict, list, set, collections.deque, types.SimpleNamespace), Category.CONTAINER),
    ((functools.partial, types.CellType, contextvars.ContextVar), Category.CONTAINER),
    ((np.ndarray, bytearray, array.array, memoryview), Category.ARRAY),
    ((random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator), Category.GENERATOR),
    ((io.IOBase, tempfile._TemporaryFileWrapper), Category.FILE),
    (Iterator, Category.ITERATOR),
    (LRU_CACHE, Category.LRU_CACHE),
    (threading.local, Category.INSTANCE),
)
_known: dict[type, Category] = {}


def category_of(value: object) -> Category:
    kind = type(value)
    if (category := _known.get(kind)) is None:
        if len(_known) > 1 << 14:
            _known.clear()
        category = _known[kind] = _categorize(kind)
    return category


def _categorize(kind: type) -> Category:
    if "_proxy_for" in vars(kind):
        return vars(kind)["_proxy_for"]  # type: ignore[no-any-return]
    for bases, category in _CATEGORIES:
        if issubclass(kind, bases):
            return category
    if is_infrastructure(kind.__module__) or not is_mutable_class(kind):
        return Category.OPAQUE
    # An extension's class has state that Python cannot see, even where it has a dictionary too.
    native = any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in kind.__mro__[:-1])
    return Category.OPAQUE if native and not issubclass(kind, BaseException) else Category.INSTANCE


_MACHINERY = (
    *("shardwright.", "logging.", "torch._subclasses.", "torch._ops.", "torch._library.", "torch._dynamo."),
    *("torch._compile.", "torch.overrides.", "torch.utils._python_dispatch.", "torch.utils._stats."),
    *("torch.autograd.profiler.", "torch.fx.experimental.", "torch.distributed.distributed_c10d."),
)


def is_infrastructure(module_name: object) -> bool:
    """Whether a module's code only passes calls on, so that neither it nor its objects are guarded."""
    return f"{module_name}.".startswith(_MACHINERY)


def is_mutable_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def author_of_class(kind: type) -> Author:
    return author_of(str(kind.__module__))


def is_proxy(value: object) -> bool:
    """Whether the value replaces a file or an iterator during a trace. Its class declares which, as `_proxy_for`."""
    return hasattr(type(value), "_proxy_for")


def unproxied(value: object) -> Any:
    return vars(value)["original"] if hasattr(type(value), "_proxy_for") else value


def is_number(value: object) -> bool:
    return category_of(value) is Category.NUMBER


def parts_of(value: Any) -> Sequence[Any]:
    """What a composite holds."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return tuple((tuple if issubclass(kind, tuple) else frozenset).__iter__(value))
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
        return () if category_of(value.__self__) in (Category.NAMESPACE, Category.OPAQUE) else (value.__self__,)
    if issubclass(kind, weakref.ref):
        return (weakref.ref.__call__(value),)
    if kind in weakref.ProxyTypes:
        try:
            return (value.__reduce_ex__.__self__,)
        except ReferenceError:
            return ()
    if issubclass(kind, property):
        return value.fget, value.fset, value.fdel
    return (value.__func__,) if issubclass(kind, staticmethod | classmethod) else gc.get_referents(value)[:1]


def map_parts(function: Callable[[Any], Any], value: object) -> Any:
    """A composite is built anew if a part of it changes."""
    if category_of(value) is not Category.COMPOSITE:
        return function(value)
    old = parts_of(value)
    parts = [map_parts(function, part) for part in old]
    return value if all(map(operator.is_, parts, old)) else with_parts(value, parts)


def with_parts(value: Any, parts: Sequence[Any]) -> Any:
    """A composite like `value`, where one can be made."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        rebuilt = cast(Any, tuple).__new__(kind, parts) if hasattr(kind, "_fields") else kind(parts)
        getattr(rebuilt, "__dict__", {}).update(getattr(value, "__dict__", {}))
        return rebuilt
    if kind is types.MethodType:
        return kind(*parts)
    if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
        return getattr(parts[0], value.__name__)
    return weakref.ref(parts[0]) if kind is weakref.ref else value


def leaves_of(value: object) -> list[Any]:
    """The leaves of a composite, at any depth."""
    if category_of(value) is not Category.COMPOSITE:
        return [value]
    return [leaf for part in parts_of(value) for leaf in leaves_of(part)]


def is_stateless(function: types.FunctionType) -> bool:
    """Whether a function needs no guard but its identity: one of PyTorch's or Python's with no closure, or of ours."""
    module = module_of(function.__globals__)
    return is_infrastructure(module) or (author_of(module) <= Author.TORCH and function.__closure__ is None)


def wrapped_by(thing: Any) -> Any:
    """The function behind a wrapper whose own code is not followed, such as a compiled function."""
    category = category_of(thing)
    if category is Category.OPAQUE or (category is FUNCTION and is_infrastructure(module_of(thing.__globals__))):
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(thing, "__dict__").get("__wrapped__")
    return None


_SEARCH_DEPTH = 4
_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")


def fakes_in(*things: Any) -> list[FakeTensor]:
    """The fake tensors in the things, or a few containers deep within them."""
    found, held = [], list(things)
    for _ in range(_SEARCH_DEPTH):
        kinds = {*map(type, held)}
        if any(issubclass(kind, FakeTensor) for kind in kinds):
            found += [thing for thing in held if issubclass(type(thing), FakeTensor)]
        containers = {kind for kind in kinds if issubclass(kind, dict | list | tuple)}
        held = gc.get_referents(*(thing for thing in held if type(thing) in containers))
    return found


def all_caches() -> list[Any]:
    """Every function under `functools.lru_cache`."""
    return [thing for thing in gc.get_referrers(LRU_CACHE) if type(thing) is LRU_CACHE]


def clear_fake_caches(caches: Iterable[Any]) -> None:
    """Empties the caches that hold fakes, such as a model's index tables. The program computes those itself."""
    for cache in caches:
        if fakes_in(*gc.get_referents(cache)):
            cache.cache_clear()


def cached_results(cache: Any) -> list[Any]:
    """What an `lru_cache` holds. With a size limit, that includes the keys."""
    own = {*map(id, (type(cache), cache.__wrapped__, vars(cache), type(cache.cache_info())))}
    held = [thing for thing in gc.get_referents(cache) if id(thing) not in own]
    if cache.cache_info().maxsize is not None:
        return [thing for thing in held if type(thing) not in (object, type) and not _is_index(thing)]
    return [result for thing in held if type(thing) is dict for result in thing.values()]


def _is_index(thing: object) -> bool:
    return type(thing) is dict and any(type(link).__name__ == "_lru_list_elem" for link in thing.values())


class CacheGuard:
    """A guard that an `lru_cache` still has the results that it had when the guard was first called."""

    def __init__(self, cache: object) -> None:
        self._cache = cache
        self._held: list[Any] | None = None

    def __call__(self) -> bool:
        now = cached_results(self._cache)
        self._held = now if self._held is None else self._held
        return {*map(id, self._held)} <= {*map(id, now)}


@contextlib.contextmanager
def keeping_weight_lists(objects: Iterable[object]) -> Iterator[None]:
    """Restores the weight lists of recurrent layers, which a layer rebuilds when it finds fakes in their place."""
    layers = [vars(thing) for thing in objects if isinstance(thing, torch.nn.RNNBase)]
    saved = [{name: layer[name] for name in _WEIGHT_LISTS} for layer in layers]
    yield
    for layer, lists in zip(layers, saved, strict=True):
        layer.update(lists)

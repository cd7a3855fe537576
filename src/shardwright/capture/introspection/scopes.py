"""Scopes: the mutable containers through which a function reaches its state, behind one interface.

They are read and written past whatever a subclass overrides, so none of the user's code runs. A `Substitution` puts
fakes and symbols into them for the length of a trace.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import operator
import threading
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, cast

import torch

from shardwright.capture.introspection.objects import Category, category_of, map_parts, unproxied, with_parts
from shardwright.capture.introspection.sources import NumberSource
from shardwright.capture.patches.table import unpatched
from shardwright.torch_internals import DisableTorchFunction

Contents = dict[Any, Any]
MISSING: Any = type("Missing", (), {"_proxy_for": Category.VALUE, "__repr__": lambda _: "absent"})()


class Scope:
    """A dictionary, such as an object's attributes. `names` narrows it to those keys."""

    __slots__ = ("container", "names")
    keyed = True
    """Whether one key can be read without the others."""

    def __init__(self, container: Any, names: Collection[Hashable] | None = None) -> None:
        self.container, self.names = container, names

    def read(self) -> Contents:
        if self.names is None:
            return self.everything()
        return {name: value for name in self.names if (value := self.get(name)) is not MISSING}

    def everything(self) -> Contents:
        """All the contents, whatever the `names`."""
        return dict(self._base().items(self.container))

    def get(self, name: Hashable) -> Any:
        return dict.get(self.container, name, MISSING)

    def write(self, contents: Contents) -> None:
        """Makes `contents` all that the scope holds. Unless it is narrowed, also in that order."""
        current = self.read()
        reordered = self.names is None and type(self) is Scope and [*map(id, current)] != [*map(id, contents)]
        for key in [key for key in current if reordered or key not in contents]:
            self._delete(key)
        for key, value in contents.items():
            if reordered or current.get(key, MISSING) is not value:
                self._set(key, value)

    def _base(self) -> Any:
        return collections.OrderedDict if issubclass(type(self.container), collections.OrderedDict) else dict

    def _set(self, key: object, value: object) -> None:
        self._base().__setitem__(self.container, key, value)

    def _delete(self, key: object) -> None:
        self._base().__delitem__(self.container, key)


class ClassScope(Scope):
    """A method that we have patched counts as the original."""

    __slots__ = ()

    def everything(self) -> Contents:
        return {name: unpatched(member) for name, member in self.dictionary().items()}

    def dictionary(self) -> dict[Any, Any]:
        return gc.get_referents(type.__getattribute__(self.container, "__dict__"))[0]  # type: ignore[no-any-return]

    def get(self, name: Hashable) -> Any:
        return unpatched(type.__getattribute__(self.container, "__dict__").get(name, MISSING))

    def _set(self, key: Any, value: Any) -> None:
        type.__setattr__(self.container, key, value)

    def _delete(self, key: Any) -> None:
        type.__delattr__(self.container, key)


class _Attributes(Scope):
    """The base of the scopes that are not dictionaries."""

    __slots__ = ()

    def get(self, name: Hashable) -> Any:
        return self.everything().get(name, MISSING)

    def _set(self, key: Any, value: Any) -> None:
        object.__setattr__(self.container, key, value)  # Even in a frozen dataclass.

    def _delete(self, key: Any) -> None:
        object.__delattr__(self.container, key)


@functools.lru_cache(maxsize=4096)
def _slots_of(kind: Any) -> dict[str, types.MemberDescriptorType]:
    """The descriptors that a class and its bases declare in `__slots__`, by their mangled names."""
    members = (item for base in kind.__mro__[::-1] if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


class SlotScope(_Attributes):
    __slots__ = ()

    def _slots(self) -> dict[str, types.MemberDescriptorType]:
        return _slots_of(cast(Hashable, type(self.container)))

    def everything(self) -> Contents:
        return {name: value for name in self._slots() if (value := self.get(name)) is not MISSING}

    def get(self, name: Any) -> Any:
        try:
            return self._slots()[name].__get__(self.container)
        except (KeyError, AttributeError):
            return MISSING


class LocalScope(_Attributes):
    """This thread's attributes of a `threading.local`."""

    __slots__ = ()

    def everything(self) -> Contents:
        return dict(threading.local.__getattribute__(self.container, "__dict__"))

    def _set(self, key: Any, value: Any) -> None:
        threading.local.__setattr__(self.container, key, value)

    def _delete(self, key: Any) -> None:
        threading.local.__delattr__(self.container, key)


class FunctionScope(_Attributes):
    __slots__ = ()
    keyed = False

    def everything(self) -> Contents:
        return {name: getattr(self.container, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}


class CellScope(_Attributes):
    __slots__ = ()
    keyed = False

    def everything(self) -> Contents:
        try:
            return {"": self.container.cell_contents}
        except ValueError:
            return {}

    def _set(self, key: Any, value: Any) -> None:
        self.container.cell_contents = value

    def _delete(self, key: Any) -> None:
        del self.container.cell_contents


class ContextScope(_Attributes):
    """A context variable. It cannot be unset, so one that has no default keeps a value that it was given."""

    __slots__ = ()
    keyed = False

    def everything(self) -> Contents:
        try:
            return {"": self.container.get()}
        except LookupError:
            return {}

    def _set(self, key: Any, value: Any) -> None:
        self.container.set(value)

    def _delete(self, key: object) -> None:
        pass


class ListScope(_Attributes):
    """A list or a deque."""

    __slots__ = ()
    keyed = False

    def _base(self) -> Any:
        return list if issubclass(type(self.container), list) else collections.deque

    def everything(self) -> Contents:
        return dict(enumerate(self._base().__iter__(self.container)))

    def write(self, contents: Contents) -> None:
        if [*map(id, self.everything().values())] != [*map(id, contents.values())]:
            self._base().clear(self.container)
            self._base().extend(self.container, contents.values())


class SetScope(_Attributes):
    __slots__ = ()
    keyed = False

    def everything(self) -> Contents:
        return {item: item for item in set.__iter__(self.container)}

    def _set(self, key: Any, value: Any) -> None:
        set.add(self.container, value)

    def _delete(self, key: Any) -> None:
        set.discard(self.container, key)


class PartialScope(_Attributes):
    __slots__ = ()
    keyed = False

    def everything(self) -> Contents:
        return {name: getattr(self.container, name) for name in ("func", "args", "keywords")}

    def _set(self, key: Any, value: Any) -> None:
        self.container.__setstate__((*(self.everything() | {key: value}).values(), vars(self.container)))


class GradientScope(_Attributes):
    """What autograd keeps on a leaf tensor."""

    __slots__ = ()
    container: torch.Tensor

    def everything(self) -> Contents:
        tensor = self.container
        with DisableTorchFunction():
            return {"requires_grad": tensor.requires_grad, "grad": tensor.grad} if tensor.is_leaf else {}

    def write(self, contents: Contents) -> None:
        with DisableTorchFunction():
            if not (contents and self.container.is_leaf):
                return
            if self.container.requires_grad != contents["requires_grad"]:
                self.container.requires_grad_(contents["requires_grad"])
            self.container.grad = contents["grad"]


_ITEMS: tuple[tuple[Any, type[Scope]], ...] = (
    (dict, Scope),
    (list | collections.deque, ListScope),
    (set, SetScope),
    (functools.partial, PartialScope),
    (types.CellType, CellScope),
    (contextvars.ContextVar, ContextScope),
)


def items_of(value: object) -> Scope | None:
    """The scope of what a container holds."""
    kind = type(value)
    if kind is types.SimpleNamespace:
        return Scope(vars(value))
    return next((scope(value) for bases, scope in _ITEMS if issubclass(kind, bases)), None)


def attributes_of(value: object) -> list[Scope]:
    """The scopes of an object's own attributes."""
    kind = type(value)
    if issubclass(kind, type):
        return [ClassScope(value)]
    scopes: list[Scope] = [SlotScope(value)] if _slots_of(cast(Hashable, kind)) else []
    if issubclass(kind, threading.local):
        return [*scopes, LocalScope(value)]
    if kind.__dictoffset__ and kind is not collections.OrderedDict and category_of(value) is not Category.VALUE:
        with contextlib.suppress(AttributeError):
            scopes.append(Scope(object.__getattribute__(value, "__dict__")))
    return scopes


def swapped(contents: Contents, proxies: Mapping[int, Any]) -> Contents:
    """The contents with each of the `proxies`, which go by `id`, in place of its original.

    That includes keys, and what lies in tuples, bound methods and weak references.
    """
    if not contents:
        return {}

    def swap(value: object) -> Any:
        return proxies.get(id(unproxied(value)), value)

    return {proxies.get(id(key), key): map_parts(swap, value) for key, value in contents.items()}


def with_numbers(contents: Sequence[Contents], sites: Sequence[NumberSource], numbers: Sequence[Any]) -> list[Contents]:
    """The contents of a frame's scopes, with other numbers at its `number_sources`."""
    changed = list(contents)
    for scope in {site.scope for site in sites}:
        changed[scope] = dict(changed[scope])
    for (scope, key, within), number in zip(sites, numbers, strict=False):
        changed[scope][key] = _with_item(changed[scope][key], within, number)
    return changed


def _with_item(value: Any, within: Sequence[int], item: object) -> Any:
    if not within:
        return item
    items = list(value)
    items[within[0]] = _with_item(items[within[0]], within[1:], item)
    return with_parts(value, items)


class Substitution:
    """A context manager that gives some scopes other contents."""

    def __init__(self, scopes: Sequence[Scope], replace: Callable[[list[Contents]], Sequence[Contents]]) -> None:
        saved = [scope.read() for scope in scopes]
        entries = zip(scopes, saved, replace(saved), strict=True)
        self._entries = [
            (scope, old, new)
            for scope, old, new in entries
            if not (are_identical(old, new) and are_identical(old.values(), new.values()))
        ]

    def __enter__(self) -> None:
        for scope, old, new in self._entries:
            _exchange(scope, old, new)

    def __exit__(self, *_: object) -> None:
        for scope, old, new in self._entries:
            _exchange(scope, new, old)


def are_identical(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _exchange(scope: Scope, gone: Contents, come: Contents) -> None:
    """Changes only the keys that differ, so what another thread has put under any other key stays."""
    if scope.names is None or not scope.keyed:
        scope.write(come)
    else:
        keys = [key for key in gone | come if gone.get(key, gone) is not come.get(key, come)]
        type(scope)(scope.container, keys).write({key: come[key] for key in keys if key in come})

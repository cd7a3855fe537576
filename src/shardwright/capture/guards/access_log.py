"""The access log of a trace: what it read of the state that existed before it, and that state's old values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwright.capture.introspection.scopes import MISSING, Contents, Scope
from shardwright.capture.introspection.sources import Source
from shardwright.capture.patches.table import unpatched

ScopeId = tuple[int, type]
"""Identifies a scope, for as long as its container lives."""


def scope_id(scope: Scope) -> ScopeId:
    return id(scope.container), type(scope)


class Query(NamedTuple):
    """A call whose answer the trace depended on, such as one for an environment variable."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()


@dataclass(slots=True, eq=False)
class ScopeAccess:
    """The keys of one scope that were read, and what the scope held before the trace."""

    scope: Scope
    path: Source | None
    """A namespace's name. Any other scope is named by the way that leads to it."""
    before: Contents
    keys: dict[Hashable, None] = field(default_factory=dict)
    whole: bool = False
    volatile: set[Hashable] = field(default_factory=set)
    """Keys that are a library's own bookkeeping. If the trace changes one, it is neither guarded nor undone."""
    grows: bool = False
    """Whether it is a list that is appended to. That alone reads nothing of it."""

    @property
    def namespace(self) -> bool:
        return self.path is not None

    @property
    def is_read(self) -> bool:
        return self.whole or bool(self.keys)


class Mutation(NamedTuple):
    """A change that the trace made to a scope. `old` and `new` have only the keys that differ and are present."""

    scope: Scope
    old: Contents
    new: Contents
    order: list[Hashable]
    """All keys, as they stood before."""

    def apply(self) -> None:
        self._exchange(self.old, self.new, [])

    def revert(self) -> None:
        self._exchange(self.new, self.old, self.order)

    def _exchange(self, gone: Contents, come: Contents, order: list[Hashable]) -> None:
        contents = {key: x for key, x in self.scope.everything().items() if key not in gone or key in come} | come
        self.scope.write({key: contents[key] for key in order if key in contents} | contents)


def is_unchanged(old: object, new: object) -> bool:
    return new is old or (type(new) is type(old) and type(new) in (bool, int, float, str) and repr(new) == repr(old))


class AccessLog:
    def __init__(self) -> None:
        self.records: dict[ScopeId, ScopeAccess] = {}
        self.used: dict[int, Any] = {}
        """The tensors, numbers, strings and tuples of which more than the type was read, by `id`."""
        self.addressed: dict[int, Any] = {}
        """The objects whose `id` was read."""
        self.transient: set[int] = set()
        """The containers that belong to fakes, and end with the trace."""
        self.queries: dict[Query, None] = {}

    def record(self, scope: Scope, path: Source | None = None) -> ScopeAccess:
        """A namespace is large, and imports change it, so its keys are copied as they are read."""
        token = scope_id(scope)
        if token not in self.records:
            self.records[token] = ScopeAccess(
                type(scope)(scope.container), path, {} if path is not None else scope.everything()
            )
        return self.records[token]

    def changes(self) -> Iterator[Mutation]:
        for record in self.records.values():
            scope, before = record.scope, record.before
            if record.grows and not record.is_read:
                yield Mutation(scope, {}, {n: x for n, x in scope.everything().items() if n not in before}, [*before])
                continue
            if record.whole:
                now = scope.everything()
                keys = [*before, *(key for key in now if key not in before)]
            else:
                now, keys = {key: scope.get(key) for key in record.keys}, list(record.keys)
            differing = [k for k in keys if not is_unchanged(before.get(k, MISSING), unpatched(now.get(k, MISSING)))]
            for key in record.volatile.intersection(differing):
                differing.remove(key)
                record.keys.pop(key, None)
            if (
                not differing
                and record.whole
                and type(scope) is Scope
                and not record.namespace
                and [*map(id, now)] != [*map(id, before)]
            ):
                yield Mutation(scope, {}, {}, list(before))
            if differing:
                record.keys.update(dict.fromkeys(differing))
                record.whole = record.whole or not scope.keyed or any(type(key) is not str for key in differing)
                old, new = (
                    {k: held[k] for k in differing if held.get(k, MISSING) is not MISSING} for held in (before, now)
                )
                yield Mutation(scope, old, new, [] if record.namespace else list(before))

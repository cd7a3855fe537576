"""Policies that say which of the values in a call's reach are flattened and guarded.

Before a trace, a heuristic picks the values that get fakes. After it, the access log says what was really read. Those
decisions are kept as a `GuardSpec`, which each later call replays.
"""

from __future__ import annotations

import enum
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from shardwright.capture.dynamic.host_scalars import Symbol, Tape, symbol_of
from shardwright.capture.guards.access_log import AccessLog, Mutation, Query, ScopeAccess, ScopeId, scope_id
from shardwright.capture.introspection.callers import Author, author_of, author_of_frame, module_of, names_in
from shardwright.capture.introspection.objects import Category, category_of, leaves_of
from shardwright.capture.introspection.scopes import Scope
from shardwright.capture.introspection.sources import Provenance, Role, Source
from shardwright.capture.introspection.tensors import REAL_ID, unsupported_kind
from shardwright.torch_internals import FakeTensor

Names = Collection[Hashable] | None
"""Keys of a scope, or None for all that it holds."""
_SMALL, _LARGE = 64, 4096
"""The heuristic enters a container of up to the first size unasked, and of up to the second if the code names it."""
_MOST_TRIES = 64


class Use(enum.Enum):
    """How much of a value the guards depend on."""

    NONE = enum.auto()
    """Only the value's type counts."""
    INPUT = enum.auto()
    """A tensor or a number becomes an input. Of any other object, what it holds counts."""
    ADDRESS = enum.auto()
    """As `INPUT`, but its `id` counts too."""
    CONSTANT = enum.auto()
    """The value itself counts, or the very tensor."""


class Root(NamedTuple):
    """A scope that is the same for all calls, such as a module's globals."""

    kind: type[Scope]
    container: Any
    path: Source


class VisitPolicy(Protocol):
    accumulates: bool
    """Whether the hooks on gradient accumulators count."""

    def select(self, scope: Scope, owner: object, region: Provenance) -> Names: ...
    def use_of(self, value: object, region: Provenance) -> Use: ...
    def roots(self, visited: Callable[[ScopeId], bool], namespaces: bool) -> Iterable[Root]:
        """The `namespaces` come before the optimizers, so that a parameter gets the name that its model has."""

    def queries(self) -> Sequence[Query]: ...

    def overwritten(self, scope: Scope) -> Collection[Hashable]:
        """The keys whose values are replaced unread, as by `self.length = x.shape[1]`. Only their types count."""
        return ()

    def role_of(self, tensor: object, role: Role) -> Role:
        """The `role` goes by the path on which the tensor has been reached."""
        return role

    def is_complete(self) -> bool:
        """Whether the flattener has asked all that it was expected to."""
        return True


class HeuristicPolicy(VisitPolicy):
    """Guesses what to replace by fakes before a trace. Too much costs time, and too little restarts the trace."""

    accumulates = True

    def __init__(self, function: Any) -> None:
        self._names: set[str] = set()
        self._records: dict[ScopeId, ScopeAccess] = {}
        self._globals: dict[int, dict[str, Any]] = {}
        self._tried: dict[Any, Any] = {}
        self.roles: dict[int, Role] = {}
        """By the real tensor's `id`, where the guards reach it on another path than the heuristic does."""
        self._specs: weakref.WeakSet[GuardSpec] = weakref.WeakSet()
        inner = inspect.unwrap(getattr(function, "func", function))
        for each in (inner, getattr(inner, "forward", None)):
            if each is not None and hasattr(each, "__globals__"):
                self._expect(each.__code__, each.__globals__)

    def _expect(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._names |= names_in(code)
        self._globals.setdefault(id(namespace), namespace)

    def tries(self, thing: object, frame: types.FrameType | None = None) -> bool:
        """Whether the trace may restart for this object. It does so once for each instruction that meets it."""
        is_fake = isinstance(thing, FakeTensor)
        address = vars(thing).get(REAL_ID, len(self._records)) if is_fake else id(thing)
        token = address, frame and (id(frame.f_code), frame.f_lasti, frame.f_back and frame.f_back.f_lasti)
        fresh = token not in self._tried and len(self._tried) < _MOST_TRIES
        self._tried[token] = None if is_fake else thing
        return fresh

    def share(self, spec: GuardSpec) -> GuardSpec:
        """Captures that read the same values, as for other sizes, share one spec, so a call is flattened only once."""
        spec = next((known for known in self._specs if known.is_like(spec)), spec)
        self._specs.add(spec)
        return spec

    def forget_objects(self) -> None:
        """Only names are kept for the next capture."""
        self._records.clear()
        self._tried.clear()
        self.roles.clear()

    def role_of(self, tensor: object, role: Role) -> Role:
        return self.roles.get(vars(tensor).get(REAL_ID, id(tensor)), role)

    def learn(self, log: AccessLog, running: Iterable[types.FrameType] = ()) -> None:
        """Adds what a trace has read. An attribute that was read of one object is expected of all others too."""
        for token, record in log.records.items():
            if record.is_read and token[0] not in log.transient and not _is_of_pytorch(record):
                earlier = self._records.get(token, record)
                self._records[token] = ScopeAccess(
                    record.scope, record.path, {}, earlier.keys | record.keys, earlier.whole or record.whole
                )
                self._names.update(key for key in record.keys if type(key) is str and not record.namespace)
        for frame in running:
            if author_of_frame(frame) is Author.USER:
                self._expect(frame.f_code, frame.f_globals)

    def select(self, scope: Scope, owner: Any, region: Provenance) -> Names:
        record, category = self._records.get(scope_id(scope)), category_of(owner)
        if record is not None and record.whole:
            return None
        read = record.keys if record else {}
        if category is Category.NAMESPACE or owner is None:
            named = sorted(self._names) if id(scope.container) in self._globals else []
            return [*read, *(name for name in named if name not in read and name in scope.container)]
        if category is Category.FUNCTION and not scope.keyed:
            if author_of(module_of(owner.__globals__)) is Author.USER:
                self._expect(owner.__code__, owner.__globals__)
            return None
        contents = scope.everything()
        if category is Category.CONTAINER and (scope.container is owner or not scope.keyed):
            return None if len(contents) <= _LARGE else list(read)
        is_record = hasattr(type(owner), "__dataclass_fields__") or category not in (
            Category.INSTANCE,
            Category.FUNCTION,
        )
        likely = (name for name, x in contents.items() if is_record or name in self._names or _is_flat(x))
        return list(dict.fromkeys(itertools.chain(likely, read)))

    def use_of(self, value: Any, region: Provenance) -> Use:
        return Use.NONE if category_of(value) is Category.TENSOR and unsupported_kind(value) else Use.INPUT

    def roots(self, visited: Callable[[ScopeId], bool], namespaces: bool) -> Iterator[Root]:
        while fresh := [each for each in self._globals.values() if not visited((id(each), Scope))]:
            yield Root(Scope, fresh[0], "")
        for token, record in self._records.items():
            if not visited(token) and record.namespace is namespaces:
                yield Root(type(record.scope), record.scope.container, record.path or "")

    def queries(self) -> Sequence[Query]:
        return ()


def _is_of_pytorch(record: ScopeAccess) -> bool:
    """Whether all that was read is PyTorch's or Python's own, and so needs no fake."""
    files = any(category_of(value) is Category.FILE for value in record.before.values()) if record.namespace else False
    return not (record.whole or files) and record.volatile >= record.keys.keys()


def _is_flat(value: Any) -> bool:
    """Whether the value is a tensor or a number, or a few of those in plain containers."""
    pending, count = [value], 0
    while pending and (count := count + 1) <= _SMALL:
        value = pending.pop()
        if type(value) in (list, dict, tuple):
            if len(value) > _SMALL:
                return False
            pending += value.values() if type(value) is dict else value
        elif any(category_of(x) not in (Category.TENSOR, Category.NUMBER, Category.VALUE) for x in leaves_of(value)):
            return False
    return not pending


@dataclass(eq=False)
class GuardSpec:
    """The decisions of one flattening, in order. A call whose key is the same so far needs the same one next."""

    answers: tuple[Any, ...]
    roots: tuple[tuple[Root, ...], tuple[Root, ...]]
    queries: tuple[Query, ...]
    accumulates: bool
    skips: bool
    """Whether some argument, or a part of one, is left out."""
    cache: Any = field(default=None, repr=False)

    def is_like(self, other: GuardSpec) -> bool:
        ours, theirs = ([[(x.kind, id(x.container)) for x in roots] for roots in each.roots] for each in (self, other))
        same = self.answers == other.answers and self.queries == other.queries
        return same and ours == theirs and self.accumulates == other.accumulates


class SpecPolicy(VisitPolicy):
    def __init__(self, spec: GuardSpec) -> None:
        self.spec, self.accumulates, self.position = spec, spec.accumulates, 0

    def _next(self, question: object, default: object) -> Any:
        """After a question that the spec does not expect, the key differs already, and nothing more is visited."""
        answers, position = self.spec.answers, self.position
        if position >= len(answers) or answers[position] is not question:
            self.position = len(answers) + 1
            return default
        self.position = position + 2
        return answers[position + 1]

    def select(self, scope: Scope, owner: object, region: Provenance) -> Names:
        return self._next(type(scope), ())  # type: ignore[no-any-return]

    def use_of(self, value: object, region: Provenance) -> Use:
        return self._next(Use, Use.NONE)  # type: ignore[no-any-return]

    def overwritten(self, scope: Scope) -> Collection[Hashable]:
        is_next = self.spec.answers[self.position : self.position + 1] == (Mutation,)
        return self._next(Mutation, ()) if is_next else ()

    def roots(self, visited: Callable[[ScopeId], bool], namespaces: bool) -> Iterable[Root]:
        return self.spec.roots[not namespaces]

    def queries(self) -> Sequence[Query]:
        return self.spec.queries

    def is_complete(self) -> bool:
        return self.position == len(self.spec.answers)


class LogPolicy(VisitPolicy):
    """Decides by an access log, over the state as the trace found it, with its fakes in place."""

    def __init__(
        self,
        log: AccessLog,
        fakes: Collection[int],
        tape: Tape,
        accumulates: bool,
        varying: Mapping[ScopeId, Sequence[Hashable]],
    ) -> None:
        """`varying` has the keys that the trace gave values which differ from call to call."""
        self._varying = varying
        self._log, self._fakes, self._tape, self.accumulates = log, fakes, tape, accumulates
        self._answers: list[Any] = []
        self._skips = False
        self._roots: tuple[list[Root], list[Root]] = [], []

    def spec(self) -> GuardSpec:
        roots = tuple(self._roots[0]), tuple(self._roots[1])
        return GuardSpec(tuple(self._answers), roots, tuple(self.queries()), self.accumulates, self._skips)

    def select(self, scope: Scope, owner: object, region: Provenance) -> Names:
        record = self._log.records.get(scope_id(scope))
        names = () if record is None else None if record.whole else tuple(record.keys)
        self._answers += type(scope), names
        self._skips |= region is Provenance.ARGUMENT and names is not None and not scope.everything().keys() <= {*names}
        return names

    def use_of(self, value: object, region: Provenance) -> Use:
        use = self._use_of(value, region)
        self._answers += Use, use
        self._skips |= region is Provenance.ARGUMENT and use is Use.NONE
        return use

    def overwritten(self, scope: Scope) -> Collection[Hashable]:
        def is_unread(value: object) -> bool:
            if category_of(value) is Category.COMPOSITE:
                return type(value) is tuple and id(value) not in self._log.used and all(map(is_unread, value))
            is_leaf = category_of(value) in (Category.TENSOR, Category.NUMBER) or type(value) is torch.Size
            return is_leaf and id(value) not in self._log.used and id(value) not in self._log.addressed

        keys = tuple(key for key in self._varying.get(scope_id(scope), ()) if is_unread(scope.get(key)))
        self._answers += (Mutation, keys) if keys else ()
        return keys

    def _use_of(self, value: object, region: Provenance) -> Use:
        category, used = category_of(value), id(value) in self._log.used
        needed, varying = used or region is not Provenance.ARGUMENT, Use.INPUT
        if id(value) in self._log.addressed:
            varying = Use.ADDRESS
        if category is Category.TENSOR and id(value) not in self._fakes:
            return Use.CONSTANT if used else Use.NONE
        if category is Category.NUMBER:
            symbol = symbol_of(value)
            varying = Use.INPUT if isinstance(symbol, Symbol) and symbol.tape is self._tape else Use.CONSTANT
        return varying if needed or category in (Category.INSTANCE, Category.CONTAINER) else Use.NONE

    def roots(self, visited: Callable[[ScopeId], bool], namespaces: bool) -> Iterator[Root]:
        """A scope that was read, but that no visited value leads to, is taken to be the same object in every call."""
        for token, record in self._log.records.items():
            if token[0] in self._log.transient:
                continue
            if record.is_read and not visited(token) and (record.namespace or not namespaces):
                self._roots[not namespaces].append(Root(type(record.scope), record.scope.container, record.path or ""))
                yield self._roots[not namespaces][-1]

    def queries(self) -> Sequence[Query]:
        return list(self._log.queries)

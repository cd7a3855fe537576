"""The Python state that one call depends on: its tensors, its host numbers, and a key for everything else.

Two calls with equal keys run the same Python, so the key is the guard on a captured program. What lies behind the
arguments' own containers is usually as it was at the last call, and then comes from a cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright.capture.guards.cache import Cache, CachedWalk
from shardwright.capture.guards.reads import Guess, Reads, Replay, Script
from shardwright.capture.host import hint_of
from shardwright.capture.keys import Key, Path, Place, Role, Site, spell
from shardwright.capture.modes import Modes
from shardwright.capture.objects import is_number
from shardwright.capture.scopes import (
    GradientScope,
    Scope,
)
from shardwright.capture.walk import Walk
from shardwright.ir import Number

__all__ = ["Frame", "Role", "spell"]

_HOST = Role.HOST


class Frame(Walk):
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        static: Iterable[str] = (),
        surprises: tuple[int, ...] = (),
        reads: Reads | Script | None = None,
        modes: Modes | None = None,
    ) -> None:
        """Without `reads`, it visits what the function is likely to use."""
        self.function, self.arguments, self.static = function, arguments, frozenset(static)
        self.surprises, self.modes = surprises, modes or Modes.current()
        """The surprises are the branches on finiteness that are known to go the unusual way in this call."""
        self.follow(reads or Guess(function))

    def again(self, reads: Reads | Script | None = None) -> Frame:
        """Another walk for the same call, over the state as it is now."""
        return Frame(self.function, self.arguments, self.static, self.surprises, reads or self.script, self.modes)

    def following(self, scripts: Iterable[Script]) -> Iterator[None]:
        """Follows each of the scripts in turn, starting with the one that it follows already."""
        current, others = self.script, dict.fromkeys(scripts)
        if current in others:
            yield
        for script in others:
            if script is not current:
                self.follow(script)
                yield

    def follow(self, reads: Reads | Script) -> None:
        """Walks anew. A capture's positions are those of a frame that follows its script."""
        self.script = reads if isinstance(reads, Script) else None
        for derived in ("scopes", "_tensor_index", "_object_index"):
            vars(self).pop(derived, None)
        self._begin(Replay(reads) if isinstance(reads, Script) else reads)
        self.cached: CachedWalk | None = None
        self._key += *self.modes.settings, self.surprises
        with torch._C.DisableTorchFunction():  # Split state answers for its metadata, but slowly.
            self._walk_arguments()
            own, postponed, self._key = tuple(self._key), list(self._postponed or ()), []
            if self.script is None:
                self._walk_rest(postponed)
                self.key: Key = own, tuple(self._key)
            else:
                self.script.cache = self.script.cache or Cache(self.script.accumulates)
                context = self._reads.position, [each[1:] for each in postponed]  # type: ignore[attr-defined]
                rest = functools.partial(self._walk_rest, postponed)
                self.key = own, self.script.cache.complete(self, [each.thing for each in postponed], context, rest)

    @functools.cached_property
    def scopes(self) -> list[tuple[Scope, Path, Place]]:
        return self.walked + [(Scope(table), path, Place.MODULE) for table, path in self.hook_tables]

    def scope(self, position: int) -> Scope:
        """After the `scopes` comes one for each tensor, with its gradient."""
        listed = len(self.walked) + len(self.hook_tables)
        if position >= listed:
            return GradientScope(self.tensors[position - listed])
        return self.walked[position][0] if position < len(self.walked) else self.scopes[position][0]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [self.objects[position] for position in self.optimizer_positions]

    is_number = staticmethod(is_number)

    @functools.cached_property
    def _tensor_index(self) -> dict[int, int]:
        return {id(tensor): position for position, tensor in enumerate(self.tensors)}

    @functools.cached_property
    def _object_index(self) -> dict[int, int]:
        return {id(thing): position for position, thing in enumerate(self.objects)}

    def position(self, tensor: Any) -> int | None:
        return self._tensor_index.get(id(tensor))

    def object_position(self, thing: Any) -> int | None:
        return self._object_index.get(id(thing))

    def number_at(self, site: Site) -> Any:
        return functools.reduce(tuple.__getitem__, site.within, self.walked[site.scope][0].get(site.key))

    def host_inputs(self) -> list[Number]:
        """The numbers, and then the values of the host tensors."""
        if _HOST not in self.roles:
            return list(self.numbers)
        held = [tensor.item() for tensor, role in zip(self.tensors, self.roles, strict=True) if role is _HOST]
        return self.numbers + [number if type(number) is float else hint_of(number) for number in held]

    def host_names(self) -> list[str]:
        """What the user calls each of the `host_inputs`."""
        names = [spell((self.walked[site.scope][1], site.key)) for site in self.number_sites]
        return names + [spell(path) for path, role in zip(self.tensor_paths, self.roles, strict=True) if role is _HOST]

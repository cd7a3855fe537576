"""Takes traced tensors back out of the caches in which models keep their index tables, masks and lists of weights."""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from shardwright.capture.objects import MEMO

_DEPTH = 4
_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")


def fakes_in(*things: Any) -> list[FakeTensor]:
    found, held = [], list(things)
    for _ in range(_DEPTH):
        kinds = {*map(type, held)}
        if any(issubclass(kind, FakeTensor) for kind in kinds):
            found += [thing for thing in held if issubclass(type(thing), FakeTensor)]
        containers = {kind for kind in kinds if issubclass(kind, dict | list | tuple)}
        held = gc.get_referents(*(thing for thing in held if type(thing) in containers))
    return found


def holds_fakes(thing: Any) -> bool:
    return bool(fakes_in(thing))


def all_memos() -> list[Any]:
    return [thing for thing in gc.get_referrers(MEMO) if type(thing) is MEMO]


def forget_memos(memos: Iterable[Any]) -> None:
    """A memo only saves time, so it may be emptied. The program then computes what it held on each call."""
    for memo in memos:
        if fakes_in(*gc.get_referents(memo)):
            memo.cache_clear()


def results_of(memo: Any) -> list[Any]:
    """What a memo holds. With a size limit, that includes the keys."""
    own = {*map(id, (type(memo), memo.__wrapped__, vars(memo), type(memo.cache_info())))}
    held = [thing for thing in gc.get_referents(memo) if id(thing) not in own]
    if memo.cache_info().maxsize is not None:
        return [thing for thing in held if type(thing) not in (object, type) and not _is_index(thing)]
    return [result for thing in held if type(thing) is dict for result in thing.values()]


def _is_index(thing: Any) -> bool:
    return type(thing) is dict and any(type(link).__name__ == "_lru_list_elem" for link in thing.values())


class StillMemoized:
    """Answers whether a memo has kept what it held when that was first asked."""

    def __init__(self, memo: Any) -> None:
        self._memo = memo
        self._held: list[Any] | None = None

    def __call__(self) -> bool:
        now = results_of(self._memo)
        self._held = now if self._held is None else self._held
        return {*map(id, self._held)} <= {*map(id, now)}


@contextlib.contextmanager
def keeping_weight_lists(objects: Iterable[object]) -> Iterator[None]:
    """A layer makes them anew whenever it finds other weights in its place, as it does under `functional_call`."""
    layers = [vars(thing) for thing in objects if isinstance(thing, torch.nn.RNNBase)]
    saved = [{name: layer[name] for name in _WEIGHT_LISTS} for layer in layers]
    yield
    for layer, lists in zip(layers, saved, strict=True):
        layer.update(lists)

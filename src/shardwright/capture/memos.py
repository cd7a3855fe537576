"""Takes traced tensors back out of the caches in which models keep their index tables, masks and lists of weights."""

import contextlib
import functools
import gc
from collections.abc import Iterable, Iterator

import torch
from torch._subclasses.fake_tensor import FakeTensor

_MEMO = type(functools.cache(id))
_DEPTH = 4
_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")


def forget_memos() -> None:
    """A memo only saves time, so it may be emptied. The program then computes what it held on each call."""
    for memo in (thing for thing in gc.get_referrers(_MEMO) if type(thing) is _MEMO):
        held = gc.get_referents(memo)
        for _ in range(_DEPTH):
            if any(type(thing) is FakeTensor for thing in held):
                memo.cache_clear()
            held = gc.get_referents(*(thing for thing in held if isinstance(thing, dict | list | tuple)))


@contextlib.contextmanager
def keeping_weight_lists(objects: Iterable[object]) -> Iterator[None]:
    """A layer makes them anew whenever it finds other weights in its place, as it does under `functional_call`."""
    layers = [vars(thing) for thing in objects if isinstance(thing, torch.nn.RNNBase)]
    saved = [{name: layer[name] for name in _WEIGHT_LISTS} for layer in layers]
    yield
    for layer, lists in zip(layers, saved, strict=True):
        layer.update(lists)

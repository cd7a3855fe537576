"""Takes traced tensors back out of `functools.lru_cache`s, in which models keep their index tables and masks."""

import functools
import gc

from torch._subclasses.fake_tensor import FakeTensor

_MEMO = type(functools.cache(id))
_DEPTH = 4


def forget_memos() -> None:
    """A memo only saves time, so it may be emptied. The program then computes what it held on each call."""
    for memo in (thing for thing in gc.get_objects() if type(thing) is _MEMO):
        held = gc.get_referents(memo)
        for _ in range(_DEPTH):
            if any(type(thing) is FakeTensor for thing in held):
                memo.cache_clear()
            held = gc.get_referents(*(thing for thing in held if isinstance(thing, dict | list | tuple)))

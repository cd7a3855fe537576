"""Has all ranks draw what rank 0 draws, while a step's Python runs on each of them."""

import contextlib
import pickle
import random
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from shardwright.capture.introspection.objects import Category, category_of
from shardwright.capture.side_effects import restore_state, state_of
from shardwright.cluster.group import Group
from shardwright.errors import Error


@contextlib.contextmanager
def first_ranks_draws(group: Group, name: str, objects: Iterable[object] = ()) -> Iterator[None]:
    """Collective. Covers the global generators of Python, NumPy and PyTorch, and any among the `objects`.

    A generator that was in step with rank 0's stays so. Any other goes on afterwards as if it had not been used.
    """
    if group.size == 1:
        yield
        return
    usual = random.random.__self__, np.random.random.__self__, torch.default_generator  # type: ignore[attr-defined]
    generators = list({id(x): x for x in (*usual, *filter(_has_state, objects))}.values())
    own = [pickle.dumps(state_of(x)) for x in generators]
    rows = group.handshake(f"{name}, in Python", [len(own), zlib.crc32(b"".join(own))])
    if len({count for count, _ in rows}) > 1:
        raise Error(f"{name} can reach more generators of random numbers on some ranks than on others.")
    first = own if all(row == rows[0] for row in rows) else group.run_on_first(lambda: own)
    with contextlib.ExitStack() as stack:
        for generator, ours, theirs in zip(generators, own, first, strict=True):
            if ours != theirs:
                stack.callback(restore_state, generator, pickle.loads(ours))
                restore_state(generator, pickle.loads(theirs))
        yield


def _has_state(thing: object) -> bool:
    is_generator = category_of(thing) is Category.GENERATOR or type(thing) is torch.Generator
    return is_generator and not isinstance(thing, random.SystemRandom)

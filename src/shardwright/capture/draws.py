"""Numbers the random draws of a step, and keeps capture from disturbing any real generator."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from shardwright.errors import Error
from shardwright.ir import Type, Value
from shardwright.ops.elementwise import add

_MARK = 0x5AAD_0C0D_E5EE_D001


class Draws:
    """The key of the n-th draw is the step's seed plus n.

    A draw is recognised by a ticket from PyTorch's real generator. So code that rewinds that generator to draw the
    same numbers again, as activation checkpointing does, gets the same key again.
    """

    def __init__(self) -> None:
        self.seed = Value(Type((), torch.int64), name="seed")
        self._numbers: dict[int, int] = {}

    @property
    def any(self) -> bool:
        return bool(self._numbers)

    def next_key(self) -> Value:
        with _disable_current_modes():
            ticket = int(torch.randint(1 << 62, (), device="cpu"))
        return add(self.seed, self._numbers.setdefault(ticket, len(self._numbers)))


@contextlib.contextmanager
def isolated_generators(function: str) -> Iterator[None]:
    """Restores all generators afterwards, and raises if the code used one that a later call would not."""
    saved = torch.get_rng_state(), random.getstate(), np.random.get_state()
    torch.default_generator.manual_seed(_MARK)
    try:
        yield
        if torch.default_generator.initial_seed() != _MARK:
            raise Error(f"{function} seeds PyTorch's generator. Call torch.manual_seed outside the compiled function.")
        if random.getstate() != saved[1] or not all(map(np.array_equal, np.random.get_state(), saved[2])):
            raise Error(
                f"{function} draws from Python's or NumPy's generator, but its Python runs only once, so every call "
                "would get the same draw. Use torch.rand, or draw outside and pass the number in."
            )
    finally:
        torch.set_rng_state(saved[0])
        random.setstate(saved[1])
        np.random.set_state(saved[2])

"""The global generators of PyTorch, Python and NumPy, which have to be alike on ranks that act as one process."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shardwright.checkpoint import stateful
from shardwright.cluster.group import Group
from shardwright.runtime.state.deferral import settle


def follow_first_rank(group: Group) -> None:
    """Collective. Every rank's generators go on from rank 0's."""
    if group.size > 1:
        settle()
        group.handshake("the seeding of all ranks alike")
        _restore(group.run_on_first(_states))


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    states = _states()
    try:
        yield
    finally:
        _restore(states)


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _accesses() -> dict[str, stateful.StateAccess]:
    return {name: access for name, x in stateful.global_generators().items() if (access := stateful.access_to(x))}


def _states() -> dict[str, Any]:
    return {name: access.get() for name, access in _accesses().items()}


def _restore(states: Mapping[str, Any]) -> None:
    for name, access in _accesses().items():
        if name in states:
            access.set(states[name])

"""How sharded state reaches the front end that defers work on it, which lies above the runtime."""

from collections.abc import Callable
from typing import Any, Protocol

import torch


class Deferral(Protocol):
    def takes(self, arguments: object) -> bool:
        """Whether a call with these sharded tensors among its arguments can be deferred."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def whole_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Collective."""

    def settle(self) -> None:
        """Collective, if any work is deferred. Runs it."""


deferrals: list[Deferral] = []


def deferral_for(arguments: object) -> Deferral | None:
    return next((deferral for deferral in deferrals if deferral.takes(arguments)), None)


def settle() -> None:
    """To be called before shards are read or written."""
    for deferral in deferrals:
        deferral.settle()

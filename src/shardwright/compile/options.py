"""The user's say in how one rank's program becomes kernels."""

from dataclasses import dataclass

from shardwright.backends import BACKENDS
from shardwright.errors import Error


@dataclass(frozen=True)
class KernelOptions:
    backend: str | None = None
    unfused: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in BACKENDS:
            raise Error(f"backend is one of {', '.join(map(repr, BACKENDS))}, not {self.backend!r}.")

"""The user's say in how one rank's program becomes kernels."""

from dataclasses import dataclass

from shardwright.backends import BACKENDS
from shardwright.errors import Error


@dataclass(frozen=True)
class KernelOptions:
    backend: str | None = None
    unfused: frozenset[str] = frozenset()
    tune: float = 3.0
    """Seconds."""

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in BACKENDS:
            raise Error(f"backend is one of {', '.join(map(repr, BACKENDS))}, not {self.backend!r}.")
        if isinstance(self.tune, bool) or not isinstance(self.tune, int | float) or not self.tune >= 0:
            raise Error(f"tune is the number of seconds to spend on timing kernels, or 0 for none, not {self.tune!r}.")

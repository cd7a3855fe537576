"""What a load is going to do. All of it is worked out and checked, on all ranks, before any of it is done."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwright.checkpoint.filling import Fill
from shardwright.cluster.group import WORLD
from shardwright.errors import Error
from shardwright.runtime.state.tensor import ShardedTensor


@dataclass(frozen=True)
class Trial:
    """A change by an object's own code, which may refuse it."""

    name: str
    make: Callable[[], Any]
    undo: Callable[[], Any]


@dataclass
class Changes:
    identity: str | None = None
    """A checkpoint's digest, which has to be the same on all ranks."""
    files: list[Path] = field(default_factory=list)
    """Those that carry no digest of their own. They too have to be the same."""
    trials: list[Trial] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)
    endings: list[Callable[[], Any]] = field(default_factory=list)
    """Assignments, which cannot fail."""
    notes: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)

    def carry_out(self, after_reading: Callable[[], None]) -> None:
        """Collective. `after_reading` may still disown what was read."""
        # Where warnings are errors, that has to stop all ranks.
        WORLD.run(self._warn)
        with contextlib.ExitStack() as undoing:
            WORLD.run(lambda: self._try(undoing))
            undoing.pop_all()
        try:
            WORLD.run(lambda: self._fill(after_reading))
        except BaseException:
            for fill in self.fills:
                if isinstance(fill.tensor, ShardedTensor):
                    fill.tensor.shard.valid = False
            raise

    def _warn(self) -> None:
        for note in self.notes if WORLD.rank == 0 else ():
            warnings.warn(note, stacklevel=6)

    def _try(self, undoing: contextlib.ExitStack) -> None:
        for trial in self.trials:
            undoing.callback(_quietly, trial.undo)
            try:
                trial.make()
            except Exception as error:
                raise Error(
                    f"{trial.name} refused its saved state, so nothing was loaded. {type(error).__name__}: {error}"
                ) from error

    def _fill(self, after_reading: Callable[[], None]) -> None:
        for fill in self.fills:
            try:
                fill.run()
            except Exception as error:
                raise Error(f"Reading {fill.name} failed, and left the state half loaded: {error}") from error
        after_reading()
        for ending in self.endings:
            ending()


def _quietly(undo: Callable[[], Any]) -> None:
    """An object that refused its new state may refuse the old one too, and the first refusal is the one to report."""
    with contextlib.suppress(Exception):
        undo()


def listed(names: Iterable[str], most: int = 6) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

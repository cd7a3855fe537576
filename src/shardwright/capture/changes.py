"""Says what differs between a call and the captures that do not serve it, in the user's own names."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.capture.captured import Captured
from shardwright.capture.frame import Frame
from shardwright.capture.keys import MODES, TENSOR_FIELDS, Path, Role, spell


@dataclass(frozen=True)
class Change:
    what: str
    how: str
    advice: str


_PAD = "Pad batches to a few fixed sizes."
_PASS = "If it is a number, pass it as an argument, and leave it out of static_argnames."
_FIXED = (
    "It decides a branch or a shape, or goes through float() or int(). "
    "Work that out before the call, and step a scheduler outside the compiled function."
)


def change_from(earlier: Sequence[Captured], frame: Frame) -> Change:
    """Compares with the capture that agrees for longest, and among those with the latest, which comes first."""
    nearest = max(earlier, key=lambda captured: _agreement(captured.key, frame.key))
    position = _agreement(nearest.key, frame.key)
    if nearest.key == frame.key:
        names = frame.host_names()
        culprits = dict.fromkeys(names[number] for number in nearest.tape.culprits(frame.host_inputs()))
        return Change(" or ".join(list(culprits)[:3]), "has a new value", _FIXED)
    if position == len(frame.key) - 1:
        return Change("the first value that is not finite", "is another one", "Test all values in one branch.")
    old, new = nearest.key[position], frame.key[position]  # type: ignore[index]
    if position < len(MODES):
        return Change(MODES[position], f"went from {old} to {new}", "Set it inside the function.")
    path = _Located(frame).path_at(position)
    if _is_tensor(old) and _is_tensor(new):
        field, before, now = next(entry for entry in zip(TENSOR_FIELDS, old, new, strict=True) if entry[1] != entry[2])
        before, now = (list(x) if isinstance(x, tuple) else x for x in (before, now))
        advice = _PAD if field == "shape" else "Keep it the same from call to call."
        return Change(f"the {field} of {spell(path)}", f"went from {before} to {now}", advice)
    if all(type(x) is tuple and len(x) == 2 for x in (old, new)) and old[0] == new[0]:
        path, old, new = (path, new[0]), old[1], new[1]
    told = all(isinstance(x, str | int | float | None) for x in (old, new))
    return Change(spell(path) or "the function", f"went from {old} to {new}" if told else "is another object", _PASS)


def _agreement(old: Any, new: Any) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((position for position, (a, b) in pairs if a != b), min(len(old), len(new)))


def _is_tensor(entry: Any) -> bool:
    return type(entry) is tuple and len(entry) == len(TENSOR_FIELDS) and isinstance(entry[0], Role)


class _Located(Frame):
    """Walks once more, and notes which stretch of the key each value wrote. Calls are spared that work."""

    def __init__(self, frame: Frame) -> None:
        self._stretches: list[tuple[range, Path]] = []
        super().__init__(frame.function, frame.arguments, frame.static, frame.surprises)

    def path_at(self, position: int) -> Path:
        """Inner values end first."""
        return next((path for stretch, path in self._stretches if position in stretch), "")

    def _note(self, path: Path, visit: Callable[..., None], *args: Any) -> None:
        start = len(self._key)
        visit(*args)
        self._stretches.append((range(start, len(self._key)), path))

    def _visit(self, value: Any, path: Path, *args: Any) -> None:
        self._note(path, super()._visit, value, path, *args)

    def _visit_tensor(self, tensor: torch.Tensor, path: Path, *args: Any) -> None:
        self._note(path, super()._visit_tensor, tensor, path, *args)

    def _visit_optimizer(self, optimizer: torch.optim.Optimizer, path: Path) -> None:
        self._note(path, super()._visit_optimizer, optimizer, path)

    def _visit_items(self, items: Iterable[tuple[Hashable, Any]], scope: int) -> None:
        self._note(self._scopes[scope][2], super()._visit_items, items, scope)

    def _visit_class(self, kind: type, names: Iterable[str]) -> None:
        self._note(kind.__name__, super()._visit_class, kind, names)

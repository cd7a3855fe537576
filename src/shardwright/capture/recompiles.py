"""Says why a call needs a new capture: which guard failed, in the user's own names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.capture.captured import Captured
from shardwright.capture.guards.frame import Frame
from shardwright.capture.guards.policies import GuardSpec, SpecPolicy
from shardwright.capture.introspection.modes import SETTINGS
from shardwright.capture.introspection.sources import TENSOR_FIELDS, Key, Role, Source, source_name


@dataclass(frozen=True)
class RecompileReason:
    what: str
    how: str
    advice: str


_PAD = "Pad batches to a few fixed sizes."
_PASS = "If it is a number, pass it as an argument, and leave it out of static_argnames."
_FIXED = (
    "It decides a branch or a shape, or goes through float() or int(). "
    "Work that out before the call, and step a scheduler outside the compiled function."
)


def recompile_reason(earlier: Sequence[Captured], call: Frame) -> RecompileReason:
    """Compares the call with the capture whose key agrees for longest. Among equals, the latest comes first."""
    frames = {spec: _AnnotatedFrame(call, spec) for spec in {captured.spec for captured in earlier}}
    nearest = max(earlier, key=lambda captured: _agreement(captured.key, frames[captured.spec].key))
    frame = frames[nearest.spec]
    is_alike = nearest.key[1] == frame.key[1] and nearest.sizes and nearest.sizes.matches(frame.key[0])
    if is_alike and nearest.sizes and not nearest.sizes.bind(frame.tensors):
        return RecompileReason("a size", "is one that the step treats in a way of its own", _PAD)
    if nearest.key == frame.key or is_alike:
        names = frame.host_names()
        culprits = dict.fromkeys(names[number] for number in nearest.tape.culprits(frame.host_inputs()))
        return RecompileReason(" or ".join(list(culprits)[:3]), "has a new value", _FIXED)
    position = _agreement(nearest.key, frame.key)
    old, new = (_entry(key, position) for key in (nearest.key, frame.key))
    if position < len(SETTINGS):
        return RecompileReason(SETTINGS[position], f"went from {old} to {new}", "Set it inside the function.")
    if position == len(SETTINGS):
        return RecompileReason(
            "a branch on values",
            "goes another way",
            "Test all values in one branch, and leave out tests for empty selections.",
        )
    path = frame.path_at(position)
    if _is_tensor(old) and _is_tensor(new):
        field, before, now = next(entry for entry in zip(TENSOR_FIELDS, old, new, strict=True) if entry[1] != entry[2])
        before, now = (list(x) if isinstance(x, tuple) else x for x in (before, now))
        advice = _PAD if field == "shape" else "Keep it the same from call to call."
        return RecompileReason(f"the {field} of {source_name(path)}", f"went from {before} to {now}", advice)
    told = all(type(x) is tuple and len(x) == 2 and isinstance(x[1], type) for x in (old, new))
    how = f"went from {old[0]} to {new[0]}" if told else "is another object"
    return RecompileReason(source_name(path) or "the function", how, _PASS)


def _entry(key: Key, position: int) -> Any:
    return (*key[0], *key[1], None)[position]


def _agreement(old: Key, new: Key) -> int:
    first, second = (*old[0], *old[1]), (*new[0], *new[1])
    pairs = enumerate(zip(first, second, strict=False))
    return next((position for position, (a, b) in pairs if a != b), min(len(first), len(second)))


def _is_tensor(entry: object) -> bool:
    return type(entry) is tuple and len(entry) == len(TENSOR_FIELDS) and isinstance(entry[0], Role)


class _AnnotatedFrame(Frame):
    """Flattens once more, and notes which part of the key each value wrote. Ordinary calls are spared that work."""

    def __init__(self, frame: Frame, spec: GuardSpec) -> None:
        self._spans: list[tuple[range, Source]] = []
        self._start = 0
        super().__init__(
            frame.function, frame.arguments, frame.static, frame.failed_assumptions, SpecPolicy(spec), frame.modes
        )

    def path_at(self, position: int) -> Source:
        """Inner values end first."""
        return next((path for span, path in self._spans if position in span), "")

    def _note(self, path: Source, visit: Callable[..., None], *args: object, **options: object) -> None:
        start = self._start + len(self._key)
        visit(*args, **options)
        self._spans.append((range(start, self._start + len(self._key)), path))

    def _walk_arguments(self) -> None:
        super()._walk_arguments()
        self._start = len(self._key)

    def _visit(self, value: object, path: Source, *args: object) -> None:
        self._note(path, super()._visit, value, path, *args)

    def _visit_tensor(self, tensor: torch.Tensor, path: Source, *args: object) -> None:
        self._note(path, super()._visit_tensor, tensor, path, *args)

    def _visit_stateful(self, value: object, path: Source) -> None:
        self._note(path, super()._visit_stateful, value, path)

    def _visit_optimizer(self, optimizer: torch.optim.Optimizer, path: Source) -> None:
        self._note(path, super()._visit_optimizer, optimizer, path)

    def _visit_scope(self, scope: object, owner: object, path: Source, *args: object, **options: object) -> None:
        self._note(path, super()._visit_scope, scope, owner, path, *args, **options)

    def _poll(self, path: Source, *args: object) -> None:
        self._note(path, super()._poll, path, *args)

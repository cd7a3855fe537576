"""Python state as one call found it, so that the function can be captured again later, on other tensors.

By the time of the backward pass, a module may be in another mode, or have lost the hooks and the parameters that
`functional_call` lent it.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from shardwright.capture.frame import Frame
from shardwright.capture.guards.journal import is_unchanged
from shardwright.capture.objects import Category, category_of, leaves_of
from shardwright.capture.patches import unpatched
from shardwright.capture.scopes import MISSING, Contents, Scope
from shardwright.capture.substitution import Substitution, swapped, with_numbers


class Snapshot:
    def __init__(self, frame: Frame, stand_ins: Sequence[Tensor]) -> None:
        """It holds `stand_ins` in place of the frame's tensors, whose graphs would otherwise pile up."""
        self._stand_ins, self._number_sites, self._polls = stand_ins, frame.number_sites, frame.polls
        self.function, self.surprises, self.modes = frame.function, frame.surprises, frame.modes
        self.objects = frame.objects
        twins = dict(zip(map(id, frame.tensors), stand_ins, strict=True))
        self._contents = [swapped(scope.read(), twins) for scope, _, _ in frame.scopes]
        self.arguments: dict[str, Any] = {}
        """Filled while the snapshot is restored."""
        self.scopes = [Scope(self.arguments), *(scope for scope, _, _ in frame.scopes[1:])]

    def is_restorable(self) -> bool:
        """Arrays and the environment are not kept, so they have to be as they were."""
        return all(function(*arguments) == answer for function, arguments, answer in self._polls)

    def has_changed(self, position: int, key: Hashable) -> bool:
        """Whether a scope now holds something else, tensors apart. `MISSING` stands for all keys."""
        old, now = self._contents[position], self.scopes[position].read()
        pairs = [
            (old.get(name, MISSING), now.get(name, MISSING)) for name in ({**old, **now} if key is MISSING else [key])
        ]
        return not all(_is_alike(*pair) for pair in pairs)

    def read(self) -> list[Contents]:
        """What the frame's scopes hold at present."""
        return [scope.read() for scope in self.scopes]

    def restored(self, tensors: Sequence[Tensor], numbers: Sequence[Any], others: Mapping[int, Any]) -> Substitution:
        """`others` has the stand-ins for files and iterators."""
        twins = {**others, **dict(zip(map(id, self._stand_ins), tensors, strict=True))}
        contents = with_numbers([swapped(held, twins) for held in self._contents], self._number_sites, numbers)

        def replace(saved: list[Contents]) -> list[Contents]:
            pairs = zip(saved, contents, strict=True)
            return [
                {k: now[k] if k in now and unpatched(now[k]) is x else x for k, x in then.items()}
                for now, then in pairs
            ]

        return Substitution(self.scopes, replace)


def _is_alike(old: Any, new: Any) -> bool:
    first, second = leaves_of(old), leaves_of(new)
    return len(first) == len(second) and all(
        is_unchanged(a, b) or category_of(a) is category_of(b) is Category.TENSOR
        for a, b in zip(first, second, strict=True)
    )

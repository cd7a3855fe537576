"""Python state as one call found it, so that the function can be captured again later, on other tensors.

By the time of the backward pass, a module may be in another mode, or have lost the hooks and the parameters that
`functional_call` lent it.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.capture.frame import Frame
from shardwright.capture.scopes import Contents, Scope
from shardwright.capture.substitution import swap_tensors, with_numbers

_DEVICES = ("cpu", "cuda")


class Snapshot:
    def __init__(self, frame: Frame, stand_ins: Sequence[Tensor]) -> None:
        """It holds `stand_ins` in place of the frame's tensors, whose graphs would otherwise pile up."""
        self._stand_ins, self._number_sites = stand_ins, frame.number_sites
        self.function, self.static, self.surprises = frame.function, frame.static, frame.surprises
        twins = dict(zip(map(id, frame.tensors), stand_ins, strict=True))
        self._contents = [swap_tensors(scope.read(), twins) for scope, _, _ in frame.scopes]
        self.arguments: dict[str, Any] = {}
        """Filled while the snapshot is restored."""
        self._scopes = [Scope(self.arguments), *(scope for scope, _, _ in frame.scopes[1:])]
        self._grad_mode, self._dtype = torch.is_grad_enabled(), torch.get_default_dtype()
        self._autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in _DEVICES]

    def key(self) -> Hashable:
        """Changes with whatever the function can see and the snapshot does not hold, such as a class's attribute."""
        with self.restored(self._stand_ins, None), self.modes():
            return Frame(self.function, self.arguments, self.static).key

    def read(self) -> list[Contents]:
        """What the frame's scopes hold at present."""
        return [scope.read() for scope in self._scopes]

    @contextlib.contextmanager
    def restored(self, tensors: Sequence[Tensor], numbers: Sequence[Any] | None) -> Iterator[None]:
        twins = dict(zip(map(id, self._stand_ins), tensors, strict=True))
        contents = [swap_tensors(held, twins) for held in self._contents]
        contents = contents if numbers is None else with_numbers(contents, self._number_sites, numbers)
        saved = self.read()
        try:
            for scope, held in zip(self._scopes, contents, strict=True):
                scope.write(held)
            yield
        finally:
            for scope, held in zip(self._scopes, saved, strict=True):
                scope.write(held)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad_mode))
            for kind, dtype in zip(_DEVICES, self._autocast, strict=True):
                if dtype or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype or None, enabled=bool(dtype)))
            if torch.get_default_dtype() != self._dtype:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self._dtype)
            yield

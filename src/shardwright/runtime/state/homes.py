"""Remembers how split state and its aliases lay in one storage, so that they share one again when they are whole."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from shardwright.ir import Shape, Strides

Span = tuple[int, int]
"""A first byte, and the one after the last."""


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return 0 if 0 in shape else (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))) * itemsize


def meet(first: Span, second: Span) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])


def write(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`copy_`, also to a tensor that is expanded."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(values[once])
    return target


class Memory:
    """A storage, which is given up while only sealed tensors would lie in it."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self.device = nbytes, device
        self.storage: torch.UntypedStorage | None = None
        self.state: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.aliases: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        """Those that are sealed, by their `id`."""
        self._gaps: list[tuple[int, torch.Tensor]] = []

    @staticmethod
    def of(storage: torch.UntypedStorage) -> Memory | None:
        return _held.get(storage._cdata)

    def hold(self, storage: torch.UntypedStorage) -> None:
        self.storage, _held[storage._cdata] = storage, self

    def release(self, covered: Iterable[Span]) -> None:
        """Keeps a copy of the bytes that no shard has, such as the padding in a flat buffer."""
        storage, done = self.allocated(), 0
        contents = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
        for start, stop in [*sorted(covered), (self.nbytes, self.nbytes)]:
            self._gaps += [(done, contents[done:start].clone())] if start > done else []
            done = max(done, stop)
        self.storage = None
        del _held[storage._cdata]

    def allocated(self) -> torch.UntypedStorage:
        if self.storage is not None:
            return self.storage
        contents = torch.zeros(self.nbytes, dtype=torch.uint8, device=self.device)
        for start, gap in self._gaps:
            contents[start : start + len(gap)] = gap
        self._gaps = []
        self.hold(contents.untyped_storage())
        return contents.untyped_storage()


_held: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Home:
    """Where a sealed tensor lies when it is whole. `start` counts bytes."""

    memory: Memory
    start: int
    shape: Shape
    strides: Strides
    dtype: torch.dtype
    is_conj: bool = False
    is_neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor, memory: Memory) -> Home:
        start, shape = int(tensor.storage_offset()) * tensor.itemsize, tuple(tensor.shape)
        return Home(memory, start, shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())

    @property
    def span(self) -> Span:
        return self.start, self.start + extent(self.shape, self.strides, self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        """Whether each byte of the span is part of an element."""
        reach = 1
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and step > reach:
                return False
            reach += (size - 1) * step
        return True

    def tensor(self) -> torch.Tensor:
        view = torch.empty(0, dtype=self.dtype, device=self.memory.device)
        view.set_(self.memory.allocated(), self.start // self.dtype.itemsize, self.shape, self.strides)
        view = view.conj() if self.is_conj else view
        return torch._neg_view(view) if self.is_neg else view

"""What a load is going to do. All of it is worked out and checked, on all ranks, before any of it is done."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from shardwright.cluster import Link, Mesh
from shardwright.cluster.group import WORLD, Group
from shardwright.errors import Error
from shardwright.ir import Shape
from shardwright.runtime.state.aliases import Alias
from shardwright.runtime.state.tensor import Shard, ShardedTensor, leave_meta, make_sharded, placeholder
from shardwright.runtime.state.writes import note_writes
from shardwright.sharding.boxes import Index, held_boxes, overlap, whole, within
from shardwright.sharding.placement import Box, Partial, Placement, Shares, Split, local_shape

CPU = torch.device("cpu")


class TensorSource(Protocol):
    def check(self, wanted: Sequence[Box]) -> None:
        """Raises if these boxes cannot be read."""

    def pieces(self, wanted: Sequence[Box]) -> Iterator[tuple[Box, torch.Tensor]]:
        """Boxes that cover the wanted ones, with their values."""


@dataclass(frozen=True)
class InMemory:
    """Values that are in memory already."""

    values: torch.Tensor

    def check(self, wanted: Sequence[Box]) -> None:
        pass

    def pieces(self, wanted: Sequence[Box]) -> Iterator[tuple[Box, torch.Tensor]]:
        yield whole(self.values.shape), self.values


@dataclass(frozen=True)
class TensorLoad:
    """Reads a tensor in place. Each rank reads only the boxes that it is to hold.

    A sharded tensor keeps its placement. One on the meta device gets memory on `device`, sharded in `shares` if it
    `may_split`. That split is provisional: the first step moves each shard to where its plan wants it.
    """

    name: str
    tensor: torch.Tensor
    source: TensorSource
    device: torch.device = CPU
    may_split: bool = True
    dtype: torch.dtype | None = None
    """The one that the tensor is to have from now on, if that is not its own."""
    shares: Shares | None = None
    group: Group = WORLD

    def check(self) -> None:
        if isinstance(self.tensor, Alias):
            raise Error(f"{self.name} cannot be loaded. {self.tensor._refusal()}")
        if self.dtype and isinstance(self.tensor, ShardedTensor):
            raise Error(f"{self.name} has to become {self.dtype}, but is split. Call sw.gather(model) before sw.load.")
        if self.tensor.is_meta and weakref.getweakrefs(self.tensor):
            raise Error(f"{self.name} cannot leave the meta device while there is a weak reference to it.")
        self.source.check([box for box, _ in self._boxes()])

    def run(self) -> None:
        boxes, tensor = self._boxes(), self.tensor
        if tensor.is_meta:
            self._allocate()
        elif self.dtype:
            tensor.data = torch.empty_like(tensor, dtype=self.dtype)
        shard = tensor.shard if isinstance(tensor, ShardedTensor) else None
        if isinstance(tensor, ShardedTensor):
            note_writes([tensor])
        memory = shard.local if shard else tensor.detach()
        if shard and not boxes:
            memory.zero_()
        for piece, values in self.source.pieces([box for box, _ in boxes]):
            for box, index in boxes:
                common = overlap(piece, box)
                if common is not None:
                    memory[index][within(common, box)].copy_(values[within(common, piece)])
        if shard:
            shard.valid, shard.zeroed = True, False

    def _layout(self) -> tuple[Mesh, Placement] | None:
        tensor = self.tensor
        if isinstance(tensor, ShardedTensor):
            return tensor.shard.mesh, tensor.shard.placement
        if tensor.is_meta and self.may_split and self.shares and tensor.numel() > 1:
            return _provisional_split(tuple(tensor.shape), self.shares)
        return None

    def _boxes(self) -> list[tuple[Box, Index]]:
        layout, shape, rank = self._layout(), tuple(self.tensor.shape), self.group.rank
        if layout is None:
            return held_boxes(shape, (), ())
        mesh, placement = layout
        if rank not in mesh.ranks:
            return []
        at = mesh.coordinates(rank)
        adds_nothing = any(isinstance(entry, Partial) and member for entry, member in zip(placement, at, strict=True))
        return [] if adds_nothing else held_boxes(shape, placement, at)

    def _allocate(self) -> None:
        tensor, layout, dtype = self.tensor, self._layout(), self.dtype or self.tensor.dtype
        if layout is None:
            leave_meta(tensor, torch.empty_like(tensor, dtype=dtype, device=self.device))
            return
        (mesh, placement), strides = layout, tensor.stride()
        shape = local_shape(tuple(tensor.shape), placement, mesh.coordinates(self.group.rank))
        local = torch.empty(shape, dtype=dtype, device=self.device)
        leave_meta(tensor, placeholder(tensor.shape, dtype, self.device))
        make_sharded(tensor, Shard(local, mesh, placement, self.name, self.group), strides)


def _provisional_split(shape: Shape, shares: Shares) -> tuple[Mesh, Placement]:
    size = len(shares.fractions)
    dim = next((dim for dim, extent in enumerate(shape) if extent >= size), shape.index(max(shape)))
    unmeasured = Link(1.0, 0.0)  # No plan is made on this mesh.
    return Mesh((size,), tuple(range(size)), (unmeasured,)), (Split(dim, 1, shape[dim], shares),)


def read_whole(source: TensorSource, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=CPU)
    TensorLoad("", tensor, source).run()
    return tensor


@dataclass(frozen=True)
class ObjectLoad:
    """A load by an object's own code, which may refuse it."""

    name: str
    apply: Callable[[], object]
    undo: Callable[[], object]


@dataclass
class LoadPlan:
    identity: str | None = None
    """A checkpoint's digest, which has to be the same on all ranks."""
    files: list[Path] = field(default_factory=list)
    """Those that carry no digest of their own. They too have to be the same."""
    object_loads: list[ObjectLoad] = field(default_factory=list)
    loads: list[TensorLoad] = field(default_factory=list)
    assignments: list[Callable[[], object]] = field(default_factory=list)
    """These come last, and cannot fail."""
    notes: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)

    def execute(self, group: Group, after_reading: Callable[[], None]) -> None:
        """Collective. `after_reading` may still reject what was read."""
        # Where warnings are errors, that has to stop all ranks.
        group.run_on_first(self._warn)
        with contextlib.ExitStack() as rollback:
            group.run(lambda: self._load_objects(rollback))
            rollback.pop_all()
        try:
            group.run(lambda: self._load_tensors(after_reading))
        except BaseException:
            for load in self.loads:
                if isinstance(load.tensor, ShardedTensor):
                    load.tensor.shard.valid = False
            raise

    def _warn(self) -> None:
        for note in self.notes:
            warnings.warn(note, stacklevel=6)

    def _load_objects(self, rollback: contextlib.ExitStack) -> None:
        for each in self.object_loads:
            rollback.callback(_quietly, each.undo)
            try:
                each.apply()
            except Exception as error:
                raise Error(
                    f"{each.name} refused its saved state, so nothing was loaded. {type(error).__name__}: {error}"
                ) from error

    def _load_tensors(self, after_reading: Callable[[], None]) -> None:
        for load in self.loads:
            try:
                load.run()
            except Exception as error:
                raise Error(f"Reading {load.name} failed, and left the state half loaded: {error}") from error
        after_reading()
        for assignment in self.assignments:
            assignment()


def _quietly(undo: Callable[[], object]) -> None:
    """An object that refused its new state may refuse the old one too, and the first refusal is the one to report."""
    with contextlib.suppress(Exception):
        undo()


def listed(names: Iterable[str], most: int = 6) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

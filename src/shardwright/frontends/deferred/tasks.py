"""The data of deferred work: values that are yet to be computed, the memory that holds them, and what computes them."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from shardwright.capture import Captured
from shardwright.ir import Number, Phase, Shape, State, Strides
from shardwright.ir.bindings import Bindings
from shardwright.ir.counts import counts_of
from shardwright.ops.checks import Assume
from shardwright.ops.selections import CheckSize
from shardwright.plan import fingerprint
from shardwright.runtime.state.tensor import Shard, ShardedTensor

CELL, VIEWS = "_shardwright_cell", "_shardwright_views"
"""The attributes under which a deferred tensor has its cell, and the views that lead from there to it."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Future:
    """A value. It never changes, and has no strides. Until it has been computed, its `tensor` is None, and any count in
    its shape is at its bound.
    """

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    varying: tuple[int, ...] = ()
    """The dimensions that are symbolic in the program that computes it."""
    tensor: Tensor | None = None
    state: State | None = None
    """Set if the tensor is sharded."""
    engine: Any = None
    """The engine that computes it, or that has left it sharded."""
    failure: str | None = None
    shard: weakref.ref[Shard] | None = None
    version: int = 0
    """For state, its shard, and the version at which that had this value."""

    @staticmethod
    def of(tensor: Tensor) -> Future:
        """The present value of a plain tensor, which its owner may overwrite before any task has read it."""
        copy = tensor.detach().clone(memory_format=torch.contiguous_format).resolve_conj().resolve_neg()
        return Future(tuple(copy.shape), copy.dtype, copy.device, tensor=copy)

    @property
    def is_whole(self) -> bool:
        return self.tensor is not None and self.state is None

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class Home:
    """Sharded state, which a program overwrites in place. `stored` is the value that its shards hold, if any yet."""

    tensor: ShardedTensor | None
    """None for state that only a later step would create."""
    state: State
    stored: Future | None

    def store(self, future: Future) -> None:
        assert self.tensor is not None
        future.tensor, future.state = self.tensor, self.state
        future.shard, future.version = weakref.ref(self.tensor.shard), self.tensor.shard.version
        self.stored = _stored[id(self.tensor)] = future


_stored: weakref.WeakValueDictionary[int, Future] = weakref.WeakValueDictionary()


def stored_future(tensor: ShardedTensor) -> Future | None:
    """The future that stands for what the shards hold, if any does. Another function may have written to them since."""
    future = _stored.get(id(tensor))
    is_current = future and future.tensor is tensor and future.shard and future.shard() is tensor.shard
    return future if future and is_current and future.version == tensor.shard.version else None


class Cell:
    """The storage that a deferred tensor shares with its views. A write gives it another future."""

    __slots__ = ("__weakref__", "future", "home", "is_aliased", "plain", "strides")

    living: ClassVar[weakref.WeakSet[Cell]] = weakref.WeakSet()
    """A future that none of these holds, and that no task reads, is never stored."""

    def __init__(self, future: Future, strides: Strides, home: Home | None = None) -> None:
        self.future, self.strides, self.home = future, strides, home
        self.plain: Tensor | None = None
        """Once the value has been read whole, the memory that takes the future's place."""
        self.is_aliased = False
        """Whether eager code would have it share memory with another cell."""
        Cell.living.add(self)


class TaskKind(enum.Enum):
    CALL = enum.auto()
    BACKWARD = enum.auto()
    STEP = enum.auto()
    OP = enum.auto()


@dataclass(slots=True)
class SharedSeed:
    """A call and its backward pass draw the same numbers. Rank 0's seed replaces that of any other rank."""

    value: int


@dataclass(eq=False, slots=True)
class Task:
    kind: TaskKind
    engine: Any
    captured: Captured
    sizes: Bindings
    inputs: Sequence[Future | None]
    """One for each tensor that the program takes, or None where it reads nothing."""
    numbers: Sequence[Number]
    """Every host scalar on the tape."""
    seed: SharedSeed | None
    line: str
    phase: Phase | None = None
    """Replaces that of the program's nodes."""
    outputs: list[Future] = field(default_factory=list)
    writes: list[tuple[Home, Future]] = field(default_factory=list)
    written: list[Cell] = field(default_factory=list)
    """The cells of those homes, which nothing else may be keeping."""
    run_eagerly: Callable[[list[Tensor]], list[Tensor]] | None = None
    forward: Task | None = None
    """A backward pass computes its call's outputs too, ahead of its own. In one program, it takes that call's place."""
    steady: Task | None = None
    """What later steps will run, if this one creates state."""

    def with_outputs(self, first: int = 0) -> Task:
        """Makes a future for each of the program's outputs from `first` on."""
        captured = self.captured
        for position, value in enumerate(captured.program.outputs[first:], first):
            target = captured.program.updates.get(position)
            device = captured.outputs[position].device if target is None else captured.layouts[target][1]
            varying = tuple(dim for dim, size in enumerate(value.shape) if type(size) is not int)
            self.outputs.append(Future(self.sizes.of(value.shape), value.dtype, device, varying, engine=self.engine))
        return self

    def write(self, cell: Cell, future: Future) -> None:
        cell.future = future
        if cell.home is not None:
            self.writes.append((cell.home, future))
            self.written.append(cell)


class ProgramFacts(NamedTuple):
    identity: str
    """Equal, on any rank, for equal programs."""
    reads: list[bool]
    """For each tensor input, whether the program reads or overwrites it."""
    has_symbols: bool
    """Whether it has symbolic sizes or counts."""
    may_restart: bool
    """Whether it rests on an assumption."""


_facts: MutableMapping[Captured, ProgramFacts] = weakref.WeakKeyDictionary()


def facts_of(captured: Captured) -> ProgramFacts:
    if (facts := _facts.get(captured)) is None:
        program = captured.program
        named = {*program.outputs, *(program.inputs[target] for target in program.updates.values())}
        reads = [bool(program.users[value]) or value in named for value in program.inputs[: len(captured.layouts)]]
        has_symbols = captured.sizes is not None or any(map(counts_of, program.nodes))
        may_restart = any(
            isinstance(x.op.check if isinstance(x.op, CheckSize) else x.op, Assume) for x in program.nodes
        )
        facts = _facts[captured] = ProgramFacts(
            fingerprint(program, captured.boundary), reads, has_symbols, may_restart
        )
    return facts

"""What fusion produces: buffers, scalar formulas, and the kernels and library calls that fill the buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from shardwright.ir import Index, Node, Number, Op, Shape, Strides
from shardwright.ir.index import Lookup, Variable


@dataclass(frozen=True, eq=False)
class Buffer:
    size: int
    dtype: torch.dtype
    constant: Number | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Window:
    """A strided tensor within a buffer."""

    buffer: Buffer
    shape: Shape
    strides: Strides
    offset: int = 0

    @staticmethod
    def fresh(shape: Shape, strides: Strides, dtype: torch.dtype) -> Window:
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return Window(Buffer(span if all(shape) else 0, dtype), shape, strides)

    @property
    def nbytes(self) -> int:
        """What is repeated along a stride of zero counts once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)
        return math.prod(sizes) * self.buffer.dtype.itemsize

    def address(self, index: Sequence[Index]) -> Index:
        return Index.combine(zip(index, self.strides, strict=True), self.offset)

    def fills(self, strides: Strides) -> bool:
        """Whether the window is all of its buffer, laid out with `strides`."""
        alike = all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, strides, strict=True))
        return alike and self.offset == 0 and math.prod(self.shape) == self.buffer.size


@dataclass(frozen=True, eq=False)
class Scalar:
    """One number in a loop's body: an `op` on `arguments`, a load from `buffer` at `index`, an `index` itself, or a
    `number`. Within a formula, equal scalars are the same object."""

    dtype: torch.dtype
    op: Op | None = None
    arguments: tuple[Scalar, ...] = ()
    buffer: Buffer | None = None
    index: Index | None = None
    number: Number | None = None

    @cached_property
    def needs(self) -> tuple[Scalar, ...]:
        found = [atom.scalar for atom in self.index.atoms() if isinstance(atom, Lookup)] if self.index else []
        return (*self.arguments, *(scalar for scalar in found if isinstance(scalar, Scalar)))

    @cached_property
    def varies_with(self) -> frozenset[Variable]:
        own = [atom for atom in self.index.atoms() if isinstance(atom, Variable)] if self.index else []
        return frozenset(own).union(*(needed.varies_with for needed in self.needs))


def in_order(roots: Iterable[Scalar]) -> list[Scalar]:
    """All the scalars behind `roots`, each after those that it needs."""
    ordered: dict[Scalar, None] = {}

    def visit(scalar: Scalar) -> None:
        if scalar not in ordered:
            for needed in scalar.needs:
                visit(needed)
            ordered[scalar] = None

    for root in roots:
        visit(root)
    return list(ordered)


@dataclass(frozen=True)
class Store:
    """Writes `value`, or with a `reduction`, its total over the loops that `address` does not depend on."""

    buffer: Buffer
    address: Index
    value: Scalar
    reduction: str | None = None


@dataclass(frozen=True)
class Pass:
    """A nest of loops. In each iteration, all loads come before all stores."""

    loops: tuple[Variable, ...]
    stores: tuple[Store, ...]

    @cached_property
    def scalars(self) -> list[Scalar]:
        return in_order(store.value for store in self.stores)

    @cached_property
    def loads(self) -> list[tuple[Buffer, Index]]:
        return [(s.buffer, s.index) for s in self.scalars if s.buffer is not None and s.index is not None]


@dataclass(frozen=True, eq=False)
class Kernel:
    """For each `row`, in any order and on any thread, runs the passes one after another.

    A `scratch` buffer holds one row's worth, and never leaves the kernel.
    """

    row: Variable
    passes: tuple[Pass, ...]
    scratch: tuple[Buffer, ...]
    nodes: tuple[Node, ...]
    refusals: tuple[str, ...] = ()
    """Why the kernel was not merged with those before it that make or share its inputs."""

    @cached_property
    def writes(self) -> list[Buffer]:
        stored = (store.buffer for pass_ in self.passes for store in pass_.stores)
        return [buffer for buffer in dict.fromkeys(stored) if buffer not in self.scratch]

    @cached_property
    def reads(self) -> list[Buffer]:
        loaded = (buffer for pass_ in self.passes for buffer, _ in pass_.loads)
        return [buffer for buffer in dict.fromkeys(loaded) if buffer not in self.scratch]

    @property
    def arguments(self) -> list[Buffer]:
        return list(dict.fromkeys(self.reads + self.writes))

    @property
    def iterations(self) -> int:
        return self.row.size * sum(math.prod(loop.size for loop in pass_.loops) for pass_ in self.passes)

    @property
    def flops(self) -> float:
        """Counted as the planner counts them, so a function such as `exp` is worth several."""
        total = 0.0
        for pass_ in self.passes:
            for scalar in pass_.scalars:
                total += getattr(scalar.op, "cost", 0) * math.prod(loop.size for loop in scalar.varies_with)
            count = self.row.size * math.prod(loop.size for loop in pass_.loops)
            total += count * sum(store.reduction is not None for store in pass_.stores)
        return total

    @property
    def traffic(self) -> int:
        """The bytes that are read and written, if whatever is read twice is found in the cache."""
        loads = dict.fromkeys(load for pass_ in self.passes for load in pass_.loads)
        read = dict.fromkeys((buffer for buffer in self.reads if buffer not in self.writes), 0)
        for buffer, address in loads:
            if buffer in read:
                read[buffer] += math.prod(atom.size for atom, _ in address.terms) * buffer.dtype.itemsize
        return sum(min(size, b.nbytes) for b, size in read.items()) + sum(buffer.nbytes for buffer in self.writes)

    def can_overwrite(self, old: Buffer, new: Buffer) -> bool:
        """Whether `new` may share the memory of `old`: each element is read only just before it is written."""
        stores = [(pass_, store) for pass_ in self.passes for store in pass_.stores if store.buffer is new]
        loads = [(pass_, address) for pass_ in self.passes for buffer, address in pass_.loads if buffer is old]
        if len(stores) != 1 or stores[0][1].reduction:
            return not loads
        return all(pass_ is stores[0][0] and address == stores[0][1].address for pass_, address in loads)


@dataclass(frozen=True, eq=False)
class Call:
    """Runs one node through its op's own `evaluate_into`, or through the runtime if it is a collective."""

    node: Node
    operands: tuple[Window, ...]
    results: tuple[Window, ...]

    @property
    def reads(self) -> list[Buffer]:
        return [window.buffer for window in self.operands]

    @property
    def writes(self) -> list[Buffer]:
        return [window.buffer for window in self.results]

    @property
    def flops(self) -> float:
        return self.node.op.flops(self.node)

    @property
    def traffic(self) -> int:
        return sum(window.nbytes for window in self.operands + self.results)


Step = Kernel | Call

"""Values, nodes and programs.

A value points to the node that makes it, so a formula is built by calling ops, with no builder in sight. A
`Program` is whatever its outputs depend on, in the order in which it was built. Tensors here are mathematical:
they have a shape and a dtype, but no device, strides or identity, and nothing is ever overwritten.
"""

from __future__ import annotations

import enum
import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from shardwright.ir.op import Op
    from shardwright.ir.signature import Signature

Shape = tuple[int, ...]
Number = bool | int | float


NATIVE_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
"""The dtypes that our primitives compute with. Ops on any other run through PyTorch."""


@dataclass(frozen=True, slots=True)
class Type:
    shape: Shape
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{','.join(map(str, self.shape))}]"


class Phase(enum.StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a node came from. A backward node has the module and line of the forward op that it differentiates."""

    module: str = ""
    line: str = ""
    phase: Phase = Phase.FORWARD
    twins: tuple[int, ...] = ()
    """In one rank's program, the mesh axes along which other ranks must get the same bits from this node."""


@dataclass(eq=False)
class Value:
    """A program input (with a `name`), a literal (with a `number`) or a result of a `node`.

    A `weak` value stands for a Python number, so it gives way to any tensor in type promotion.
    """

    type: Type
    node: Node | None = None
    name: str = ""
    number: Number | None = None
    weak: bool = False

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def __repr__(self) -> str:
        return f"<{self.name or (self.node.op if self.node else self.number)}: {self.type}>"


_literals: weakref.WeakValueDictionary[tuple[str, torch.dtype], Value] = weakref.WeakValueDictionary()


def literal(number: Number, dtype: torch.dtype) -> Value:
    """A constant of no dimensions. Equal constants are the same object."""
    key = (repr(number), dtype)  # By text, since 0.0 == -0.0 and NaN differs from itself.
    value = _literals.get(key)
    if value is None:
        exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
        value = _literals[key] = Value(Type((), dtype), number=exact.to(dtype).item())
    return value


_serials = itertools.count()


class Node:
    """One use of an op. Its `origin` is filled in by `stamp` once the formula that it belongs to is built."""

    def __init__(self, op: Op, operands: Iterable[Value], types: Iterable[Type], origin: Origin = Origin()) -> None:
        self.op = op
        self.operands = tuple(operands)
        self.results = tuple(Value(type_, self) for type_ in types)
        self.origin = origin
        self.serial = next(_serials)

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @cached_property
    def types(self) -> tuple[Type, ...]:
        return tuple(result.type for result in self.results)

    @cached_property
    def signature(self) -> Signature:
        return self.op.signature(tuple(operand.type for operand in self.operands), self.types)

    def __repr__(self) -> str:
        return f"<{self.op} node>"


def next_serial() -> int:
    """A number below that of every node built from now on."""
    return next(_serials)


def stamp(values: Iterable[Value], origin: Origin, since: int) -> None:
    """Gives `origin` to the nodes behind `values` that were built after `next_serial` returned `since`."""
    pending = list(values)
    while pending:
        node = pending.pop().node
        if node is not None and node.serial > since and node.origin is not origin:
            node.origin = origin
            pending.extend(node.operands)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """`updates` maps the position of an output to that of the input whose new contents it is."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[int, int] = field(default_factory=dict)

    @staticmethod
    def of(
        inputs: Iterable[Value],
        outputs: Sequence[Value],
        updates: Mapping[int, int] | None = None,
        effects: Iterable[Node] = (),
    ) -> Program:
        """The program that computes `outputs`, and runs the nodes in `effects` whether they are needed or not."""
        needed: set[Node] = set()
        pending = [*effects, *(output.node for output in outputs)]
        while pending:
            node = pending.pop()
            if node is not None and node not in needed:
                needed.add(node)
                pending.extend(operand.node for operand in node.operands)
        nodes = tuple(sorted(needed, key=lambda node: node.serial))
        return Program(tuple(inputs), nodes, tuple(outputs), updates or {})

    @cached_property
    def users(self) -> Mapping[Value, Sequence[Node]]:
        """The nodes that read each input and result, once each and in order."""
        users: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                if operand.number is None:
                    users[operand].append(node)
            users.update((result, []) for result in node.results)
        return users

    def __str__(self) -> str:
        from shardwright.ir.printer import format_program

        return format_program(self)

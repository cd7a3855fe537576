"""Builds scalar formulas: spells out one element of a value, down to loads from memory."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from shardwright.fuse.nest import Buffer, Scalar, Window
from shardwright.ir import Index, Op, Value
from shardwright.ir.index import Variable


class Formulas:
    """A `Body` for ops to write to. `windows` has the values that lie in memory."""

    def __init__(self, windows: Mapping[Value, Window]) -> None:
        self._windows = windows
        self._made: dict[Hashable, Scalar] = {}
        self.written: dict[tuple[Buffer, Index], Scalar] = {}
        """What this iteration has stored, and so need not load."""

    def _make(self, dtype: torch.dtype, **parts: Any) -> Scalar:
        key = (dtype, *parts.items(), repr(parts.get("number")))
        if key not in self._made:
            self._made[key] = Scalar(dtype, **parts)
        return self._made[key]

    def load(self, buffer: Buffer, address: Index) -> Scalar:
        return self.written.get((buffer, address)) or self._make(buffer.dtype, buffer=buffer, index=address)

    def position(self, index: Index) -> Scalar:
        return self._make(torch.int64, index=index)

    def apply(self, op: Op, arguments: Sequence[Hashable], dtype: torch.dtype) -> Scalar:
        return self._make(dtype, op=op, arguments=tuple(arguments))

    def read(self, value: Value, index: Sequence[Index]) -> Scalar:
        if value.number is not None:
            return self._make(value.dtype, number=value.number)
        window = self._windows.get(value)
        if window is not None and window.buffer.constant is not None:  # A constant that has been through a check.
            return self._make(value.dtype, number=window.buffer.constant)
        if window is not None:
            return self.load(window.buffer, window.address(index))
        key = (value, *index)
        if key not in self._made:
            assert value.node is not None
            element = value.node.op.element(value.node, index, self)
            assert isinstance(element, Scalar)
            self._made[key] = element
        return self._made[key]

    def translate(
        self,
        root: Scalar,
        variables: Mapping[Variable, Index],
        relocate: Callable[[Buffer, Index], tuple[Buffer, Index]] = lambda buffer, address: (buffer, address),
    ) -> Scalar:
        """The same formula in other loop variables. `relocate` may move what it loads, in the old variables."""
        done: dict[Hashable, Scalar] = {}

        def visit(scalar: Any) -> Scalar:
            if scalar not in done:
                if scalar.buffer is not None:
                    buffer, address = relocate(scalar.buffer, scalar.index)
                    done[scalar] = self.load(buffer, address.substitute(variables, visit))
                elif scalar.index is not None:
                    done[scalar] = self.position(scalar.index.substitute(variables, visit))
                elif scalar.op is not None:
                    done[scalar] = self.apply(scalar.op, [visit(x) for x in scalar.arguments], scalar.dtype)
                else:
                    done[scalar] = self._make(scalar.dtype, number=scalar.number)
            return done[scalar]

        return visit(root)

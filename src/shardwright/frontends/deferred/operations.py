"""Captures one ATen op, with the views that lead to its operands, as a program.

Only the whole of a cell is an input. Capture's functionalization then turns a write through a view into a new value for
the cell, as it does within a step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.capture import Captured, Frame, capture
from shardwright.capture.captured import FlatCall
from shardwright.capture.dispatch.schemas import schema_of
from shardwright.capture.dynamic.dimensions import SymbolicDims
from shardwright.capture.patches.table import Patch
from shardwright.frontends.deferred.queue import plain_dispatch
from shardwright.ir import Number, Shape, Strides, verify
from shardwright.ir.bindings import Bindings
from shardwright.ir.sizes import SizeSymbol
from shardwright.torch_internals import OpOverload

aten = torch.ops.aten
_LARGEST_SIZE, _LARGEST_EXACT = 1 << 31, 1 << 53
_MOST_REMEMBERED = 4096


class ViewStep(NamedTuple):
    """A view op, with its arguments after the first. `part` picks one of several results."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    part: int | None = None

    def __call__(self, base: Tensor, resolve: Callable[[Any], Any] = lambda x: x) -> Any:
        result = self.op(base, *resolve(self.args), **{name: resolve(x) for name, x in self.kwargs})
        return result if self.part is None else result[self.part]


@dataclass(frozen=True, slots=True)
class TensorArgument:
    base: int
    views: tuple[ViewStep, ...]


@dataclass(frozen=True, slots=True)
class NumberArgument:
    position: int
    kind: type


@dataclass(frozen=True, slots=True)
class SizeArgument:
    position: int


@dataclass(frozen=True, slots=True)
class FixedNumber:
    """A number by its text, since 1 == 1.0 == True, and NaN differs from itself."""

    text: str
    value: Any = field(compare=False)


class BaseLayout(NamedTuple):
    """The layout of a cell or of a plain tensor, and which of its dimensions are to be symbolic."""

    shape: Shape
    strides: Strides
    dtype: torch.dtype
    varying: tuple[int, ...]

    def stand_in(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class Operation(NamedTuple):
    """An op's call, with slots for its tensors, its numbers and the sizes that may vary."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def __call__(self, bases: Sequence[Tensor], numbers: Sequence[Any], sizes: Sequence[Any]) -> Any:
        """Gives the results that are new tensors."""
        resolve = _Resolver(bases, numbers, sizes)
        # Capture knows this op only by its function in `torch`.
        function = getattr(*Patch.UNSCALE.value) if self.op is _UNSCALE else self.op
        result = function(*resolve(self.args), **{name: resolve(x) for name, x in self.kwargs})
        return None if returns_operands(self.op) else result


@dataclass(frozen=True, slots=True)
class _Resolver:
    """Fills the slots in an argument."""

    bases: Sequence[Tensor]
    numbers: Sequence[Any]
    sizes: Sequence[Any]

    def __call__(self, thing: Any) -> Any:
        if type(thing) is TensorArgument:
            return functools.reduce(lambda x, view: view(x, self), thing.views, self.bases[thing.base])
        if type(thing) is NumberArgument or type(thing) is SizeArgument:
            return (self.numbers if type(thing) is NumberArgument else self.sizes)[thing.position]
        if type(thing) is FixedNumber:
            return thing.value
        return [*map(self, thing)] if type(thing) is tuple else thing


_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default


def returns_operands(op: OpOverload) -> bool:
    return all(result.alias_info is not None for result in op._schema.returns)


class OperationBuilder:
    """Takes the tensors, numbers and sizes out of an op's arguments."""

    def __init__(
        self, operands: Mapping[int, TensorArgument], may_vary: Callable[[int], bool], is_floating: bool
    ) -> None:
        """`operands` goes by the tensors' `id`. If the op `is_floating` throughout, an integer means what its float
        does, and is passed as that, since PyTorch fixes the value of an integer `Scalar`.
        """
        self._operands, self._may_vary, self._is_floating = operands, may_vary, is_floating
        self.numbers: list[Number] = []
        self.sizes: list[int] = []

    def build(self, op: OpOverload, args: Sequence[Any], kwargs: Any, first: int = 0) -> Operation:
        numeric, sized = _slots_of(op)
        return Operation(
            op,
            tuple([self._slot(x, n in numeric, n in sized) for n, x in enumerate(args, first)]),
            tuple([(name, self._slot(x, name in numeric, name in sized)) for name, x in kwargs]),
        )

    def _slot(self, thing: Any, is_numeric: bool, is_size: bool) -> Any:
        kind = type(thing)
        if isinstance(thing, Tensor):
            base, views = (operand := self._operands[id(thing)]).base, operand.views
            return TensorArgument(base, tuple([ViewStep(*self.build(*view[:3], first=1), view.part) for view in views]))
        if isinstance(thing, list | tuple):
            return tuple([self._slot(x, is_numeric, is_size) for x in thing])
        if is_numeric and kind in (int, float):
            is_exact = self._is_floating and abs(thing) <= _LARGEST_EXACT
            self.numbers.append(float(thing) if is_exact else thing)
            return NumberArgument(len(self.numbers) - 1, type(self.numbers[-1]))
        if is_size and kind is int and thing < _LARGEST_SIZE and self._may_vary(thing):
            self.sizes.append(thing)
            return SizeArgument(len(self.sizes) - 1)
        return FixedNumber(repr(thing), thing) if kind in (bool, float, complex) else thing


@functools.cache
def _slots_of(op: OpOverload) -> tuple[frozenset[int | str], frozenset[int | str]]:
    """The arguments that take numbers as data, and those that take sizes. A fixed exponent makes a simpler kernel."""
    sized = [(n, x.name) for n, x in enumerate(op._schema.arguments) if _is_size(x.real_type)]
    numeric = frozenset() if op.overloadpacket in (aten.pow, aten.pow_) else schema_of(op).numeric
    return numeric, frozenset(key for pair in sized for key in pair)


def _is_size(kind: Any) -> bool:
    return kind.kind() == "SymIntType" or any(map(_is_size, kind.containedTypes()))


class CapturedOp(NamedTuple):
    captured: Captured
    sizes: Bindings


_LABEL: Any = SimpleNamespace(__code__=None)


@functools.lru_cache(_MOST_REMEMBERED)
def _captures_of(*_: object) -> list[Captured]:
    return []


@functools.lru_cache(_MOST_REMEMBERED)
def _served(*_: object) -> list[CapturedOp]:
    return []


def captured_op(
    operation: Operation,
    bases: tuple[BaseLayout, ...],
    numbers: Sequence[Number],
    sizes: tuple[int, ...],
    device: torch.device,
) -> tuple[CapturedOp, list[Any]]:
    """A program for the call, and every number on its tape. Its first inputs are the bases."""
    dtype = torch.get_default_dtype()
    served = _served(operation, bases, sizes, device, dtype)
    for known in served:
        if (replayed := known.captured.tape.replay(numbers, known.sizes)) is not None:
            return known, replayed
    outline = tuple([(x.dtype, x.varying, *(s for n, s in enumerate(x.shape) if n not in x.varying)) for x in bases])
    with plain_dispatch():
        captured, call = _find_or_capture(
            _captures_of(operation, outline, device, dtype), operation, bases, numbers, sizes, device
        )
    served.append(CapturedOp(captured, call.sizes))
    return served[-1], list(call.numbers)


def _find_or_capture(
    known: list[Captured],
    operation: Operation,
    bases: Sequence[BaseLayout],
    numbers: Sequence[Number],
    sizes: Sequence[int],
    device: torch.device,
) -> tuple[Captured, FlatCall]:
    """A size enters as the length of a tensor, since only those can be symbolic. Equal sizes share a symbol."""
    layouts = [*bases, *(BaseLayout((size,), (1,), torch.uint8, (0,)) for size in sizes)]
    tensors = {f"operand {number}": layout.stand_in() for number, layout in enumerate(layouts)}
    frame = Frame(_LABEL, {**tensors, "numbers": list(numbers)})
    for captured in known:
        frame.follow(captured.spec)
        if captured.is_for(frame) and (call := captured.flatten(frame)):
            return captured, call

    def invoke(arguments: dict[str, Any]) -> Any:
        given = [arguments[name] for name in tensors]
        return operation(given, arguments["numbers"], [x.shape[0] for x in given[len(bases) :]])

    values = dict.fromkeys(layout.shape[dim] for layout in layouts for dim in layout.varying)
    by_value = {value: SizeSymbol(f"s{number}", value, 2) for number, value in enumerate(values)}
    pairs = zip(tensors, layouts, strict=True)
    symbols = {name: {dim: by_value[x.shape[dim]] for dim in x.varying} for name, x in pairs if x.varying}
    traced_on = None if device.type == "cpu" else device
    try:
        captured = capture(frame, invoke, None, traced_on, True, dims=SymbolicDims(symbols))
        verify(captured.program)  # Not every op asks whether a fixed size and a symbolic one are equal.
    except Exception:
        if not symbols:
            raise
        captured = capture(frame, invoke, None, traced_on, True)
    known.append(captured)
    call = captured.flatten(frame)
    assert call is not None
    return captured, call

"""The values that symbolic sizes have in one call, and their substitution into types, ops and programs."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from shardwright.ir.op import Node, Op, Value
from shardwright.ir.program import Program
from shardwright.ir.sizes import SizeSymbol, SymbolicSize, evaluate, hint
from shardwright.ir.types import Shape, Type

T = TypeVar("T")


class Bindings:
    """Called with a size, it gives its value. One that depends on values is at its upper bound until it is bound."""

    def __init__(self, given: Mapping[SizeSymbol, int]) -> None:
        self.given = given
        self._by_name = {symbol.name: value for symbol, value in given.items()}
        """So they serve a program whose symbols have got other hints, too."""
        self._known: dict[int, int] = {}

    def __call__(self, size: int) -> int:
        if type(size) is int:
            return size
        if (value := self._known.get(size)) is None:
            value = self._known[size] = evaluate(size, self._value_of)
        return value

    def of(self, shape: Shape) -> Shape:
        return tuple([size if type(size) is int else self(size) for size in shape])

    def _value_of(self, symbol: SizeSymbol) -> int:
        if symbol.function is not None:
            return symbol.function(*substitute(symbol.operands, self))
        return self._by_name.get(symbol.name, symbol.hint if symbol.upper is None else self(symbol.upper))


class _Hints(Bindings):
    """It remembers nothing, since it serves every program."""

    def __call__(self, size: int) -> int:
        return size if type(size) is int else evaluate(size, self._value_of)


class _Typical(Bindings):
    def __call__(self, size: int) -> int:
        return hint(size)


HINTS = _Hints({})
TYPICAL = _Typical({})
"""As `HINTS`, but a size that depends on values is at its hint too."""


def substitute(thing: T, value_of: Callable[[int], int]) -> T:
    """Replaces the symbolic sizes in tuples and frozen dataclasses, such as ops. What has none is not copied."""
    part: Any = thing
    if type(part) is SymbolicSize:
        return value_of(part)  # type: ignore[return-value]
    old = _parts(part)
    new = [x if type(x) is int else substitute(x, value_of) for x in old]
    if all(map(operator.is_, new, old)):
        return thing
    if isinstance(part, tuple):
        return getattr(type(part), "_make", tuple)(new)  # type: ignore[return-value]
    return dataclasses.replace(part, **dict(zip(_fields(part.__class__), new, strict=True)))  # type: ignore[no-any-return]


def sizes_in(thing: object) -> Iterator[SymbolicSize]:
    """Those that `substitute` would replace."""
    if type(thing) is SymbolicSize:
        yield thing
    for part in _parts(thing):
        yield from sizes_in(part)


def _parts(thing: Any) -> Sequence[Any]:
    return thing if isinstance(thing, tuple) else [getattr(thing, name) for name in _fields(thing.__class__)]


@functools.cache
def _fields(kind: Any) -> tuple[str, ...]:
    is_value = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.eq  # type: ignore[union-attr]
    return tuple(field.name for field in dataclasses.fields(kind) if field.compare) if is_value else ()


def with_sizes(program: Program, value_of: Callable[[int], int]) -> Program:
    """The same nodes in the same order, with each symbolic size replaced."""
    new = {x: dataclasses.replace(x, type=substitute(x.type, value_of)) for x in program.inputs}
    nodes = []
    for node in program.nodes:
        op: Op = substitute(node.op, value_of)
        types: tuple[Type, ...] = substitute(node.types, value_of)
        nodes.append(Node(op, [new.get(x, x) for x in node.operands], types, node.origin))
        new.update(zip(node.results, nodes[-1].results, strict=True))
    inputs: list[Value] = [new[x] for x in program.inputs]
    return Program(tuple(inputs), tuple(nodes), tuple(new.get(x, x) for x in program.outputs), program.updates)


def rehinting(bindings: Bindings) -> Callable[[int], int]:
    """Gives each size as it would be in a capture at these values."""

    def moved(symbol: SizeSymbol) -> int:
        operands, upper = substitute((symbol.operands, symbol.upper), rehinted)
        if upper is not None:  # It stays the same part of its bound.
            typical = max(symbol.hint * hint(upper) // max(hint(symbol.upper), 1), 2)
        else:
            typical = symbol.function(*substitute(operands, hint)) if symbol.function else bindings(symbol.size)
        return dataclasses.replace(symbol, hint=typical, operands=operands, upper=upper).size

    @functools.cache
    def rehinted(size: int) -> int:
        return evaluate(size, moved)

    return rehinted

"""Guards on symbolic sizes: reads their values from a call's tensors, and checks all that the trace took of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwright.capture.dynamic.size_env import SizeGuard
from shardwright.capture.introspection.sources import Key, Role, strides_of
from shardwright.ir import Shape, Strides
from shardwright.ir.bindings import Bindings
from shardwright.ir.sizes import SizeSymbol, hint

_REMEMBERED = 1024


class SymbolicLayout(NamedTuple):
    """The shape and the strides of an argument. Where a slice leaves a gap, that is a symbol too."""

    shape: Shape
    strides: Strides
    symbols: Mapping[int, SizeSymbol]
    gaps: Mapping[int, SizeSymbol]

    @staticmethod
    def of(shape: Shape, strides: Strides, symbols: Mapping[int, SizeSymbol], name: str) -> SymbolicLayout:
        """`name` tells this tensor's gaps from those of others."""
        sizes = tuple(symbols[dim].size if dim in symbols else size for dim, size in enumerate(shape))
        steps, gaps, reach = list(strides), {}, 1
        for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] != 1)):
            if strides[dim] > hint(reach) and (type(reach) is not int or strides[dim] != min(filter(None, strides))):
                gaps[dim] = SizeSymbol(f"{name}g{dim}", strides[dim] - hint(reach), 1)
            if strides[dim] == hint(reach) or dim in gaps:
                steps[dim] = reach + gaps[dim].size if dim in gaps else reach
            reach = steps[dim] * sizes[dim] if strides[dim] >= hint(reach) and shape[dim] > 1 else reach
        return SymbolicLayout(sizes, tuple(steps), symbols, gaps)


class SizeGuards:
    def __init__(
        self,
        key: Key,
        layouts: Mapping[int, SymbolicLayout],
        entries: Iterable[int],
        guards: Iterable[SizeGuard],
        bounds: Mapping[SizeSymbol, int],
    ) -> None:
        """The `layouts` are by the frame's positions. `entries` says where the key has the same tensors' layouts."""
        self.layouts, self.guards, self.bounds = layouts, tuple(guards), bounds
        self._entries = tuple(entries)
        self._key = self._without_layouts(key[0])
        self._bindings = functools.lru_cache(_REMEMBERED)(self._bind)

    def matches(self, arguments: tuple[Any, ...]) -> bool:
        """For the part of a key that describes the arguments."""
        return self._without_layouts(arguments) == self._key

    def _without_layouts(self, arguments: tuple[Any, ...]) -> list[Any]:
        own = list(arguments)
        for at in self._entries:
            if at < len(own) and type(entry := own[at]) is tuple and entry and entry[0] is Role.DATA:
                own[at] = len(entry[1]), entry[3:]
        return own

    def bind(self, tensors: Sequence[Tensor]) -> Bindings | None:
        """For a call whose key matches. None if a guard fails. Calls with equal layouts get the same object."""
        return self._bindings(tuple([(tensors[at].shape, strides_of(tensors[at])) for at in self.layouts]))

    def _bind(self, actual: tuple[tuple[Shape, Strides], ...]) -> Bindings | None:
        pairs, given = list(zip(self.layouts.values(), actual, strict=True)), dict[SizeSymbol, int]()
        for layout, (shape, strides) in pairs:
            given |= {symbol: shape[dim] for dim, symbol in layout.symbols.items()}
            for dim, gap in layout.gaps.items():  # From the innermost outwards.
                given[gap] = strides[dim] - Bindings(given)(layout.strides[dim] - gap.size)
        sizes = Bindings(given)
        holds = (
            all(value >= (symbol.lower or 0) for symbol, value in given.items())
            and all(sizes.of(x.shape) == shape for x, (shape, _) in pairs)
            and all(sizes.of(x.strides) == strides for x, (_, strides) in pairs)
            and all(relation(sizes(size), 0) for size, relation in self.guards)
        )
        return sizes if holds else None

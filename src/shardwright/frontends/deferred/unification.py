"""Gives the symbolic sizes of several programs one set of symbols, so that they can be linked.

Where one program's output is another's input, the two shapes are equal in every call that passes both programs'
guards. The IR needs equal sizes to be the same polynomial, so each such equation is solved for one of its symbols.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable

from shardwright.ir.bindings import Bindings, substitute
from shardwright.ir.sizes import SizeSymbol, SymbolicSize, evaluate, factors_of, is_known_at_most, terms_of


class Unifier:
    def __init__(self) -> None:
        self.sources: dict[SizeSymbol, tuple[int, SizeSymbol]] = {}
        """For each new symbol, the number of its program and its own symbol there."""
        self.fixed: list[SizeSymbol] = []
        """Those that have been replaced by their present values, so that the linked program serves no others."""
        self._solutions: dict[SizeSymbol, int] = {}

    def renaming(self, number: int, sizes: Bindings) -> Callable[[int], int]:
        """Sets one program's symbols apart from all others. Their hints become their present values."""

        def renamed(symbol: SizeSymbol) -> int:
            if symbol.function is not None:
                return symbol.function(*substitute(symbol.operands, rename))
            name, upper = f"{symbol.name}_{number}", substitute(symbol.upper, rename)
            if upper is not None:
                return dataclasses.replace(symbol, name=name, upper=upper).size
            new = dataclasses.replace(symbol, name=name, hint=sizes(symbol.size))
            self.sources.setdefault(new, (number, symbol))
            return new.size

        def rename(size: int) -> int:
            return evaluate(size, renamed)

        return rename

    def solved(self, size: int) -> int:
        return evaluate(size, self._solution_of)

    def _solution_of(self, symbol: SizeSymbol) -> int:
        if symbol.function is not None:
            return symbol.function(*substitute(symbol.operands, self.solved))
        if symbol.upper is not None:
            return dataclasses.replace(symbol, upper=self.solved(symbol.upper)).size
        return self.solved(self._solutions[symbol]) if symbol in self._solutions else symbol.size

    def solve(self, equations: Iterable[tuple[int, int]]) -> None:
        """An equation in which no symbol stands alone waits for the others. If they do not settle it, it is fixed."""
        pending = [(a, b) for a, b in equations if a != b]
        while pending:
            left = [(a, b) for a, b in pending if not self._eliminates(self.solved(a) - self.solved(b))]
            if len(left) == len(pending):
                self.fix(symbol for size in left.pop(0) for symbol in getattr(self.solved(size), "symbols", ()))
            pending = left

    def fix(self, symbols: Iterable[SizeSymbol]) -> None:
        for symbol in sorted({x for x in symbols if x in self.sources and x not in self._solutions}, key=repr):
            self._solutions[symbol] = symbol.hint
            self.fixed.append(symbol)

    def _eliminates(self, zero: int) -> bool:
        """Solves for the latest symbol that stands alone, so that the arguments of the first call keep theirs."""
        zero = _without_positive_factors(zero)
        terms, order = terms_of(zero), list(self.sources)
        alone = [x[0] for x, weight in terms.items() if len(x) == abs(weight) == 1 and x[0] in self.sources]
        for symbol in sorted(alone, key=order.index, reverse=True):
            solution = symbol.size - zero * terms[symbol,]
            if symbol not in getattr(solution, "symbols", ()):
                self._solutions[symbol] = solution
                return True
        return not terms


def _without_positive_factors(zero: int) -> int:
    """`rows * (length - 1) == rows * other` holds only if `length - 1 == other`."""
    if type(zero) is not SymbolicSize:
        return zero
    return math.prod(factor for factor in factors_of(zero) if not is_known_at_most(1, factor))

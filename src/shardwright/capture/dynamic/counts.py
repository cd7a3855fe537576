"""The counts of one trace: makes a symbol for each mask, and answers questions about them without a guard.

A call's counts are not known when its program is chosen, so a question has one of four outcomes:

- It has the same answer for every count.
- PyTorch has a general path that is right either way, and takes that.
- It asks only whether a count is 0 or 1. The trace goes on as for a larger one, and leaves an assumption. If that
  fails, the call starts again with a program in which that count is a fixed size.
- The step would fail otherwise, so the answer is checked in each call. For an equation the trace starts again, with the
  later count replaced by its solution, since the IR needs equal sizes to be the same polynomial.
"""

from __future__ import annotations

import itertools
import math
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch

from shardwright.capture.dynamic.branches import require_repeatable
from shardwright.capture.introspection.callers import user_line
from shardwright.errors import GraphBreak
from shardwright.ir import Kind, Node, Origin, Value, stamp
from shardwright.ir.counts import counts_in, with_counts
from shardwright.ir.op import next_serial
from shardwright.ir.passes import equivalent
from shardwright.ir.sizes import SizeSymbol, factors_of, hint, is_known_at_most, terms_of
from shardwright.ops import elementwise as e
from shardwright.ops.checks import Assert, Assume
from shardwright.ops.creation import Iota
from shardwright.ops.selections import CheckSize, Nonzero, Selection, true_elements
from shardwright.ops.views import full, unreshaped

Relation = Callable[[int, int], bool]
"""`operator.ge`, `eq` or `ne`."""
_SPECIAL = (0, 1)
_MOST_COUNTS = 3
"""In one question, for every combination of their special values to be tried."""


class Comparison(NamedTuple):
    """That a size stands in a relation to zero."""

    size: int
    relation: Relation


class Junction(NamedTuple):
    """That all the parts hold, or else that any does."""

    needs_all: bool
    parts: tuple[Claim, ...]


Claim = Comparison | Junction | bool


def negation(claim: Claim) -> Claim:
    if isinstance(claim, Junction):
        return Junction(not claim.needs_all, tuple(map(negation, claim.parts)))
    if isinstance(claim, bool):
        return not claim
    if claim.relation is operator.ge:
        return Comparison(-claim.size - 1, operator.ge)
    return Comparison(claim.size, operator.ne if claim.relation is operator.eq else operator.eq)


def known(size: int, relation: Relation) -> bool | None:
    """What follows from the symbols' lower bounds."""
    if relation is operator.ge:
        return True if is_known_at_most(0, size) else False if is_known_at_most(size, -1) else None
    if size == 0 or is_known_at_most(1, size) or is_known_at_most(size, -1):
        return relation(hint(size), 0)
    return None


def count_error(use: str = "needs it in Python") -> GraphBreak:
    return GraphBreak(
        f"{user_line()}: a size here depends on a tensor's values, as the length of x[mask] does, and this {use}. Such "
        "a size can be a dimension or a number in arithmetic, and a branch can ask whether it is 0 or 1. Otherwise "
        "keep the shape fixed, and mask with torch.where."
    )


@dataclass
class CountNotes:
    """What earlier attempts at a trace have learnt. A count goes by its number, in the order of the selections."""

    solutions: dict[int, tuple[int, str]] = field(default_factory=dict)
    """What replaces a count, and the line that needs the two to be equal."""
    excluded: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The values that a count is assumed not to have."""
    reaches_python: bool = False
    """Whether built-in functions such as `len` have to be replaced before the first count is made."""
    reads_values: bool = False
    """Whether the step reads a tensor's value, with which PyTorch's own code may then compute too."""
    formatted_early: set[tuple[types.CodeType, int]] = field(default_factory=set)
    """The instructions that format a number for another use than a log."""


class Counts:
    broken_by: str | None = None
    """Set once the step has asked for a value that only the program will know."""

    def __init__(
        self,
        notes: CountNotes,
        failed_assumptions: Collection[int],
        effects: list[Node],
        origin: Callable[[], Origin],
        restart: Callable[[], NoReturn],
    ) -> None:
        self.notes, self._failed, self._effects = notes, failed_assumptions, effects
        self._origin, self.restart = origin, restart
        self._selections: list[Selection] = []
        self._numbers: dict[SizeSymbol, int] = {}
        self._checked: set[Claim] = set()

    def close(self) -> None:
        del self.restart, self._origin

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def selection_by(self, mask: Value) -> Selection | None:
        """An earlier selection by the same mask, in any shape."""
        return next((x for x in self._selections if equivalent(unreshaped(x.mask), unreshaped(mask))), None)

    def selection_of(self, count: int) -> Selection | None:
        return next((x for x in self._selections if x.count == count), None)

    def select(self, mask: Value, solved: Callable[[int], int]) -> Selection:
        """`solved` rewrites a size in the symbols that the trace now has."""
        self._selections.append(self.selection_by(mask) or self._new(mask, len(self._selections), solved))
        return self._selections[-1]

    def _new(self, mask: Value, number: int, solved: Callable[[int], int]) -> Selection:
        length = mask.type.numel
        if length == 0:
            return Selection(mask, *[full((0,), 0, torch.int64)] * 2)
        for value in (value for value in _SPECIAL if _branch(number, value) in self._failed):
            return self._of_size(mask, value, f"{self._origin().line}: this mask has changed within one call")
        typical = max(round(hint(length) * _density(mask)), len(_SPECIAL))
        symbol = SizeSymbol(f"n{number}", typical, self._least(number), upper=length)
        solution, line = self.notes.solutions.get(number, (symbol.size, ""))
        size = solved(with_counts(solution, {x.name: x.size for x in (*self._numbers, symbol)}))
        if symbol in counts_in(size):
            self._numbers[symbol] = number
            found = Selection(mask, *self._emit(Nonzero(symbol.size), mask).results)
        for value in sorted(self.notes.excluded[number]):
            if symbol in self._numbers:
                self._assume(symbol, value)
            else:
                self.check(Assume(_branch(number, value)), lambda value=value: e.ne(true_elements(mask), value))  # type: ignore[misc]
        if size == symbol.size:
            return found
        message = (
            f"{line} needs the selection at {self._origin().line} to be of a size that it does not have in this call"
        )
        return self._of_size(mask, size, message)

    def _least(self, number: int) -> int:
        return next(value for value in itertools.count() if value not in self.notes.excluded[number])

    def _of_size(self, mask: Value, size: int, message: str) -> Selection:
        self.check(Assert(message), lambda: e.eq(true_elements(mask), size))
        return Selection(mask, *self._emit(Nonzero(size, finds=False), mask).results)

    def _emit(self, op: Nonzero, mask: Value) -> Node:
        node = Node(op, [mask], op.types(mask), self._origin())
        self._effects.extend([node] * op.effectful)
        return node

    def check(self, check: Assert | Assume, condition: Callable[[], Value]) -> None:
        since, holds = next_serial(), condition()
        self._effects.append(Node(check, [holds], [holds.type]))
        stamp(self._effects[-1].results, self._origin(), since)

    def truth(self, claim: Claim) -> bool | None:
        """The answer, if it is the same for all counts."""
        answer = _truth(claim, {})
        if answer is None and len(symbols := self._symbols(claim)) <= _MOST_COUNTS:
            general = _truth(claim, _general(symbols))
            if general is not None and all(_truth(claim, case) is general for case in _special_cases(symbols)):
                return general
        return answer

    def decide(self, claim: Claim) -> bool:
        """For a question that has no general path."""
        if (answer := self.truth(claim)) is not None:
            return answer
        if claim in self._checked or negation(claim) in self._checked:
            return claim in self._checked
        self.reach_python()
        symbols = self._symbols(claim)
        general = _truth(claim, _general(symbols))
        if general is None and isinstance(claim, Comparison) and claim.relation is not operator.ge and len(symbols) > 1:
            self._solve(claim.size)  # Code that compares two shapes goes on to combine the tensors, or to raise.
        if general is None or len(symbols) > _MOST_COUNTS:
            raise count_error()
        for case in _special_cases(symbols):
            fixed = [(symbol, case[symbol.name]) for symbol in symbols if case[symbol.name] in _SPECIAL]
            is_excluded = any(value in self.notes.excluded[self._numbers[symbol]] for symbol, value in fixed)
            if not is_excluded and _truth(claim, case) is not general:
                self._assume(*fixed[0])
        return general

    def reach_python(self) -> None:
        """Starts again if the step may have loaded `len` or `max` before its first count existed."""
        if not self.notes.reaches_python:
            self.notes.reaches_python = True
            self.restart()

    def _assume(self, symbol: SizeSymbol, value: int) -> None:
        require_repeatable(self._effects)
        number = self._numbers[symbol]
        self.notes.excluded[number].add(value)
        self._effects.append(
            Node(CheckSize(symbol.size - value, "ne", Assume(_branch(number, value))), [], [], self._origin())
        )

    def expect(self, claim: Claim, problem: str = "a selection has too few elements, or too many, for this") -> bool:
        """For what has to hold for the step to go on. Returns false only if it never does."""
        if (answer := self.truth(claim)) is not None or claim in self._checked:
            return answer is not False
        if isinstance(claim, Junction) and claim.needs_all:
            return all(self.expect(part, problem) for part in claim.parts)
        if isinstance(claim, Junction):
            general = _general(self._symbols(claim))
            if _truth(claim, general) is not None:
                return self.decide(claim)
            return self.expect(next(part for part in reversed(claim.parts) if _truth(part, general) is None), problem)
        assert isinstance(claim, Comparison)
        if claim.relation is operator.eq:
            self._solve(claim.size)
        origin = self._origin()
        check = CheckSize(claim.size, claim.relation.__name__, Assert(f"{origin.line}: {problem}"))
        self._effects.append(Node(check, [], [], origin))
        self._checked.add(claim)
        return True

    def _solve(self, zero: int) -> NoReturn:
        """Solves for the latest count. One that has to be a multiple of something is rounded down to that."""
        if any(symbol.lower != self._least(self._numbers[symbol]) for symbol in counts_in(zero)):
            self.restart()  # With what has been assumed since, the two sides may be the same polynomial.
        equation = [factor for factor in factors_of(zero) if counts_in(factor)][-1]  # type: ignore[arg-type]
        symbol = max(counts_in(equation), key=self._numbers.__getitem__)
        terms = terms_of(equation).items()
        own = sum(weight * math.prod(x.size for x in monomial) for monomial, weight in terms if symbol in monomial)
        slope, number = own // symbol.size, self._numbers[symbol]
        if slope == 0 or counts_in(slope) or number in self.notes.solutions:
            raise count_error("needs it to equal a size that it cannot be solved for")
        sign = 1 if hint(slope) > 0 else -1
        self.notes.solutions[number] = sign * (own - equation) // (sign * slope), self._origin().line
        self.restart()

    def _symbols(self, claim: Claim) -> list[SizeSymbol]:
        return sorted(counts_in(claim), key=self._numbers.__getitem__)


def _branch(number: int, value: int) -> int:
    """The number of the assumption that a count is not 0, or not 1. Those of other branches are not negative."""
    return -1 - len(_SPECIAL) * number - value


def _general(symbols: Collection[SizeSymbol]) -> dict[str, int]:
    return {symbol.name: symbol.size + len(_SPECIAL) for symbol in symbols}


def _special_cases(symbols: Collection[SizeSymbol]) -> Iterator[dict[str, int]]:
    """The combinations in which some count has a special value, those with the fewest such counts first."""
    general = _general(symbols)
    cases = itertools.product(*((size, *_SPECIAL) for size in general.values()))
    for values in sorted(cases, key=lambda values: sum(value in _SPECIAL for value in values))[1:]:
        yield dict(zip(general, values, strict=True))


def _truth(claim: Claim, values: Mapping[str, int]) -> bool | None:
    if isinstance(claim, Comparison):
        return known(with_counts(claim.size, values) if values else claim.size, claim.relation)
    if isinstance(claim, bool):
        return claim
    answers = {_truth(part, values) for part in claim.parts}
    return not claim.needs_all if (not claim.needs_all) in answers else None if None in answers else claim.needs_all


def _density(mask: Value) -> float:
    """A guess at the part of a mask that is true: one in so many classes for a one-hot code, and otherwise a half."""
    node = _source(mask).node
    if node is not None and node.op is e.ne and node.operands[1].number == 0:
        node = _source(node.operands[0]).node
    if node is None or node.op is not e.eq:
        return 1 / 2
    classes = [hint(x.type.numel) for x in map(_source, node.operands) if x.node and isinstance(x.node.op, Iota)]
    return 1 / min(classes, default=4)


def _source(x: Value) -> Value:
    """The value before any views and casts, and before the scaling by one that an `arange` has."""
    while (node := x.node) and (
        node.op.kind is Kind.VIEW or isinstance(node.op, e.Cast) or (node.op is e.mul and node.operands[1].number == 1)
    ):
        x = node.operands[0]
    return x

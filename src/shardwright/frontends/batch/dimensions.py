"""Finds each tensor's batch dimension from the program, or asks for it.

A dimension can be rows unless a weight has it too, or an op takes it for time or space. If several are left, the first
is the rows where the program bears that out: it works along the others within each row, or it computes the same
whichever is joined. Values count too: a tensor that differs among the ranks cannot be shared.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.errors import Error
from shardwright.ir import Kind, Program, Shape, Value
from shardwright.sharding.dimensions import DimensionTracer, TracedDimension

Dims = dict[str, int | None]
"""By name, each tensor's batch dimension, or None for one that all ranks share."""


@dataclass(frozen=True)
class LocalShapes:
    """One tensor of the batch, as the ranks have passed it."""

    name: str
    shapes: tuple[Shape, ...]

    @property
    def uneven(self) -> int | None:
        """The first dimension in which the ranks' sizes differ."""
        return next((dim for dim, sizes in enumerate(zip(*self.shapes, strict=False)) if len(set(sizes)) > 1), None)

    def mismatched_rank(self, dim: int | None) -> int | None:
        """The first rank whose shape keeps the tensor from being joined along `dim`, or if None, shared."""
        rest = [[size for other, size in enumerate(shape) if other != dim] for shape in self.shapes]
        fits = [
            len(shape) > (-1 if dim is None else dim) and own == rest[0]
            for shape, own in zip(self.shapes, rest, strict=True)
        ]
        return None if all(fits) else fits.index(False)

    def require(self, dim: int | None) -> None:
        rank = self.mismatched_rank(dim)
        if rank is not None:
            first, other = (list(self.shapes[number]) for number in (0, rank))
            rule = "all ranks share it" if dim is None else f"only dimension {dim}, its rows, may differ"
            raise Error(
                f"With batch='local', {self.name} has the shape {first} on rank 0, but {other} on rank {rank}, and "
                f"{rule}. Pad all to the same length, or say where its rows are with batch_dims={{{self.name!r}: ...}}."
            )


class BatchTrace(NamedTuple):
    program: Program
    batch: Mapping[str, Value]
    """The input that each tensor of the batch is."""
    others: Collection[Value]
    """The inputs that are tensors of the caller's too, such as weights."""


TraceBatch = Callable[[Dims | None], BatchTrace]
"""Captures the step on the batch joined along some dimensions, or with None, on the largest of the ranks' own."""


def first_guess(passed: Sequence[LocalShapes], known: Dims) -> Dims:
    """What is `known`, where the shapes allow it."""
    guess = {x.name: known.get(x.name, 0) for x in passed}
    return guess | {x.name: x.uneven or 0 for x in passed if x.mismatched_rank(guess[x.name]) is not None}


def infer_batch_dims(
    passed: Sequence[LocalShapes], unequal: Collection[str], given: Dims, earlier: Dims, trace: TraceBatch
) -> Dims:
    """The `unequal` tensors differ among the ranks. Some dimensions are `given`, and `earlier` calls had some."""
    for name in (name for name in unequal if name in given and given[name] is None):
        raise Error(f"batch_dims says that all ranks share {name}, but it differs among them.")
    if len(given) == len(passed):
        return given
    guess = first_guess(passed, earlier | given)
    fewer = {name: dim if name in unequal or name in given else None for name, dim in guess.items()}
    attempts = [guess, *[fewer] * (fewer != guess)]
    # Most batches are joined along dimension 0, and take one capture. One that is not tells more as it was passed.
    for attempt in [None, *attempts] if any(given.values()) and not earlier else attempts:
        if traced := _try_trace(trace, attempt):
            break
    inference = _Inference(passed, unequal, given, earlier, trace, traced or trace(None))
    dims = inference.run()
    try:
        whole = traced if traced and dims == attempt else trace(dims)
    except Exception as error:
        raise _ask_for_dims(
            f"the step fails on the batch as the program seems to want it joined ({error})", dims
        ) from error
    _refuse_own_indices(inference.dimensions if whole is traced else _dimensions_of(whole), whole, dims, given)
    return dims


def _try_trace(trace: TraceBatch, dims: Dims | None) -> BatchTrace | None:
    """None if the step does not run on these shapes, whatever it raises."""
    with contextlib.suppress(Exception):
        return trace(dims)
    return None


def _dimensions_of(traced: BatchTrace) -> DimensionTracer:
    return DimensionTracer(traced.program, set(traced.batch.values()), traced.others)


def _ask_for_dims(problem: str, example: Mapping[str, object]) -> Error:
    return Error(
        f"With batch='local', {problem}. Give sw.parallelize each tensor's batch dimension, or None for one that all "
        f"ranks share, as in batch_dims={dict(example)}."
    )


def _refuse_own_indices(dimensions: DimensionTracer, traced: BatchTrace, dims: Dims, given: Dims) -> None:
    for name, value in traced.batch.items():
        dim = dims[name]
        if dim is None or value.shape[dim] < 2:
            continue
        indices = set(dimensions.indexing(dimensions.loop(value, dim)))
        for index in (index for index, x in traced.batch.items() if x in indices and index not in given):
            raise Error(
                f"With batch='local', {index} holds positions among the rows of {name}. The step sees all ranks' rows "
                f"as one batch, so they have to count from the first row of rank 0, and not from the rank's own. Once "
                f"they do, say so by naming it: batch_dims={ {index: dims[index]} }."
            )


class _Inference:
    def __init__(
        self,
        passed: Sequence[LocalShapes],
        unequal: Collection[str],
        given: Dims,
        earlier: Dims,
        trace: TraceBatch,
        traced: BatchTrace,
    ) -> None:
        self.passed = {x.name: x for x in passed}
        self.unequal = {*unequal, *(name for name in self.passed if earlier.get(name) is not None)}
        """Those that are taken to have rows, whatever the program does."""
        self.given, self.earlier, self.trace = given, earlier, trace
        self.dimensions = _dimensions_of(traced)
        self.values = {name: x for name, x in traced.batch.items() if self.dimensions.is_read(x)}
        self.dims = dict(given)
        self.rows: dict[str, TracedDimension] = {}
        """The loops over rows, each under the name of the tensor that it was found from."""
        self.alternatives: list[tuple[str, TracedDimension, Dims, TracedDimension | None]] = []
        """For a tensor and its loop, other dimensions that the program does not rule out, and their loop if any."""

    def run(self) -> Dims:
        for name, dim in self.given.items():
            if dim is not None and name in self.values and self.values[name].shape[dim] > 1:
                self.adopt(name, self.dimensions.loop(self.values[name], dim))
        self.find_rows([name for name in self.values if name in self.unequal])
        if all(dim is None for dim in self.dims.values()):
            self.find_rows(self.outermost())
        ambiguous = [name for name in self.values if name not in self.dims and self.may_be_rows(name)]
        self.dims |= {name: None for name in self.values if name not in self.dims and name not in ambiguous}
        for name in self.passed:
            if name not in self.dims and name not in self.values:
                self.dims[name] = self.by_sizes(name)
        for name in ambiguous:
            if name not in self.dims and _try_trace(self.trace, dict.fromkeys(ambiguous) | self.dims):
                problem = (
                    f"{name} is the same on all ranks, and the step runs whether that is shared or is each one's rows"
                )
                raise _ask_for_dims(problem, {name: None})
            self.find_rows([name])
        self.rule_out_alternatives()
        return {name: self.dims[name] for name in self.passed}

    def candidates(self, name: str) -> dict[int, TracedDimension]:
        """The dimensions that no weight has, that are not time or space, and that no tensor has twice."""
        value = self.values[name]
        loops = {dim: self.dimensions.loop(value, dim) for dim, size in enumerate(value.shape) if size > 1}
        return {
            dim: loop
            for dim, loop in loops.items()
            if not (loop.fixed or self.dimensions.is_ordered(loop))
            and all(len({stretch.of for stretch in stretches}) == 1 for stretches in loop.inputs.values())
        }

    def reached(self, loop: TracedDimension) -> dict[str, int]:
        """The dimension of each tensor that has the loop."""
        return {name: min(loop.inputs[x]).of for name, x in self.values.items() if x in loop.inputs}

    def find_rows(self, names: Sequence[str]) -> None:
        """Tensors with the least choice go first, and settle it for those that share their rows."""
        failures = {}
        for name in sorted(names, key=lambda name: len(self.candidates(name))):
            if name in self.dims:
                continue
            dim = self.passed[name].uneven
            dim = self.earlier.get(name) if dim is None else dim
            if dim is not None and self.values[name].shape[dim : dim + 1] in ((0,), (1,)):
                self.dims[name] = dim  # No signature tells what becomes of a single row.
                continue
            try:
                loop = self.choose(name)
            except Error as error:
                failures[name] = error
            else:
                self.adopt(name, loop)
        for name in (name for name in failures if name not in self.dims):
            raise failures[name]

    def choose(self, name: str) -> TracedDimension:
        candidates = self.candidates(name)
        if not candidates:
            raise _ask_for_dims(
                f"{name} differs among the ranks, but has no dimension that is sure to be rows", {name: 0}
            )
        (dim, loop), *others = candidates.items()
        alternatives: list[tuple[Dims, TracedDimension | None]] = []
        for other, alternative in others:
            ruled_out = alternative.is_within(loop) or (alternative.numbered and not loop.numbered)
            if loop.is_within(alternative) or (loop.numbered and not ruled_out):
                self.ask(name, dim, other)
            alternatives += [] if ruled_out else [({**self.reached(alternative)}, alternative)]
        for each, own in self.reached(loop).items():  # Rows are expected first, so any other place has to be plain.
            for other, alternative in self.candidates(each).items() if own else ():
                if other != own and loop.is_within(alternative):
                    self.ask(each, own, other)
        for each, rows in self.rows.items():
            if loop.is_beside(rows) and not (loop.is_within(rows) and rows.is_within(loop)):
                self.ask_which(each, name)
        self.alternatives += [(name, loop, *alternative) for alternative in [*alternatives, *self.single_rows(loop)]]
        return loop

    def single_rows(self, loop: TracedDimension) -> Iterator[tuple[Dims, None]]:
        """A dimension of size one leaves no trace in the program, but each rank may have passed one row along it."""
        ones = {name: x.shape.index(1) for name in self.reached(loop) if 1 in (x := self.values[name]).shape}
        if ones:
            yield {**ones}, None

    def ask(self, name: str, *dims: int) -> None:
        """Unless an earlier call has shown that the first is right."""
        if self.earlier.get(name) != dims[0]:
            either = " or ".join(map(str, sorted(dims)))
            raise _ask_for_dims(f"the rows of {name} could be its dimension {either}", {name: dims[0]})

    def ask_which(self, first: str, second: str) -> None:
        raise _ask_for_dims(
            f"the step pairs all of {first} with all of {second}, and leaves open whether both are rows or one is a "
            "table, which would have to be the same on all ranks",
            {first: 0, second: 0},
        )

    def adopt(self, found_from: str, loop: TracedDimension) -> None:
        """Joining keeps two tensors in step only if the rows are the outermost factor of a dimension in both."""
        self.rows[found_from], reached = loop, self.reached(loop)
        misaligned = [
            name for cut in loop.cuts for name in self.reached(self.dimensions.loop(*cut)) if name not in reached
        ]
        for name, dim in reached.items():
            starts = {(stretch.of, stretch.low) for stretch in loop.inputs[self.values[name]]}
            misaligned += [name] * (self.dims.setdefault(name, dim) != dim or starts != {(dim, 1)})
        for name in (name for name in misaligned if name not in self.given):
            raise _ask_for_dims(
                f"joining {name} along one dimension does not keep it in step with {found_from}", {name: 0}
            )

    def outermost(self) -> list[str]:
        """Where the ranks' batches are all equal: the tensors that the step does not use as tables for the others."""
        first = {
            name: loop
            for name in self.values
            if name not in self.dims
            for loop in [*self.candidates(name).values()][:1]
        }
        return [
            name
            for name, loop in first.items()
            if name not in self.earlier
            and not any(loop.is_within(other) and not other.is_within(loop) for other in first.values())
        ]

    def may_be_rows(self, name: str) -> bool:
        """For a tensor that is the same on all ranks, and does not share the rows of another."""
        free = [loop for loop in self.candidates(name).values() if not any(map(loop.is_beside, self.rows.values()))]
        return bool(free) and name not in self.earlier

    def by_sizes(self, name: str) -> int | None:
        """For a tensor that the step at most returns or measures: the dimension that is as long as others' rows."""
        passed = self.passed[name]
        counts = {
            tuple(shape[dim] for shape in self.passed[x].shapes) for x, dim in self.dims.items() if dim is not None
        }
        alike = [dim for dim, sizes in enumerate(zip(*passed.shapes, strict=False)) if sizes in counts]
        return next(
            (dim for dim in alike if passed.mismatched_rank(dim) is None),
            passed.uneven or (0 if name in self.unequal else None),
        )

    def rule_out_alternatives(self) -> None:
        """Other dimensions are no matter if the step cannot run on them, or computes the very same."""
        for name, passed in self.passed.items():
            passed.require(self.dims[name])
        for name, loop, theirs, alternative in self.alternatives:
            dims = self.dims | dict.fromkeys(self.reached(loop)) | theirs | self.given
            fits = all(
                self.passed[x].mismatched_rank(dim) is None and (dim is not None or x not in self.unequal)
                for x, dim in dims.items()
            )
            if not fits or self.earlier.get(name) == self.dims[name] or not (other := _try_trace(self.trace, dims)):
                continue
            alike = loop.mixed == (alternative.mixed if alternative else set()) and not (
                loop.returned or (alternative and alternative.returned)
            )
            alike = alike and all(node.op.kind is Kind.REDUCTION for node in loop.mixed)
            if not (alike and (ours := _try_trace(self.trace, self.dims)) and _arithmetic(ours) == _arithmetic(other)):
                self.ask(name, *(dim for dim in (self.dims[name], dims[name]) if dim is not None))


def _arithmetic(traced: BatchTrace) -> list[object]:
    """Equal for two programs that differ only in their sizes, and not in a count that they divide by."""
    nodes = (node for node in traced.program.nodes if node.op.kind is not Kind.VIEW)
    return [(node.op.name, [operand.number for operand in node.operands]) for node in nodes]

"""A kernel as C: plain loops, with the innermost marked for the compiler to vectorise."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch

from shardwright.backends.c.expressions import (
    element_text,
    memory_type,
    number_text,
    register_type,
    scalar_text,
    to_memory,
)
from shardwright.fuse import Buffer, Kernel, Pass, Scalar, Store
from shardwright.ir.index import Variable
from shardwright.ops.elementwise import COMBINE, identity

_SUM_BLOCK = 4096
"""Elements that are added in the lanes of float vectors before they join a total in double precision."""
_BEFORE_ROWS = -2
_IN_ROW = -1


def arguments_of(kernel: Kernel) -> list[Buffer]:
    return list(dict.fromkeys(kernel.reads + kernel.writes))


def source_of(kernel: Kernel) -> str:
    return _Writer(kernel).text()


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[Hashable, str] = {buffer: f"b{n}" for n, buffer in enumerate(arguments_of(kernel))}
        self.names.update((buffer, f"s{n}") for n, buffer in enumerate(kernel.scratch))

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def text(self) -> str:
        kernel = self.kernel
        levels = [self.levels(pass_) for pass_ in kernel.passes]
        with self.block(
            "static void KERNEL_rows(char *const *table, const int64_t *slots, int64_t start, int64_t stop)"
        ):
            for slot, buffer in enumerate(arguments_of(kernel), 1):
                pointer = f"{memory_type(buffer.dtype)} *"
                self.line(f"{pointer}{self.names[buffer]} = ({pointer})table[slots[{slot}]];")
            for pass_levels in levels:
                self.define(pass_levels[_BEFORE_ROWS])
            if not kernel.scratch and not any(pass_.loops for pass_ in kernel.passes):
                self.line("#pragma omp simd")
            with self.block("for (int64_t row = start; row < stop; row++)"):
                for buffer in kernel.scratch:
                    self.line(f"_Alignas(64) {memory_type(buffer.dtype)} {self.names[buffer]}[{buffer.size}];")
                for pass_, pass_levels in zip(kernel.passes, levels, strict=True):
                    self.define(pass_levels[_IN_ROW])
                    self.nest(pass_, pass_levels, 0)
        with self.block("void KERNEL(char *const *table, const int64_t *slots, int threads)"):
            self.line("sw_run_rows(KERNEL_rows, table, slots, threads);")
        return "\n".join(self.lines) + "\n"

    def levels(self, pass_: Pass) -> dict[int, list[Scalar]]:
        """The scalars by the depth of the innermost loop that they vary with."""
        depths = {self.kernel.row: _IN_ROW} | {loop: depth for depth, loop in enumerate(pass_.loops)}
        changing = {*self.kernel.writes, *self.kernel.scratch}
        level: dict[Scalar, int] = {}
        scalars = defaultdict(list)
        for scalar in pass_.scalars:
            own = [depths[atom] for atom in scalar.index.atoms() if isinstance(atom, Variable)] if scalar.index else []
            floor = _IN_ROW if scalar.buffer in changing else _BEFORE_ROWS
            level[scalar] = max([floor, *own, *(level[needed] for needed in scalar.needs)])
            scalars[level[scalar]].append(scalar)
        return scalars

    def define(self, scalars: Sequence[Scalar]) -> None:
        for scalar in scalars:
            text = scalar_text(scalar, self.names)
            if scalar.number is None:
                name = f"v{len(self.names)}"
                self.line(f"const {register_type(scalar.dtype)} {name} = {text};")
            self.names[scalar] = name if scalar.number is None else text

    def nest(self, pass_: Pass, levels: dict[int, list[Scalar]], depth: int) -> None:
        """Writes the loops from `depth` inwards, with the reductions that begin there around them."""
        if depth == len(pass_.loops):
            for store in pass_.stores:
                self.store(store, pass_)
            return
        loop = pass_.loops[depth]
        beginning = [store for store in pass_.stores if store.reduction and _first_reduced(store, pass_) == depth]
        for store in beginning:
            self.begin(store, pass_)
        if depth == len(pass_.loops) - 1:
            self.innermost(pass_, levels)
        else:
            with self.block(_counting(loop)):
                self.define(levels[depth])
                self.nest(pass_, levels, depth + 1)
        for store in beginning:
            if _is_scalar(store, pass_):
                self.line(f"{self.target(store)} = {self.names[store]}_total;")

    def target(self, store: Store) -> str:
        return element_text(store.buffer, store.address, self.names)

    def begin(self, store: Store, pass_: Pass) -> None:
        dtype = store.buffer.dtype
        if _is_scalar(store, pass_):
            self.names[store] = f"r{len(self.names)}"
            wide = "double" if store.reduction == "sum" and dtype.is_floating_point else register_type(dtype)
            self.line(f"{wide} {self.names[store]}_total = {_identity(store)};")
        else:
            self.line(f"{_counting(pass_.loops[-1])} {self.target(store)} = {_identity(store)};")

    def innermost(self, pass_: Pass, levels: dict[int, list[Scalar]]) -> None:
        loop, depth = pass_.loops[-1], len(pass_.loops) - 1
        totals = [store for store in pass_.stores if store.reduction and _is_scalar(store, pass_)]
        blocked = loop.size > _SUM_BLOCK and any(store.reduction == "sum" for store in totals)
        with contextlib.ExitStack() as blocks:
            head = _counting(loop)
            if blocked:
                blocks.enter_context(self.block(f"for (int64_t from = 0; from < {loop.size}; from += {_SUM_BLOCK})"))
                self.line(f"const int64_t to = from + {_SUM_BLOCK} < {loop.size} ? from + {_SUM_BLOCK} : {loop.size};")
                head = f"for (int64_t {loop.name} = from; {loop.name} < to; {loop.name}++)"
            clauses = ""
            for store in totals:
                name = self.names[store]
                self.line(f"{register_type(store.buffer.dtype)} {name} = {_identity(store)};")
                clauses += f" reduction({'+' if store.reduction == 'sum' else store.reduction}:{name})"
                if _drops_nan(store):
                    self.line(f"int32_t {name}_nan = 0;")
                    clauses += f" reduction(|:{name}_nan)"
            self.line(f"#pragma omp simd{clauses}")
            with self.block(head):
                self.define(levels[depth])
                self.nest(pass_, levels, depth + 1)
            for store in totals:
                name = self.names[store]
                if _drops_nan(store):
                    self.line(f"if ({name}_nan) {name} = {number_text(float('nan'), store.buffer.dtype)};")
                self.line(f"{name}_total = {_combine(store, f'{name}_total', name)};")

    def store(self, store: Store, pass_: Pass) -> None:
        value = self.names[store.value]
        if store.reduction is None:
            self.line(f"{self.target(store)} = {to_memory(value, store.buffer.dtype)};")
        elif not _is_scalar(store, pass_):
            self.line(f"{self.target(store)} = {_combine(store, self.target(store), value)};")
        elif store.reduction == "sum":
            self.line(f"{self.names[store]} += {value};")
        else:
            name = self.names[store]
            self.line(f"{name} = {value} {'>' if store.reduction == 'max' else '<'} {name} ? {value} : {name};")
            if _drops_nan(store):
                self.line(f"{name}_nan |= {value} != {value};")


def _counting(loop: Variable) -> str:
    return f"for (int64_t {loop.name} = 0; {loop.name} < {loop.size}; {loop.name}++)"


def _first_reduced(store: Store, pass_: Pass) -> int:
    return next(depth for depth, loop in enumerate(pass_.loops) if not store.address.coefficient(loop))


def _is_scalar(store: Store, pass_: Pass) -> bool:
    """Whether a reduction runs along the innermost loop. One that runs across it adds up in its buffer."""
    return not store.address.coefficient(pass_.loops[-1])


def _drops_nan(store: Store) -> bool:
    """The processor's vector maximum and minimum ignore NaN, so it is looked for separately."""
    return store.reduction != "sum" and store.buffer.dtype.is_floating_point


def _identity(store: Store) -> str:
    assert store.reduction is not None
    return number_text(identity(store.reduction, store.buffer.dtype), store.buffer.dtype)


def _combine(store: Store, first: str, second: str) -> str:
    assert store.reduction is not None
    dtype: torch.dtype = store.buffer.dtype
    return COMBINE[store.reduction].source("c", dtype).format(first, second, all=f"{first}, {second}")

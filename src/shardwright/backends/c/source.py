"""A kernel as C: plain loops, with the innermost marked for the compiler to vectorise.

A reduction along the innermost loop is spelled out lane by lane. So its order of additions follows from the loop's
length alone, whatever the compiler, the vector width and the settings.
"""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from shardwright.backends.backend import Settings
from shardwright.backends.c import space
from shardwright.backends.c.expressions import (
    element_text,
    memory_type,
    number_text,
    register_type,
    scalar_text,
    to_memory,
)
from shardwright.backends.c.streams import CACHE_LINE, streams_of
from shardwright.fuse import Kernel, Pass, Scalar, Store
from shardwright.ir.index import Variable
from shardwright.ops.elementwise import COMBINE, identity

_SUM_BLOCK = 4096
"""Elements that are added in the lanes of float vectors before they join a total in double precision."""
_BEFORE_ROWS = -2
_IN_ROW = -1

Levels = dict[int, list[Scalar]]


def source_of(kernel: Kernel, settings: Settings) -> str:
    """`backends/c/space.py` says what the settings mean, and for which kernels each is valid."""
    return _Writer(kernel, settings).text()


class _Writer:
    def __init__(self, kernel: Kernel, settings: Settings) -> None:
        self.kernel, self.settings = kernel, settings
        self.streams = streams_of(kernel) if "stretch" in settings else {}
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[Hashable, str] = {buffer: f"b{n}" for n, buffer in enumerate(kernel.arguments)}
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

    def vector_loop(self, head: str) -> contextlib.AbstractContextManager[None]:
        self.line("#pragma omp simd" + (f" simdlen({self.settings['width']})" if "width" in self.settings else ""))
        return self.block(head)

    def text(self) -> str:
        kernel = self.kernel
        levels = [self.levels(pass_) for pass_ in kernel.passes]
        with self.block(
            "static void KERNEL_rows(char *const *table, const int64_t *slots, int64_t start, int64_t stop)"
        ):
            for slot, buffer in enumerate(kernel.arguments, 1):
                pointer = f"{memory_type(buffer.dtype)} *"
                self.line(f"{pointer}{self.names[buffer]} = ({pointer})table[slots[{slot}]];")
            for pass_levels in levels:
                self.define(pass_levels[_BEFORE_ROWS])
            if "tile_rows" in self.settings:
                self.tiles(kernel.passes[0], levels[0])
            else:
                self.rows(levels)
        with self.block("void KERNEL(char *const *table, const int64_t *slots, int threads)"):
            self.line("sw_run_rows(KERNEL_rows, table, slots, threads);")
        return "\n".join(self.lines) + "\n"

    def rows(self, levels: Sequence[Levels]) -> None:
        across = self.settings.get("across_rows")
        if across and self.streams:
            self.line(f"const int64_t whole = stop - (stop - start) % {self.settings['stretch']};")
            with self.stretches(self.kernel.passes, self.kernel.row, "start", "whole", self.settings["stretch"]):
                self.row(levels)
            with self.block(_counting("row", "stop", "whole")):
                self.row(levels)
        else:
            with (self.vector_loop if across else self.block)(_counting("row", "stop", "start")):
                self.row(levels)

    def row(self, levels: Sequence[Levels]) -> None:
        for buffer in self.kernel.scratch:
            aligned = "" if self.settings.get("across_rows") else "_Alignas(64) "
            self.line(f"{aligned}{memory_type(buffer.dtype)} {self.names[buffer]}[{buffer.size}];")
        for pass_, pass_levels in zip(self.kernel.passes, levels, strict=True):
            self.define(pass_levels[_IN_ROW])
            self.nest(pass_, pass_levels, 0)

    @contextlib.contextmanager
    def stretches(
        self, passes: Sequence[Pass], loop: Variable, start: int | str, stop: int | str, lanes: int
    ) -> Iterator[None]:
        """The loop in steps of `lanes` elements, each of which begins with the prefetches of the passes."""
        with self.block(f"for (int64_t first = {start}; first < {stop}; first += {lanes})"):
            for stream in (stream for pass_ in passes for stream in self.streams.get(pass_, ())):
                per_line = CACHE_LINE // stream.buffer.dtype.itemsize
                with self.block(f"for (int64_t lane = 0; lane < {lanes}; lane += {per_line})"):
                    self.line(f"const int64_t {loop.name} = first + lane;")
                    self.line(f"__builtin_prefetch(&{element_text(stream.buffer, stream.address, self.names)});")
            with self.stretch(loop, "first", lanes):
                yield

    @contextlib.contextmanager
    def stretch(self, loop: Variable, first: int | str, lanes: int) -> Iterator[None]:
        with self.vector_loop(_counting("lane", lanes)):
            self.line(f"const int64_t {loop.name} = {first} + lane;")
            yield

    def tiles(self, pass_: Pass, levels: Levels) -> None:
        """Walks a few rows by a few columns at a time. What lies across the rows is first copied to the stack, along
        its own memory, since lines that are a power of two apart would evict one another before their second use."""
        rows, columns = _counting("row", "bottom", "top"), _counting(pass_.loops[0].name, "right", "left")
        (loop,), height, width = pass_.loops, self.settings["tile_rows"], self.settings["tile_columns"]
        with self.block(f"for (int64_t top = start; top < stop; top += {height})"):
            self.line(f"const int64_t bottom = top + {height} < stop ? top + {height} : stop;")
            with self.block(f"for (int64_t left = 0; left < {loop.size}; left += {width})"):
                self.line(f"const int64_t right = left + {width} < {loop.size} ? left + {width} : {loop.size};")
                staged = [scalar for scalar in levels[0] if space.runs_across_rows(scalar, self.kernel.row, loop)]
                for number, scalar in enumerate(staged):
                    # The spare column keeps the compiler from loading whole rows of the tile to pick one element.
                    self.line(f"{register_type(scalar.dtype)} tile{number}[{width}][{height + 1}];")
                    with self.block(columns), self.vector_loop(rows):
                        self.line(f"tile{number}[{loop.name} - left][row - top] = {scalar_text(scalar, self.names)};")
                    self.names[scalar] = f"tile{number}[{loop.name} - left][row - top]"
                with self.block(rows):
                    self.define(levels[_IN_ROW])
                    with self.vector_loop(columns):
                        self.body(pass_, {0: [scalar for scalar in levels[0] if scalar not in staged]})

    def levels(self, pass_: Pass) -> Levels:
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
                name = f"v{len(self.lines)}"
                self.line(f"const {register_type(scalar.dtype)} {name} = {text};")
            self.names[scalar] = name if scalar.number is None else text

    def body(self, pass_: Pass, levels: Levels) -> None:
        self.define(levels[len(pass_.loops) - 1])
        self.nest(pass_, levels, len(pass_.loops))

    def nest(self, pass_: Pass, levels: Levels, depth: int) -> None:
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
            with self.plain_loop(loop):
                self.define(levels[depth])
                self.nest(pass_, levels, depth + 1)
        for store in beginning:
            if _is_scalar(store, pass_):
                self.line(f"{self.target(store)} = {to_memory(f'{self.names[store]}_total', store.buffer.dtype)};")

    def plain_loop(self, loop: Variable) -> contextlib.AbstractContextManager[None]:
        if self.settings.get("across_rows"):
            self.line(f"#pragma GCC unroll {loop.size}")
        return self.block(_counting(loop.name, loop.size))

    def target(self, store: Store) -> str:
        return element_text(store.buffer, store.address, self.names)

    def begin(self, store: Store, pass_: Pass) -> None:
        dtype, loop = store.buffer.dtype, pass_.loops[-1]
        if _is_scalar(store, pass_):
            self.names[store] = f"r{len(self.lines)}"
            short = loop.size <= _SUM_BLOCK and _first_reduced(store, pass_) == len(pass_.loops) - 1
            wide = store.reduction == "sum" and dtype.is_floating_point and not short
            self.line(f"{'double' if wide else register_type(dtype)} {self.names[store]}_total = {_identity(store)};")
        else:
            with self.inner_loop(loop):
                self.line(f"{self.target(store)} = {_identity(store)};")

    def inner_loop(self, loop: Variable) -> contextlib.AbstractContextManager[None]:
        if self.settings.get("across_rows"):
            return self.plain_loop(loop)
        return self.vector_loop(_counting(loop.name, loop.size))

    def innermost(self, pass_: Pass, levels: Levels) -> None:
        loop = pass_.loops[-1]
        totals = [store for store in pass_.stores if store.reduction and _is_scalar(store, pass_)]
        if not totals and pass_ in self.streams:
            rest = loop.size % self.settings["stretch"]
            with self.stretches([pass_], loop, 0, loop.size - rest, self.settings["stretch"]):
                self.body(pass_, levels)
            if rest:
                with self.stretch(loop, loop.size - rest, rest):
                    self.body(pass_, levels)
        elif not totals:
            with self.inner_loop(loop):
                self.body(pass_, levels)
        elif _lanes(loop) == 1:
            with self.plain_loop(loop):
                self.body(pass_, levels)
        else:
            self.in_lanes(pass_, levels, totals)

    def in_lanes(self, pass_: Pass, levels: Levels, totals: Sequence[Store]) -> None:
        """Element `i` goes to lane `i % lanes`, and at the end of each block the lanes are folded pairwise."""
        loop, lanes = pass_.loops[-1], _lanes(pass_.loops[-1])
        rest = loop.size % lanes
        whole = loop.size - rest
        with self.block(f"for (int64_t from = 0; from < {whole}; from += {_SUM_BLOCK})"):
            self.line(f"const int64_t to = from + {_SUM_BLOCK} < {whole} ? from + {_SUM_BLOCK} : {whole};")
            for store in totals:
                self.line(f"_Alignas(64) {register_type(store.buffer.dtype)} {self.names[store]}[{lanes}];")
                with self.vector_loop(_counting("lane", lanes)):
                    self.line(f"{self.names[store]}[lane] = {_identity(store)};")
            with self.stretches([pass_], loop, "from", "to", lanes):
                self.body(pass_, levels)
            if rest:
                with self.block(f"if (to == {whole})"), self.stretch(loop, whole, rest):
                    self.body(pass_, levels)
            for store in totals:
                name = self.names[store]
                for half in (lanes >> shift for shift in range(1, lanes.bit_length())):
                    with self.vector_loop(_counting("lane", half)):
                        self.accumulate(store, f"{name}[lane]", f"{name}[lane + {half}]")
                self.accumulate(store, f"{name}_total", f"{name}[0]")

    def store(self, store: Store, pass_: Pass) -> None:
        value = self.names[store.value]
        if store.reduction is None:
            self.line(f"{self.target(store)} = {to_memory(value, store.buffer.dtype)};")
        elif not _is_scalar(store, pass_):
            self.accumulate(store, self.target(store), value)
        else:
            self.accumulate(store, self.names[store] + ("[lane]" if _lanes(pass_.loops[-1]) > 1 else "_total"), value)

    def accumulate(self, store: Store, total: str, value: str) -> None:
        assert store.reduction is not None
        formula = COMBINE[store.reduction].source("c", store.buffer.dtype)
        self.line(f"{total} = {formula.format(total, value, all=f'{total}, {value}')};")


def _counting(name: str, stop: int | str, start: int | str = 0) -> str:
    return f"for (int64_t {name} = {start}; {name} < {stop}; {name}++)"


def _lanes(loop: Variable) -> int:
    """Enough for several vectors' additions to overlap, yet few enough to fold quickly at the end of a short loop."""
    return next(lanes for lanes, least in ((32, 64), (16, 32), (8, 9), (1, 0)) if loop.size >= least)


def _first_reduced(store: Store, pass_: Pass) -> int:
    return next(depth for depth, loop in enumerate(pass_.loops) if not store.address.coefficient(loop))


def _is_scalar(store: Store, pass_: Pass) -> bool:
    """Whether a reduction runs along the innermost loop. One that runs across it adds up in its buffer."""
    return not store.address.coefficient(pass_.loops[-1])


def _identity(store: Store) -> str:
    assert store.reduction is not None
    return number_text(identity(store.reduction, store.buffer.dtype), store.buffer.dtype)

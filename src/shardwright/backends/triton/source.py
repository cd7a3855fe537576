"""A tiled kernel as Triton source.

Its arguments are the buffers, the workspace and the number of rows, so one source serves every layer. An expression
is written once and then named, which also keeps a row that several passes load in registers.
"""

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch

from shardwright.backends.triton.expressions import formula_text, from_memory, index_text, number_text, to_memory
from shardwright.backends.triton.tiling import Sweep, Tiling
from shardwright.fuse import Buffer, Scalar, Store
from shardwright.ir.index import Index, Variable, dense_strides
from shardwright.ops.elementwise import COMBINE, identity

_IMPORTS = """\
import triton
import triton.language as tl

from shardwright.backends.triton import maths

"""


def parameters_of(tiling: Tiling) -> dict[Buffer, str]:
    """The buffers that the kernel takes, with their names. The number of rows comes after them."""
    names = {buffer: f"b{number}" for number, buffer in enumerate(tiling.kernel.arguments)}
    return names | {buffer: f"workspace{number}" for number, buffer in enumerate(tiling.workspace)}


def source_of(tiling: Tiling) -> str:
    return _Writer(tiling).text()


class _Code:
    """Lines of Python, and the expressions that have a name where the next line goes."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._named: ChainMap[str, str] = ChainMap()
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("    " * (len(self._named.maps) - 1) + text)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def name(self, text: str, stem: str = "v") -> str:
        if not text.isidentifier() and text not in self._named:
            self._named[text] = self.fresh(stem)
            self.line(f"{self._named[text]} = {text}")
        return self._named.get(text, text)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._named = self._named.new_child()
        yield
        self._named = self._named.parents


class _Writer:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.row, self.code = tiling, tiling.kernel.row, _Code()
        self.parameters = parameters_of(tiling)
        self.rank = 1 + max(len(pass_.loops) for pass_ in tiling.kernel.passes)
        self.index_type = "tl.int64" if tiling.wide else "tl.int32"
        self.names: dict[Hashable, str] = {}
        self.masks: dict[Variable, str] = {}
        """Which lanes of a loop's block lie within the loop, where some do not."""

    def text(self) -> str:
        tiling, code = self.tiling, self.code
        code.line("@triton.jit")
        with code.block(f"def kernel({', '.join(self.parameters.values())}, rows)"):
            if tiling.workspace:
                code.line(f"slot = {self.lanes(0, tiling.rows, 'tl.program_id(0)')}")
                groups = f"(rows + {tiling.rows - 1}) // {tiling.rows}" if tiling.rows > 1 else "rows"
                with code.block(f"for group in range(tl.program_id(0), {groups}, tl.num_programs(0))"):
                    self.rows("group")
                    code.line("tl.debug_barrier()")  # The next rows use the same workspace.
            else:
                self.rows("tl.program_id(0)")
        return "\n".join([_IMPORTS, *code.lines, ""])

    def rows(self, group: str) -> None:
        self.names[self.row] = "row"
        self.code.line(f"row = {self.lanes(0, self.tiling.rows, group)}")
        if self.tiling.rows > 1:
            self.masks[self.row] = self.code.name("row < rows", "mask")
        for sweep in self.tiling.sweeps:
            if sweep in self.tiling.waiting:
                self.code.line("tl.debug_barrier()")
            self.sweep(sweep)

    def lanes(self, axis: int, block: int, number: str | None) -> str:
        """The positions in the block of that `number`, along one axis of the tile."""
        text = f"tl.arange(0, {block})"
        if self.rank > 1:
            text += f"[{', '.join(':' if other == axis else 'None' for other in range(self.rank))}]"
        if self.tiling.wide:
            text, number = f"{text}.to(tl.int64)", number and f"tl.cast({number}, tl.int64)"
        start = number if block == 1 or not number else f"{number} * {block}"
        return f"{start} + {text}" if start else text

    def axis(self, sweep: Sweep, loop: Variable) -> int:
        return self.rank - len(sweep.pass_.loops) + sweep.pass_.loops.index(loop)

    def shape(self, sweep: Sweep, loops: Iterable[Variable]) -> list[int]:
        blocks = {self.axis(sweep, loop): sweep.blocks[loop] for loop in loops}
        return [self.tiling.rows, *(blocks.get(axis, 1) for axis in range(1, self.rank))]

    def enter(self, sweep: Sweep, loop: Variable, number: str | None = None) -> None:
        self.names[loop] = self.code.name(self.lanes(self.axis(sweep, loop), sweep.blocks[loop], number), "i")
        self.masks.pop(loop, None)
        if loop.size % sweep.blocks[loop]:
            self.masks[loop] = self.code.name(f"{self.names[loop]} < {loop.size}", "mask")

    @contextlib.contextmanager
    def walk(self, sweep: Sweep, loops: Sequence[Variable], shared: bool = False) -> Iterator[None]:
        """One loop over the blocks of all `loops`. If it is `shared`, the row's programs take turns."""
        if not loops and not shared:
            yield
            return
        counter, steps = self.code.fresh("step"), sweep.steps(loops)
        bounds = f"tl.program_id(1), {math.prod(steps)}, tl.num_programs(1)" if shared else math.prod(steps)
        with self.code.block(f"for {counter} in range({bounds})"):
            for loop, size, unit in zip(loops, steps, dense_strides(steps), strict=True):
                self.enter(sweep, loop, counter if len(loops) == 1 else f"({counter} // {unit} % {size})")
            yield

    def sweep(self, sweep: Sweep) -> None:
        code, stores = self.code, sweep.pass_.stores
        carried = [store for store in stores if set(sweep.reduced(store)) & set(sweep.carried)]
        for loop in sweep.pass_.loops:
            if loop not in sweep.walked:
                self.enter(sweep, loop)
        pending = self.define(sweep, sweep.pass_.scalars, sweep.walked) if sweep.walked else sweep.pass_.scalars
        with self.walk(sweep, sweep.outer, shared=self.tiling.parts > 1):
            pending = self.define(sweep, pending, sweep.carried)
            totals = {store: code.fresh("total") for store in carried}
            for store, total in totals.items():
                code.line(f"{total} = {_identity(store, self.shape(sweep, sweep.pass_.loops))}")
            with self.walk(sweep, sweep.carried):
                self.define(sweep, pending, ())
                if len(stores) > 1 and self.tiling.overwrites(sweep, self.tiling.loaded(sweep)):
                    # Triton may have two threads load one element, for two stores. Neither may see the new value.
                    code.line("tl.debug_barrier()")
                for store in stores:
                    if store in totals:
                        code.line(f"{totals[store]} = {_combine(store, totals[store], self.term(sweep, store))}")
                    else:
                        self.store(sweep, store, self.term(sweep, store))
            for store, total in totals.items():
                self.store(sweep, store, total)

    def define(self, sweep: Sweep, scalars: Sequence[Scalar], unknown: Sequence[Variable]) -> list[Scalar]:
        """Writes the scalars that vary with none of the `unknown` loops, and returns the others."""
        for scalar in scalars:
            if scalar.varies_with.isdisjoint(unknown):
                self.names[scalar] = self.code.name(self.scalar_text(sweep, scalar))
        return [scalar for scalar in scalars if not scalar.varies_with.isdisjoint(unknown)]

    def scalar_text(self, sweep: Sweep, scalar: Scalar) -> str:
        if scalar.number is not None:
            return number_text(scalar.number, scalar.dtype)
        if scalar.index is None:
            assert scalar.op is not None
            arguments = [self.names[argument] for argument in scalar.arguments]
            return formula_text(scalar.op, arguments, scalar.arguments[-1].dtype, scalar.dtype)
        if scalar.buffer is None:
            if not scalar.index.terms:
                return number_text(scalar.index.offset, torch.int64)
            return f"({index_text(scalar.index, self.names, self.index_type)}).to(tl.int64)"
        if (sweep, scalar) not in self.tiling.forwarded:
            pointer, mask = self.place(scalar.buffer, scalar.index)
            return from_memory(f"tl.load({pointer}{mask})", scalar.dtype)
        earlier, store = self.tiling.forwarded[sweep, scalar]
        held = self.shape(earlier, earlier.loops_in(store.address))
        wanted = self.shape(sweep, sweep.loops_in(scalar.index))
        name = self.names[store]
        return name if held == wanted else f"tl.reshape(tl.broadcast_to({name}, {held}), {wanted})"

    def place(self, buffer: Buffer, address: Index) -> tuple[str, str]:
        """The pointers to the elements, and the argument that masks them."""
        offset = index_text(address, self.names, self.index_type)
        if buffer in self.tiling.workspace:
            offset = f"slot * {buffer.size} + {offset}"
        mask = self.mask(atom for atom in address.atoms() if isinstance(atom, Variable))
        offset = offset if offset.isdigit() else self.code.name(offset, "at")
        return f"{self.parameters[buffer]} + {offset}", f", mask={mask}" if mask else ""

    def mask(self, loops: Iterable[Variable]) -> str:
        masks = sorted({self.masks[loop] for loop in loops if loop in self.masks})
        return self.code.name(" & ".join(masks), "mask") if masks else ""

    def term(self, sweep: Sweep, store: Store) -> str:
        """The store's value, made neutral in the lanes that a reduction must leave out."""
        value, mask = self.names[store.value], self.mask(sweep.reduced(store))
        return self.code.name(f"tl.where({mask}, {value}, {_identity(store)})") if mask else value

    def store(self, sweep: Sweep, store: Store, value: str) -> None:
        dtype, axes = store.buffer.dtype, [self.axis(sweep, loop) for loop in sweep.reduced(store)]
        if axes:
            text = f"tl.broadcast_to({value}, {self.shape(sweep, sweep.pass_.loops)})"
            text += ".to(tl.int32)" if dtype == torch.bool else ""
            for axis in reversed(axes):
                text = f"maths.reduce_{store.reduction}({text}, {axis})"
            value = self.code.name(f"{text} != 0" if dtype == torch.bool else text)
        self.names[store] = value
        if store.buffer in self.parameters:
            pointer, mask = self.place(store.buffer, store.address)
            if self.row.size == 1:  # The address leaves out the only row, but has to be a tile, as the value is.
                pointer += " + row"
            self.code.line(f"tl.store({pointer}, {to_memory(value, dtype)}{mask})")


def _identity(store: Store, shape: Sequence[int] = ()) -> str:
    assert store.reduction is not None
    return number_text(identity(store.reduction, store.buffer.dtype), store.buffer.dtype, shape)


def _combine(store: Store, total: str, term: str) -> str:
    assert store.reduction is not None
    return formula_text(COMBINE[store.reduction], [total, term], store.buffer.dtype, store.buffer.dtype)

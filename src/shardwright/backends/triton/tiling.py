"""Cuts a kernel's loops into tiles, and decides which values stay in registers and where threads must wait.

A program takes several rows at once. Its tile has an axis for those, and one for each loop of a pass, so a row or a
column reduction is a reduction along an axis. A loop that is longer than its axis is walked block by block.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from shardwright.backends.backend import Settings
from shardwright.fuse import Buffer, Kernel, Pass, Scalar, Store
from shardwright.ir.index import Digit, Index, Lookup, Variable

COALESCED = 32
"""Neighbouring elements that fill whole memory transactions, in any dtype."""
_MOST_PROGRAMS_WITH_WORKSPACE = 1024
"""Enough to fill a GPU. Each takes one group of rows after another, which bounds the workspace."""
_MOST_PARTS = 65535
"""CUDA's limit on the second axis of a grid."""


def padded(size: int) -> int:
    """The axes of a tile are powers of two."""
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True, eq=False)
class Sweep:
    """A pass, or some of its stores, tile by tile. Reductions accumulate over the blocks of the `carried` loops."""

    pass_: Pass
    blocks: Mapping[Variable, int]
    carried: tuple[Variable, ...]

    @property
    def walked(self) -> list[Variable]:
        return [loop for loop in self.pass_.loops if self.blocks[loop] < loop.size]

    @property
    def outer(self) -> list[Variable]:
        """The loops whose blocks have nothing to do with each other."""
        return [loop for loop in self.walked if loop not in self.carried]

    def steps(self, loops: Sequence[Variable]) -> list[int]:
        return [-(-loop.size // self.blocks[loop]) for loop in loops]

    def loops_in(self, address: Index) -> list[Variable]:
        atoms = address.atoms()
        return [loop for loop in self.pass_.loops if loop in atoms]

    def reduced(self, store: Store) -> list[Variable]:
        return reduced_loops(self.pass_, store)

    def footprint(self, buffer: Buffer, address: Index) -> tuple[Buffer, Index] | None:
        """Equal for two accesses whose tiles hold the same elements in the same order, and all that the row has."""
        loops, atoms = self.loops_in(address), address.atoms()
        if any(isinstance(atom, Lookup) for atom in atoms) or set(loops) & set(self.walked):
            return None
        same = {atom: Index.of(atom) for atom in atoms if isinstance(atom, Variable)}
        numbered = {loop: Index.of(Variable(str(number), loop.size)) for number, loop in enumerate(loops)}
        return buffer, address.substitute(same | numbered, lambda scalar: scalar)


@dataclass(frozen=True, eq=False)
class Tiling:
    kernel: Kernel
    rows: int
    """In one tile."""
    sweeps: tuple[Sweep, ...]

    @cached_property
    def forwarded(self) -> dict[tuple[Sweep, Scalar], tuple[Sweep, Store]]:
        """The loads that need no memory, since an earlier store's tile is still in registers."""
        held: dict[tuple[Buffer, Index] | None, tuple[Sweep, Store]] = {}
        found = {}
        for sweep in self.sweeps:
            for load in sweep.pass_.scalars:
                if load.buffer is not None and load.index is not None:
                    footprint = sweep.footprint(load.buffer, load.index)
                    if footprint is not None and footprint in held:
                        found[sweep, load] = held[footprint]
            held.update((sweep.footprint(store.buffer, store.address), (sweep, store)) for store in sweep.pass_.stores)
        return found

    def loaded(self, sweep: Sweep) -> set[Buffer]:
        """What the sweep reads from memory."""
        return {s.buffer for s in sweep.pass_.scalars if s.buffer is not None and (sweep, s) not in self.forwarded}

    @cached_property
    def workspace(self) -> list[Buffer]:
        """The scratch buffers that need memory."""
        loaded = set().union(*map(self.loaded, self.sweeps))
        return [buffer for buffer in self.kernel.scratch if buffer in loaded]

    def overwrites(self, sweep: Sweep, buffers: Collection[Buffer]) -> bool:
        """Whether the runtime may have put something that the sweep writes in the memory of one of `buffers`."""
        written = [store.buffer for store in sweep.pass_.stores if store.buffer not in self.kernel.scratch]
        inputs = [buffer for buffer in buffers if buffer in self.kernel.reads and buffer not in self.kernel.writes]
        return any(self.kernel.can_overwrite(old, new) for old in inputs for new in written)

    @cached_property
    def waiting(self) -> set[Sweep]:
        """The sweeps before which a program's threads meet, since one may touch memory that another has touched."""
        waiting, read, written = set(), set[Buffer](), set[Buffer]()
        for sweep in self.sweeps:
            if self.loaded(sweep) & written or self.overwrites(sweep, read):
                waiting.add(sweep)
                read, written = set(), set()
            read |= self.loaded(sweep)
            written |= {store.buffer for store in sweep.pass_.stores}
        return waiting

    @cached_property
    def parts(self) -> int:
        """The programs that share the tiles of a row. They cannot wait for each other, or pass on registers."""
        if self.waiting or self.forwarded:
            return 1
        return min(max((math.prod(sweep.steps(sweep.outer)) for sweep in self.sweeps), default=1), _MOST_PARTS)

    @property
    def grid(self) -> tuple[int, int]:
        groups = -(-self.kernel.row.size // self.rows)
        return min(groups, _MOST_PROGRAMS_WITH_WORKSPACE) if self.workspace else groups, self.parts

    def workspace_size(self, buffer: Buffer) -> int:
        return self.grid[0] * self.rows * buffer.size

    @cached_property
    def wide(self) -> bool:
        """Whether indices need 64 bits, which take twice the registers and make division slow."""
        indices = [index for pass_ in self.kernel.passes for index in indices_of(pass_)]
        indices += [atom.of for index in indices for atom in index.atoms() if isinstance(atom, Digit)]
        ends = [index.largest - min(index.offset, 0) for index in indices] + [-index.offset for index in indices]
        ends += [self.kernel.row.size + self.rows * _MOST_PROGRAMS_WITH_WORKSPACE]
        ends += [loop.size + block for sweep in self.sweeps for loop, block in sweep.blocks.items()]
        return max(ends + [self.workspace_size(buffer) for buffer in self.workspace]) >= 2**31 - 1


def tile(kernel: Kernel, settings: Settings) -> Tiling:
    sweeps = (sweep for pass_ in kernel.passes for sweep in _sweeps(pass_, _blocks(pass_, settings["block"])))
    return Tiling(kernel, min(settings["rows"], padded(kernel.row.size)), tuple(sweeps))


def indices_of(pass_: Pass) -> list[Index]:
    return [store.address for store in pass_.stores] + [s.index for s in pass_.scalars if s.index is not None]


def reduced_loops(pass_: Pass, store: Store) -> list[Variable]:
    atoms = store.address.atoms()
    return [loop for loop in pass_.loops if store.reduction and loop not in atoms]


def _blocks(pass_: Pass, elements: int) -> dict[Variable, int]:
    """Deals `elements` among the loops: a few to each along which memory runs, then a few to each that is reduced, so
    that a column sum's tiles are tall and many, and the rest from the innermost loop outwards."""
    indices, loops = indices_of(pass_), pass_.loops[::-1]
    along_memory = [loop for loop in loops if any(index.coefficient(loop) == 1 for index in indices)]
    reduced = [loop for loop in loops if any(loop in reduced_loops(pass_, store) for store in pass_.stores)]
    blocks = dict.fromkeys(pass_.loops, 1)
    for chosen, most in ((along_memory + reduced, COALESCED), (loops, elements)):
        for loop in chosen:
            blocks[loop] = min(padded(loop.size), most, elements * blocks[loop] // math.prod(blocks.values()))
    return blocks


def _sweeps(pass_: Pass, blocks: Mapping[Variable, int]) -> Iterator[Sweep]:
    """Reductions that accumulate over different loops cannot share a walk. The other stores join the last one, since
    they may overwrite what all of them read."""
    groups: dict[tuple[Variable, ...], list[Store]] = defaultdict(list)
    for store in pass_.stores:
        groups[tuple(loop for loop in reduced_loops(pass_, store) if blocks[loop] < loop.size)].append(store)
    others = groups.pop((), [])
    groups[next(reversed(groups), ())] += others
    for carried, stores in groups.items():
        yield Sweep(Pass(pass_.loops, tuple(stores)), blocks, carried)

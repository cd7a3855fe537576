"""What the code generators of all back ends share."""

from collections.abc import Callable, Sequence

import torch

from shardwright.fuse import Buffer, Kernel
from shardwright.ir import Index, Op
from shardwright.ir.index import Atom, Lookup
from shardwright.ir.sizes import is_known_at_most


def argument_names(kernel: Kernel) -> dict[Buffer, str]:
    """Buffers are named by position, so that equal kernels on different buffers have the same source."""
    return {buffer: f"b{number}" for number, buffer in enumerate(kernel.arguments)}


def affine_text(index: Index, atom_text: Callable[[Atom], str], size_text: Callable[[int], str]) -> str:
    terms = [atom_text(atom) + (f" * {size_text(step)}" if step != 1 else "") for atom, step in index.terms]
    return " + ".join([*terms, size_text(index.offset)] if index.offset or not terms else terms)


def op_text(op: Op, target: str, dtype: torch.dtype, arguments: Sequence[str]) -> str:
    """The op's formula for `target`, applied to `arguments` of `dtype`."""
    return op.source(target, dtype).format(*arguments, all=", ".join(arguments))


def tables_that_may_be_empty(index: Index) -> list[int]:
    """The lengths of the tables that the index looks into, where those may have no element that is safe to read."""
    return [atom.size for atom in index.atoms() if isinstance(atom, Lookup) and not is_known_at_most(1, atom.size)]

"""Scalars and indices as Triton expressions.

A half-precision value is held in a float32, and is converted where it is loaded, stored or cast to.
"""

import math
from collections.abc import Hashable, Mapping, Sequence

import torch

from shardwright.ir import Index, Number, Op
from shardwright.ir.index import Atom, Digit, Variable
from shardwright.ops.elementwise import working


def type_text(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def from_memory(text: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{text} != 0"
    return text if working(dtype) == dtype else f"maths.convert({text}, tl.float32)"


def to_memory(text: str, dtype: torch.dtype) -> str:
    return text if working(dtype) == dtype else f"maths.convert({text}, {type_text(dtype)})"


def number_text(number: Number, dtype: torch.dtype, shape: Sequence[int] = ()) -> str:
    """Always with its type, since Triton would round a bare literal to float32."""
    if not dtype.is_floating_point:
        return f"tl.full({list(shape)}, {int(number)}, {type_text(dtype)})"
    size = abs(float(number))
    digits = repr(size) if math.isfinite(size) else f'float("{size}")'
    text = f"tl.full({list(shape)}, {digits}, {type_text(working(dtype))})"
    return f"maths.neg({text})" if math.copysign(1, number) < 0 else text


def index_text(index: Index, names: Mapping[Hashable, str], index_type: str) -> str:
    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Variable):
            return names[atom]
        if isinstance(atom, Digit):
            number = index_text(atom.of, names, index_type)
            text = (number if number.isidentifier() else f"({number})") + (f" // {atom.unit}" if atom.unit > 1 else "")
            return f"({text} % {atom.size})"
        return f"maths.within({names[atom.scalar]}, {atom.size}).to({index_type})"

    terms = [atom_text(atom) + (f" * {step}" if step != 1 else "") for atom, step in index.terms]
    return " + ".join([*terms, str(index.offset)] if index.offset or not terms else terms)


def formula_text(op: Op, arguments: Sequence[str], given: torch.dtype, result: torch.dtype) -> str:
    """`given` is the dtype of the last argument."""
    if given == torch.bool:  # Arithmetic on one bit would wrap, and make true plus true false.
        arguments, given = [f"{argument}.to(tl.int32)" for argument in arguments], torch.int32
    text = op.source("triton", given).format(*arguments, all=", ".join(arguments))
    if given == result:
        return text
    text = text if text.isidentifier() else f"({text})"
    if result == torch.bool:
        return f"{text} != 0"
    if given.is_floating_point and not result.is_floating_point and result.itemsize < 4:
        text = f"{text}.to(tl.int64)"  # As in PyTorch, which defines what happens out of range.
    return from_memory(to_memory(f"{text}.to({type_text(working(result))})", result), result)

"""Scalars and indices as C expressions.

A half-precision value is held in a `float`, and is converted where it is loaded, stored or cast to.
"""

import math
from collections.abc import Hashable, Mapping

import torch

from shardwright.fuse import Buffer, Scalar
from shardwright.ir import Index, Number
from shardwright.ir.index import Atom, Digit, Variable

_TYPES = {
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float32: "float",
    torch.float64: "double",
}
_HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def memory_type(dtype: torch.dtype) -> str:
    return _TYPES.get(dtype, "uint16_t")


def register_type(dtype: torch.dtype) -> str:
    """Truth values are as wide as floats, so that they fill the same number of lanes."""
    return "int32_t" if dtype == torch.bool else _TYPES.get(dtype, "float")


def from_memory(text: str, dtype: torch.dtype) -> str:
    return f"sw_from_{_HALVES[dtype]}({text})" if dtype in _HALVES else text


def to_memory(text: str, dtype: torch.dtype) -> str:
    return f"sw_to_{_HALVES[dtype]}({text})" if dtype in _HALVES else text


def number_text(number: Number, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return "(-9223372036854775807LL - 1)" if number == -(2**63) else f"(({register_type(dtype)}){int(number)}LL)"
    suffix = "" if dtype == torch.float64 else "f"
    if math.isnan(number):
        return f'__builtin_nan{suffix}("")'
    text = f"__builtin_inf{suffix}()" if math.isinf(number) else f"{abs(float(number))!r}{suffix}"
    return f"(-{text})" if math.copysign(1, number) < 0 else text


def index_text(index: Index, names: Mapping[Hashable, str]) -> str:
    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Variable):
            return atom.name
        if isinstance(atom, Digit):
            text = f"(uint64_t)({index_text(atom.of, names)})" + (f" / {atom.unit}" if atom.unit > 1 else "")
            return f"(int64_t)({text} % {atom.size})"
        return f"((uint64_t){names[atom.scalar]} < {atom.size} ? {names[atom.scalar]} : 0)"

    terms = [atom_text(atom) + (f" * {step}" if step != 1 else "") for atom, step in index.terms]
    return " + ".join([*terms, str(index.offset)] if index.offset or not terms else terms)


def element_text(buffer: Buffer, address: Index, names: Mapping[Hashable, str]) -> str:
    return f"{names[buffer]}[{index_text(address, names)}]"


def scalar_text(scalar: Scalar, names: Mapping[Hashable, str]) -> str:
    """`names` has the C names of buffers and of the scalars that this one needs."""
    if scalar.number is not None:
        return number_text(scalar.number, scalar.dtype)
    if scalar.index is not None:
        if scalar.buffer is None:
            return index_text(scalar.index, names)
        return from_memory(element_text(scalar.buffer, scalar.index, names), scalar.dtype)
    assert scalar.op is not None
    arguments, given = [names[argument] for argument in scalar.arguments], scalar.arguments[-1].dtype
    text = scalar.op.source("c", given).format(*arguments, all=", ".join(arguments))
    if scalar.dtype == torch.bool:
        return f"({text}) != 0"
    if given == scalar.dtype:
        return text
    if scalar.dtype in _HALVES:
        return from_memory(to_memory(f"(float)({text})", scalar.dtype), scalar.dtype)
    # PyTorch takes floats to small integers by way of int64, which defines what happens out of range.
    return f"(int64_t)({text})" if given.is_floating_point and scalar.dtype == torch.uint8 else text

"""Each elementwise primitive, cast and constant gives what PyTorch gives, on edge values of every dtype."""

import math
import re

import numpy as np
import pytest
import torch

from shardwright.fuse import Buffer, Kernel, LoopNest, Scalar, Store
from shardwright.ir import Index
from shardwright.ir.index import Variable
from shardwright.ir.program import NATIVE_DTYPES
from shardwright.ops import elementwise as e
from shardwright.ops.random import random_bits
from tests.backends.triton.rig import H100, compile_for, on_each_device, run

DTYPES = sorted(NATIVE_DTYPES, key=str)
PRIMITIVES = [op for op in vars(e).values() if isinstance(op, e.Elementwise)]
BITWISE = [e.bitwise_and, e.bitwise_or, e.bitwise_xor]
INTEGER_ONLY = [*BITWISE, e.quotient, e.shift_left, e.shift_right]
ANY_DTYPE = [e.add, e.mul, e.maximum, e.minimum, e.where, e.eq, e.ne, e.lt, e.le, e.gt, e.ge]
SETTINGS = {"rows": 128, "block": 1, "warps": 4}


def primitives_for(dtype):
    if dtype.is_floating_point:
        return [op for op in PRIMITIVES if op not in INTEGER_ONLY]
    if dtype == torch.bool:
        return ANY_DTYPE + BITWISE
    return [*ANY_DTYPE, *INTEGER_ONLY, e.sub, e.neg, e.absolute, *([random_bits] if dtype == torch.int64 else [])]


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0, info.tiny / 4, 1e-3, 0.3, 0.5, 1, 1.5, 2.5, 7.1, 40.2, info.max / 2**20, math.inf]
        return torch.tensor([*sizes, *(-float(size) for size in sizes), math.nan], dtype=dtype)
    info = torch.iinfo(dtype)
    values = [info.min, -65, -7, -2, -1, 0, 1, 2, 7, 8, 31, 32, 63, 64, 100, info.max // 3, info.max]
    return torch.tensor([value for value in values if value >= info.min], dtype=dtype)


class Table:
    """A kernel under construction that has a row for each element of its inputs, and a buffer for each formula."""

    def __init__(self, rows):
        self.row, self.inputs, self.stores = Variable("row", rows), {}, {}

    def load(self, tensor):
        buffer = Buffer(len(tensor), tensor.dtype)
        self.inputs[buffer] = tensor.contiguous()
        return Scalar(tensor.dtype, buffer=buffer, index=Index.of(self.row))

    def store(self, key, value):
        self.stores[key] = Store(Buffer(self.row.size, value.dtype), Index.of(self.row), value)

    def kernel(self):
        return Kernel(self.row, (LoopNest((), tuple(self.stores.values())),), (), ())

    def run(self, device):
        results = run(self.kernel(), self.inputs, device, SETTINGS)
        return {key: results[store.buffer] for key, store in self.stores.items()}


def operands_of(op, x, y, condition):
    binary = [*ANY_DTYPE, *INTEGER_ONLY, e.sub, e.div, e.fmod, e.atan2, e.power, random_bits]
    return (condition, x, y) if op == e.where else (x, y) if op in binary else (x,)


def table_of(ops, dtype):
    """The ops on every pair of edge values. Returns those too."""
    x, y = torch.cartesian_prod(edge_values(dtype), edge_values(dtype)).T
    tensors = x, y, torch.arange(len(x)) % 3 == 0
    table = Table(len(x))
    loads = [table.load(tensor) for tensor in tensors]
    for op in ops:
        table.store(op, Scalar(torch.bool if op.predicate else dtype, op, operands_of(op, *loads)))
    return table, tensors


def assert_identical(actual, expected, what):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{what}: {text}")


@on_each_device
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if e.opmath_dtype(dtype) == dtype], ids=str)
def test_each_primitive_matches_pytorch(dtype, device):
    table, (x, y, condition) = table_of(primitives_for(dtype), dtype)
    for op, actual in table.run(device).items():
        if op == e.quotient:  # The processor traps on the lowest integer over -1.
            expected = torch.where(y.long() == -1, -x, op.function(x, torch.where(y.long() == -1, 1, y)))
        elif op in (e.fmod, e.sqrt):  # PyTorch's vector code for these is not exact on every operand.
            with np.errstate(all="ignore"):
                expected = torch.from_numpy(getattr(np, op.name)(*operands_of(op, x.numpy(), y.numpy(), None)))
        else:
            expected = op.function(*operands_of(op, x, y, condition))
        if op.exact:
            assert_identical(actual, expected, op)
        else:
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text, op=op: f"{op}: {text}")
        if op == e.neg and dtype.is_floating_point:
            assert torch.equal(actual[x == 0].signbit(), expected[x == 0].signbit())


def table_of_casts(dtype):
    """From a float, only values that every integer type holds are cast to one, since the rest is undefined."""
    values = edge_values(dtype)
    if dtype.is_floating_point:  # Many values, so that some are ties in a half type.
        values = torch.cat([values, (torch.arange(4096) / 2048 + 1).to(dtype)])
    small = values.nan_to_num().clamp(0, 127) if dtype.is_floating_point else values
    table, expected = Table(len(values)), {}
    for target in DTYPES:
        given = values if target.is_floating_point or target == torch.bool else small
        table.store(target, Scalar(target, e.Cast(), (table.load(given),)))
        expected[target] = given.to(target)
    return table, expected


@on_each_device
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts_round_as_pytorch_does(dtype, device):
    table, expected = table_of_casts(dtype)
    for target, actual in table.run(device).items():
        assert_identical(actual, expected[target], target)


@on_each_device
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_constants_keep_every_bit(dtype, device):
    values, table = edge_values(dtype), Table(1)
    for position, number in enumerate(values.tolist()):
        table.store(position, Scalar(dtype, number=number))
    actual = torch.cat(list(table.run(device).values()))
    assert_identical(actual, values, dtype)
    assert torch.equal(actual[values == 0].signbit(), values[values == 0].signbit())


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64], ids=str)
def test_each_primitive_compiles_for_sm_90(dtype):
    table, _ = table_of(primitives_for(dtype), dtype)
    assert compile_for(H100, table.kernel(), SETTINGS).asm["cubin"]


def test_half_types_use_the_conversion_instructions():
    table, _ = table_of_casts(torch.bfloat16)
    ptx = compile_for(H100, table.kernel(), SETTINGS).asm["ptx"]
    assert "cvt.rn.f16.f32" in ptx


@pytest.mark.parametrize(("dtype", "suffix"), [(torch.float32, "f32"), (torch.float64, "f64")], ids=str)
def test_compiled_arithmetic_is_ieee_and_not_contracted(dtype, suffix):
    table = Table(128)
    x, y = table.load(torch.ones(128, dtype=dtype)), table.load(torch.ones(128, dtype=dtype))
    total = Scalar(dtype, e.add, (Scalar(dtype, e.mul, (x, y)), x))
    table.store("result", Scalar(dtype, e.floor, (Scalar(dtype, e.div, (total, Scalar(dtype, e.sqrt, (y,)))),)))
    ptx = compile_for(H100, table.kernel(), SETTINGS).asm["ptx"]
    # With an explicit rounding mode, the assembler may not contract either.
    arithmetic = set(re.findall(rf"^\s*((?:add|mul|fma|div|sqrt|rcp|cvt)\S*\.{suffix})\s", ptx, re.MULTILINE))
    assert arithmetic == {f"{name}.rn.{suffix}" for name in ("add", "mul", "div", "sqrt")} | {
        f"cvt.rmi.{suffix}.{suffix}"
    }

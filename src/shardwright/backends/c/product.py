"""Our own matrix product, which the tuner times against the library's."""

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from shardwright.backends.c.toolchain import KernelFunction, Toolchain
from shardwright.fuse import Call
from shardwright.ir import Op
from shardwright.ops.contractions import Matmul

_SOURCE = Path(__file__).with_name("product.h").read_text("utf-8")
_PRODUCTS_PER_THREAD = 1 << 20


@dataclass(frozen=True)
class Product(Op):
    """A route for `Matmul`. If `swapped`, it computes the transpose of the result, so the other operand is packed."""

    swapped: bool
    toolchain: Toolchain = field(compare=False)

    def __str__(self) -> str:
        return "product in C" + ", swapped" * self.swapped

    @functools.cached_property
    def _function(self) -> KernelFunction:
        return self.toolchain.build([_SOURCE])[0]

    def evaluate_into(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        left, right, result = *operands, results[0]
        if self.swapped:
            left, right, result = right.mT, left.mT, result.mT
        count, rows, columns, terms = math.prod(left.shape[:-2]), *result.shape[-2:], left.shape[-1]
        threads = max(1, min(torch.get_num_threads(), count * rows * columns * terms // _PRODUCTS_PER_THREAD))
        pieces = threads // math.gcd(threads, count) if count < 4 * threads else 1
        strides = [stride for matrix in (left, right, result) for stride in (0, *matrix.stride())[-3:]]
        table = (ctypes.c_void_p * 3)(left.data_ptr(), right.data_ptr(), result.data_ptr())
        self._function(table, (ctypes.c_int64 * 14)(count * pieces, pieces, rows, columns, terms, *strides), threads)


def product_routes(call: Call, toolchain: Toolchain) -> list[Op]:
    """Swapping pays only if it spares the packing of a large operand, or makes the result's rows contiguous."""
    result = call.results[0] if isinstance(call.node.op, Matmul) else None
    if result is None or result.buffer.dtype != torch.float32 or not call.operands[0].shape[-1]:
        return []
    swaps = 8 * result.shape[-2] <= min(result.shape[-1], call.operands[0].shape[-1]) or result.strides[-1] != 1
    return [Product(False, toolchain), *[Product(True, toolchain)] * swaps]

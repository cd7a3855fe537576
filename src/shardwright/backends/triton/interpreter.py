"""Runs a kernel on CPU tensors, in Triton's interpreter.

`TRITON_INTERPRET` is of no use here: it counts only if set before Triton is imported, which PyTorch may have done,
and then nothing in the process can be compiled. So a kernel is handed to the interpreter directly, with a copy of
`maths` in which PyTorch stands in for what the interpreter lacks (libdevice), gets wrong (bfloat16), or
does one element at a time (reductions with a combining function of our own).
"""

import contextlib
import dataclasses
import functools
import operator
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder
from triton.runtime.jit import JITFunction

from shardwright.backends.triton import maths

_DECORATED = JITFunction, InterpretedFunction
_INTERPRETER_LOCK = threading.Lock()
"""While it runs, the interpreter replaces the functions of `triton.language`."""


def interpreted(kernel: Any) -> Callable[..., None]:
    """`run(grid, *arguments)` for a function that is decorated with `triton.jit`."""
    names = kernel.fn.__globals__ | {"maths": _portable_maths(), "range": _range}
    names |= {name: _with_globals(x.fn, names) for name, x in names.items() if isinstance(x, _DECORATED)}
    function = InterpretedFunction(_with_globals(kernel.fn, names))

    def run(grid: tuple[int, ...], *arguments: object) -> None:
        with _INTERPRETER_LOCK, _without_overflow_checks(), np.errstate(all="ignore"):  # Masked lanes hold anything.
            function[grid](*arguments)

    return run


@contextlib.contextmanager
def _without_overflow_checks() -> Iterator[None]:
    """They take most of the interpreter's time, and report nothing outside its debug mode."""
    options = interpreter_builder.options
    interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
    try:
        yield
    finally:
        interpreter_builder.options = options


@functools.cache
def _portable_maths() -> types.ModuleType:
    module = types.ModuleType(maths.__name__)
    members = vars(module)
    for name, member in vars(maths).items():
        if isinstance(member, types.FunctionType) and member.__module__ == maths.libdevice.__name__:
            members[name] = functools.partial(_apply, getattr(torch, name))
        elif isinstance(member, _DECORATED):
            members[name] = _with_globals(member.fn, members)
        else:
            members[name] = member
    members["fmod"] = operator.mod  # The interpreter's is exact, where PyTorch's overflows.
    members["convert"] = _convert
    members["dot"] = _dot
    members["any_true"] = lambda x: _tile(_tensor(x).any().view(1), tl.int1, is_block=False)
    members["reduce_sum"] = lambda x, axis: _apply(lambda tile: tile.sum(axis, keepdim=True, dtype=tile.dtype), x)
    members["reduce_max"] = lambda x, axis: _apply(lambda tile: tile.amax(axis, keepdim=True), x)
    members["reduce_min"] = lambda x, axis: _apply(lambda tile: tile.amin(axis, keepdim=True), x)
    return module


def _range(*bounds: Any) -> range:
    """Triton 3.6 cannot turn its own scalars into integers under NumPy 2.4."""
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


def _with_globals(function: Any, names: dict[str, Any]) -> types.FunctionType:
    return types.FunctionType(function.__code__, names)


def _apply(function: Callable[..., torch.Tensor], *tiles: Any) -> Any:
    return _tile(function(*map(_tensor, tiles)), tiles[0].dtype, any(tile.shape for tile in tiles))


def _convert(x: Any, dtype: Any) -> Any:
    if tl.bfloat16 not in (dtype, x.dtype):
        return x.to(dtype)
    # The interpreter keeps a bfloat16 as its bits.
    tensor = (
        _tensor(x).bfloat16().view(torch.uint16) if dtype == tl.bfloat16 else _tensor(x).view(torch.bfloat16).float()
    )
    return _tile(tensor, dtype, bool(x.shape))


def _dot(x: Any, y: Any, total: Any, precision: str) -> Any:
    return _apply(torch.addmm, total, _convert(x, tl.float32), _convert(y, tl.float32))


def _tensor(tile: Any) -> torch.Tensor:
    return torch.from_numpy(tile.handle.data.copy())


def _tile(tensor: torch.Tensor, dtype: Any, is_block: bool) -> Any:
    return tl.tensor(
        TensorHandle(tensor.numpy(), dtype), tl.block_type(dtype, list(tensor.shape)) if is_block else dtype
    )

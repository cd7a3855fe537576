"""Lets the functions of `math` take host numbers without fixing their values, and test tensors for finiteness."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardwright.capture.host import Symbol, proxy, symbol_of
from shardwright.capture.patches import patched

_FORMULAS = ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "pow", "cos", "sin", "tanh")
_TESTS = ("isfinite", "isnan", "isinf")


@contextlib.contextmanager
def traceable_math() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _FORMULAS + _TESTS:
            stack.enter_context(patched(math, name, _traced))
        yield


def _traced(original: Callable[..., Any], *args: Any) -> Any:
    operands = [symbol_of(argument) for argument in args]
    symbol = next((operand for operand in operands if isinstance(operand, Symbol)), None)
    if symbol is not None and all(isinstance(operand, Symbol | int | float) for operand in operands):
        return proxy(symbol.tape.apply(original, *operands))
    if original.__name__ in _TESTS and len(args) == 1 and isinstance(args[0], torch.Tensor):
        return bool(getattr(torch, original.__name__)(args[0]))
    return original(*args)

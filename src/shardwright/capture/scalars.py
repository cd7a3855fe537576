"""Tensors of no dimensions that are known on the host, such as an optimizer's step counter.

Arithmetic on them goes on the tape and not into the program, so that Python may read them and branch on them.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from shardwright.capture.arguments import leaves
from shardwright.capture.host import Symbol, Tape, proxy
from shardwright.capture.inference import value_error
from shardwright.capture.memory import Memory, Storage
from shardwright.capture.variants import traits
from shardwright.ir import Number
from shardwright.ops.lowering import aten

_COPIES = {aten.clone, aten._to_copy, aten.copy, aten.fill, aten.zero}
_FACTORIES = {aten.scalar_tensor, aten.full, aten.zeros, aten.ones}


@dataclass(frozen=True)
class _HostCall:
    """An op on tensors of one element, as a function of numbers. PyTorch does the arithmetic, so it rounds alike."""

    op: Any
    dtypes: tuple[torch.dtype | None, ...]
    """For each argument, the dtype of the tensor that holds it, if one does."""
    options: tuple[tuple[str, Any], ...]
    result: torch.dtype

    def __call__(self, *numbers: Any) -> Number:
        return _evaluate(self, numbers, repr(numbers))


@functools.lru_cache(maxsize=16)
def _evaluate(call: _HostCall, numbers: tuple[Any, ...], _spelling: str) -> Number:
    """All of an optimizer's counters do the same sums. The spelling tells 1 from 1.0, and 0.0 from -0.0."""
    pairs = zip(numbers, call.dtypes, strict=True)
    args = [torch.tensor(number, dtype=dtype, device="cpu") if dtype else number for number, dtype in pairs]
    result: Number = call.op(*args, **dict(call.options)).to(call.result).item()
    return result


def on_host(tape: Tape, memory: Memory, op: Any, args: Any, kwargs: Any, result: Any) -> Symbol | Number | None:
    """The number that the call's result holds, if the host can work it out."""
    pure = traits(op).pure
    if not isinstance(result, torch.Tensor) or result.dim() or result.is_complex() or result.device.type != "cpu":
        return None
    if not (torch.Tag.pointwise in pure.tags or pure.overloadpacket in _COPIES | _FACTORIES) or traits(op).random:
        return None
    if pure._schema.is_mutable or any(isinstance(leaf, Symbol | torch.Tensor) for leaf in leaves(kwargs)):
        return None
    numbers: list[Any] = []
    for argument in args:
        if isinstance(argument, torch.Tensor):
            storage = memory.storage(argument)
            if storage is None or storage.host is None:
                return None
            numbers.append(storage.host)
        else:
            numbers.append(tuple(argument) if isinstance(argument, list) else argument)
    dtypes = tuple(x.dtype if isinstance(x, torch.Tensor) else None for x in args)
    with _disable_current_modes():
        return tape.apply(_HostCall(pure, dtypes, tuple(kwargs.items()), result.dtype), *numbers)


def item(storage: Storage | None) -> Any:
    """What `Tensor.item` gives during capture."""
    if storage is None or storage.host is None:
        raise value_error()
    return proxy(storage.host)

"""The table of lowerings, which turn PyTorch's ATen ops into formulas over our primitives.

A lowering is called as its ATen op is, with `Value`s for tensors, after one more argument: the `Type` that PyTorch
gives the result, or a tuple of them. It may compute in a wider dtype, since the caller casts what it returns. It
returns `NotImplemented` for a case that it leaves to PyTorch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from shardwright.errors import Error
from shardwright.ir import Number, Value

aten = torch.ops.aten

Operand = Value | Number
F = TypeVar("F", bound=Callable[..., Any])

_lowerings: dict[Any, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Updating:
    """What a lowering returns if its op also overwrites arguments, which `updates` gives by position."""

    results: Sequence[Value | None]
    updates: Mapping[int, Value]


def lowers(*ops: Any) -> Callable[[F], F]:
    """Registers a lowering for single overloads, or for all the overloads of an op."""

    def register(lowering: F) -> F:
        _lowerings.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def lowering_for(op: Any) -> Callable[..., Any] | None:
    return _lowerings.get(op) or _lowerings.get(op.overloadpacket)


def lowered_ops() -> list[Any]:
    return list(_lowerings)


def refuse_gradient(op: str, what: str) -> None:
    """For the backward pass of an op of ours. Left alone, autograd would only warn, and take its gradient for zero."""

    def refuse(*_: Any) -> None:
        raise Error(f"The second derivative of {what} cannot be captured. Write it out as products and activations.")

    torch.library.register_autograd(op, refuse)

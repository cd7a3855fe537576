"""The table of lowerings, which turn PyTorch's ATen ops into formulas over our primitives.

A lowering is called as its ATen op is, with `Value`s for tensors, after one more argument: the `Type` that PyTorch
gives the result, or a tuple of them. It may compute in a wider dtype, since the caller casts what it returns. It
returns `FALLBACK` for a case that it leaves to PyTorch.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeVar

import torch

from shardwright.errors import Error
from shardwright.ir import Number, Value

aten = torch.ops.aten


class Fallback(enum.Enum):
    """What a lowering returns to have capture decompose the op, or call PyTorch's own kernel."""

    FALLBACK = enum.auto()


FALLBACK: Final = Fallback.FALLBACK

Operand = Value | Number
Lowered = Value | Fallback
LoweredTuple = Sequence[Value | None] | Fallback
"""A result is None where PyTorch's is, as for a gradient that was not asked for."""
F = TypeVar("F", bound=Callable[..., Any])

_lowerings: dict[Any, Callable[..., Any]] = {}


@dataclass(frozen=True)
class WithMutations:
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


def define_differentiable_op(
    name: str,
    schemas: tuple[str, str],
    fakes: tuple[Callable[..., object], Callable[..., object]],
    setup_context: Callable[..., None],
    backward: Callable[..., object],
    description: str,
) -> None:
    """Defines `torch.ops.shardwright.NAME` and `NAME_backward`, which have no kernels and exist only to be captured."""
    forward_op, backward_op = f"shardwright::{name}", f"shardwright::{name}_backward"
    for op, schema, fake in zip((forward_op, backward_op), schemas, fakes, strict=True):
        torch.library.define(op, schema)
        torch.library.register_fake(op, fake)

    def refuse(*_: object) -> None:
        """Without this, autograd would only warn, and take the second derivative for zero."""
        advice = "Write it out as products and activations."
        raise Error(f"The second derivative of {description} cannot be captured. {advice}")

    torch.library.register_autograd(forward_op, backward, setup_context=setup_context)
    torch.library.register_autograd(backward_op, refuse)

"""Python numbers that are computed from a count, such as `1 / len(x[mask])`.

The tape runs before the program has found any count. So this arithmetic goes into the program, in 64 bits.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwright.capture.dynamic.counts import count_error
from shardwright.capture.dynamic.host_scalars import Symbol, Tape, hint_of, second_operand
from shardwright.ir import Value
from shardwright.ops import elementwise as e
from shardwright.ops.views import Reshape

_FORMULAS: dict[Callable[..., Any], Callable[..., Value]] = {
    **{getattr(operator, name): getattr(e, name) for name in ("add", "sub", "mul", "neg")},
    **{getattr(math, name): getattr(e, name) for name in ("sqrt", "exp", "expm1", "log1p", "log2", "log10", "tanh")},
    **dict.fromkeys((float, operator.pos), lambda x: x),
    **dict.fromkeys((abs, operator.abs), e.absolute),
    operator.truediv: e.div,
    math.log: lambda x, base=None: e.log(x) if base is None else e.div(e.log(x), e.log(base)),
    min: e.minimum,
    max: e.maximum,
    second_operand: lambda _, x: x,
}
_OF_FLOATS = _FORMULAS | dict.fromkeys((operator.pow, math.pow), e.power)


class DeviceScalar(Symbol):
    def __init__(self, tape: Tape, value: Value, hint: object, value_of: Callable[[Symbol], Value]) -> None:
        """`value_of` gives any other symbol as a value."""
        self.tape, self.hint, self._value_of = tape, hint, value_of
        self.value = Reshape()(value.type, value)
        self.value.weak = True

    @property
    def depends_on_values(self) -> bool:
        return True

    def guarded(self) -> Any:
        raise count_error()

    def fold(self, function: Callable[..., Any], operands: Sequence[Any]) -> Symbol:
        return computed(self.tape, function, operands, self._value_of)


def computed(
    tape: Tape, function: Callable[..., Any], operands: Sequence[Any], value_of: Callable[[Symbol], Value]
) -> DeviceScalar:
    try:
        hint = function(*map(hint_of, operands))
    except (ArithmeticError, ValueError):  # The counts' hints are only guesses.
        hint = math.nan
    dtype, formulas = (torch.float64, _OF_FLOATS) if type(hint) is float else (torch.int64, _FORMULAS)
    if function not in formulas or type(hint) not in (int, float):
        raise count_error()
    values = [e.cast(value_of(x) if isinstance(x, Symbol) else x, dtype) for x in operands]
    return DeviceScalar(tape, formulas[function](*values), hint, value_of)

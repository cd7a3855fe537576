"""The elementwise primitives. Each line of the table holds all that is known of one.

Operands share one dtype, and arithmetic is never done in a half type: lowerings cast to float32 and back.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardwright.ir import Body, Index, Kind, Node, Op, Signature, Type, Value, literal
from shardwright.ir.sizes import SymbolicSize
from shardwright.ops.lowering import Operand
from shardwright.ops.views import align, aligned_signature, broadcast, unbroadcast

COSTLY = 8
"""The cost, in simple instructions, from which a formula is not worth computing twice."""


@dataclass(frozen=True)
class Elementwise(Op):
    kind = Kind.ELEMENT
    label: str
    function: Callable[..., torch.Tensor] = field(compare=False)
    c: str = field(compare=False, default="")
    """The C formula. By default, the function of this name in the prelude."""
    c_integer: str = field(compare=False, default="")
    triton: str = field(compare=False, default="")
    """The Triton formula. By default, the function of this name in `backends.triton.maths`."""
    cost: int = field(compare=False, default=1)
    reproducible: bool = field(compare=False, default=True)
    """Whether every back end and machine gives the same bits."""
    predicate: bool = field(compare=False, default=False)
    conditional: bool = field(compare=False, default=False)
    """Whether the first operand is a boolean, whatever the dtype of the others."""
    linear: tuple[set[int], ...] = field(compare=False, default=())
    right_identity: float | None = field(compare=False, default=None)
    """A second operand that leaves the first unchanged."""

    @property
    def name(self) -> str:
        return self.label

    def __str__(self) -> str:
        return self.label

    @property
    def exact(self) -> bool:
        return self.reproducible

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        if len({operand.dtype for operand in operands[self.conditional :]}) > 1:
            raise ValueError("the operands differ in dtype")
        return aligned_signature(operands, results[0], self.linear if results[0].dtype != torch.bool else ())

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        return self.function(*operands).expand(types[0].shape)

    def flops(self, node: Node) -> float:
        return self.cost * node.result.type.numel

    def source(self, target: str, dtype: torch.dtype) -> str:
        if target == "triton":
            return self.triton or f"maths.{self.label}({{all}})"
        if self.c_integer and not dtype.is_floating_point:
            return self.c_integer
        return self.c or f"sw_{self.label}_{'f64' if dtype == torch.float64 else 'f32'}({{all}})"

    def simplify(self, operands: Sequence[Value], types: Sequence[Type]) -> Value | None:
        if self.right_identity is not None and operands[1].number == self.right_identity:
            return operands[0]
        if self.exact and all(operand.number is not None for operand in operands):
            constants = [torch.tensor(operand.number, dtype=operand.dtype, device="cpu") for operand in operands]
            return literal(self.function(*constants).item(), types[0].dtype)
        sources = [unbroadcast(operand) for operand in operands]
        return None if sources == list(operands) else broadcast(self(*sources), types[0].shape)

    def __call__(self, *operands: Operand) -> Value:  # type: ignore[override]
        """Broadcasts the operands. Numbers take the dtype of the last value."""
        dtype = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
        values = [operand if isinstance(operand, Value) else cast(operand, dtype) for operand in operands]
        rank = max(value.rank for value in values)
        values = [align(value, rank) for value in values]
        sizes = zip(*(value.shape for value in values if value.rank), strict=True)
        shape = tuple(next((size for size in dim if size != 1), 1) for dim in sizes)
        return Node(self, values, [Type(shape, torch.bool if self.predicate else dtype)]).result


@dataclass(frozen=True)
class Cast(Op):
    kind = Kind.ELEMENT
    exact = True

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return aligned_signature(operands, results[0])

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        return operands[0].to(types[0].dtype)

    def source(self, target: str, dtype: torch.dtype) -> str:
        return "{0}"  # Back ends convert every formula to the type of its result.

    def simplify(self, operands: Sequence[Value], types: Sequence[Type]) -> Value | None:
        source = unbroadcast(operands[0])
        return None if source is operands[0] else broadcast(cast(source, types[0].dtype), types[0].shape)


@dataclass(frozen=True)
class SizeOf(Op):
    """A symbolic size, as a number to compute with."""

    kind = Kind.ELEMENT
    exact = True
    size: int

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        return Signature.opaque(operands, results)

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> torch.Tensor:
        return torch.full((), self.size, device=device)

    def element(self, node: Node, index: Sequence[Index], body: Body) -> Hashable:
        return body.position(Index((), self.size))


def cast(x: Operand, dtype: torch.dtype) -> Value:
    if isinstance(x, SymbolicSize):
        x = SizeOf(x)(Type((), torch.int64))
    if not isinstance(x, Value):
        return literal(x, dtype)
    if x.number is not None and not dtype.is_complex:
        return literal(x.number, dtype)
    return x if x.dtype == dtype else Cast()(Type(x.shape, dtype), x)


def opmath_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch does arithmetic on `dtype`, which it calls the opmath type."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def opmath_type(type_: Type) -> Type:
    return Type(type_.shape, opmath_dtype(type_.dtype))


def widen(x: Value) -> Value:
    return cast(x, opmath_dtype(x.dtype))


def _function(name: str, cost: int = 12) -> Elementwise:
    return Elementwise(name, getattr(torch, name), cost=cost, reproducible=False)


def _operator(name: str, function: Callable[..., torch.Tensor], symbol: str, **traits: Any) -> Elementwise:
    """An op that every target writes between its two operands."""
    formula = f"{{0}} {symbol} {{1}}"
    return Elementwise(name, function, formula, triton=formula, **traits)


def _comparison(name: str, symbol: str) -> Elementwise:
    return _operator(name, getattr(torch, name), symbol, predicate=True)


def _exact_sqrt(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's own is not correctly rounded on a CPU, so replicas on different back ends would drift apart."""
    if not x.is_cpu:
        return torch.sqrt(x)
    with np.errstate(invalid="ignore"):
        # A copy, since memory that NumPy has seen can never be resized, and an arena has to grow.
        return torch.as_tensor(np.sqrt(x.detach().clone().numpy()))


def _trunc_divide(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.div(x, torch.where(y == 0, 1, y), rounding_mode="trunc")


add = _operator("add", torch.add, "+", linear=({0, 1},))
sub = _operator("sub", torch.sub, "-", linear=({0, 1},))
mul = _operator("mul", torch.mul, "*", linear=({0}, {1}), right_identity=1)
div = Elementwise("div", torch.div, "{0} / {1}", cost=3, linear=({0},), right_identity=1)
neg = Elementwise("neg", torch.neg, "-{0}", linear=({0},))
absolute = Elementwise("abs", torch.abs, c_integer="{0} < 0 ? -{0} : {0}")
maximum = Elementwise("maximum", torch.maximum, c_integer="{0} > {1} ? {0} : {1}")
minimum = Elementwise("minimum", torch.minimum, c_integer="{0} < {1} ? {0} : {1}")
where = Elementwise(
    "where", torch.where, "{0} ? {1} : {2}", triton="tl.where({0} != 0, {1}, {2})", conditional=True, linear=({1, 2},)
)
sqrt = Elementwise("sqrt", _exact_sqrt, cost=4)
floor, ceil, trunc, nearest = (Elementwise(name, getattr(torch, name)) for name in ("floor", "ceil", "trunc", "round"))
fmod = Elementwise("fmod", torch.fmod, cost=20)
# The guards keep the processor from trapping. A zero divisor has been refused before this runs.
quotient = Elementwise("quotient", _trunc_divide, "{1} == 0 ? {0} : {1} + 1 == 0 ? -{0} : {0} / {1}", cost=20)
bitwise_and = _operator("and", torch.bitwise_and, "&")
bitwise_or = _operator("or", torch.bitwise_or, "|")
bitwise_xor = _operator("xor", torch.bitwise_xor, "^")
shift_left = Elementwise("shift_left", torch.bitwise_left_shift, "(uint64_t){1} < 64 ? (uint64_t){0} << {1} : 0")
shift_right = Elementwise(
    "shift_right", torch.bitwise_right_shift, "(int64_t){0} >> ((uint64_t){1} < 64 ? (int64_t){1} : 63)"
)
eq, ne, lt, le, gt, ge = map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"), ("==", "!=", "<", "<=", ">", ">="))
exp, exp2, expm1, log, log2, log10, log1p = map(_function, ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"))
sin, cos, tan, asin, acos, atan, atan2 = map(_function, ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_function, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
sigmoid, erf, erfc, lgamma, power = map(_function, ("sigmoid", "erf", "erfc", "lgamma", "pow"))

COMBINE = {"sum": add, "max": maximum, "min": minimum}
"""The op that joins two partial results of each reduction."""


def identity(reduction: str, dtype: torch.dtype) -> float:
    """The identity element of a reduction."""
    if reduction == "sum":
        return 0
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return math.inf if reduction == "min" else -math.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min


def square(x: Value) -> Value:
    return mul(x, x)


def rsqrt(x: Value) -> Value:
    return div(1, sqrt(x))


def isnan(x: Value) -> Value:
    return ne(x, x)

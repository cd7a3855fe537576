"""The ops that an export may name, and the primitive that stands for each today.

The names, the attributes and the meanings are the format's, and hold for ever. They are spelled out here, and never
derived from the primitives, so that a primitive can change: its row then has to translate, in both directions.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardwright.errors import Error
from shardwright.export import library
from shardwright.export.values import look_up, read_plain, require, write_plain
from shardwright.ir import Kind, Node, Op, Type, Value
from shardwright.ops import (
    attention,
    checks,
    contractions,
    convolutions,
    creation,
    indexing,
    random,
    recurrent,
    reductions,
    views,
)
from shardwright.ops import elementwise as e
from shardwright.ops.custom import Custom
from shardwright.ops.library import Aten

Attribute = Callable[[Any], bool]
"""Tells whether a value is fit for the attribute."""


def _signed(value: Any) -> bool:
    return type(value) is int and -(1 << 63) <= value < 1 << 63


def _count(value: Any) -> bool:
    return _signed(value) and value >= 0


def _counts(value: Any) -> bool:
    return type(value) is tuple and all(map(_count, value))


def _flag(value: Any) -> bool:
    return type(value) is bool


def _real(value: Any) -> bool:
    return type(value) is float or _signed(value)


def _one_of(*names: str) -> Attribute:
    return lambda value: value in names


_GEOMETRY = {"stride": _counts, "padding": _counts, "dilation": _counts}
_STRIDES = {"strides": _counts, "offset": _count}
_ATTENTION = {"causal": _flag, "scale": _real, "dropout": lambda p: _real(p) and 0 <= p <= 1, "masked": _flag}
_RECURRENCE = {"cell": _one_of("lstm", "gru", "rnn_tanh", "rnn_relu"), "biased": _flag, "bidirectional": _flag}
_RANGE = {"low": _signed, "high": _signed, "ignored": lambda value: value is None or _signed(value)}

STRUCTURED: Mapping[str, tuple[type[Op], Mapping[str, Attribute]]] = {
    "reshape": (views.Reshape, {}),
    "permute": (views.Permute, {"order": _counts}),
    "broadcast": (views.Broadcast, {}),
    "slice": (views.Slice, {"dim": _count, "start": _count, "step": _count}),
    "concatenate": (views.Concatenate, {"dim": _count}),
    "strided": (views.Strided, _STRIDES),
    "strided_write": (views.StridedWrite, _STRIDES),
    "iota": (creation.Iota, {}),
    "cast": (e.Cast, {}),
    "reduce": (reductions.Reduce, {"reduction": _one_of("sum", "max", "min"), "dims": _counts}),
    "gather": (indexing.Gather, {"dim": _count}),
    "scatter_sum": (indexing.ScatterSum, {"dim": _count}),
    "check_indices": (checks.CheckIndices, _RANGE),
    "check_true": (checks.CheckTrue, {"message": lambda value: type(value) is str}),
    "matmul": (contractions.Matmul, {}),
    "grouped_matmul": (contractions.GroupedMatmul, {}),
    "grouped_outer": (contractions.GroupedOuter, {}),
    "convolution": (convolutions.Convolution, _GEOMETRY),
    "convolution_image_gradient": (convolutions.ConvolutionImageGradient, _GEOMETRY),
    "convolution_weight_gradient": (convolutions.ConvolutionWeightGradient, _GEOMETRY),
    "attention": (attention.Attention, _ATTENTION),
    "attention_gradient": (attention.AttentionGradient, {**_ATTENTION, "learned": _flag}),
    "recurrence": (recurrent.Recurrence, _RECURRENCE),
    "recurrence_gradient": (recurrent.RecurrenceGradient, _RECURRENCE),
}

ELEMENTWISE: Mapping[str, Op] = {
    "add": e.add,
    "sub": e.sub,
    "mul": e.mul,
    "div": e.div,
    "neg": e.neg,
    "abs": e.absolute,
    "pow": e.power,
    "maximum": e.maximum,
    "minimum": e.minimum,
    "where": e.where,
    "fmod": e.fmod,
    "quotient": e.quotient,
    "floor": e.floor,
    "ceil": e.ceil,
    "trunc": e.trunc,
    "round": e.nearest,
    "sqrt": e.sqrt,
    "and": e.bitwise_and,
    "or": e.bitwise_or,
    "xor": e.bitwise_xor,
    "shift_left": e.shift_left,
    "shift_right": e.shift_right,
    "random_bits": random.random_bits,
    "eq": e.eq,
    "ne": e.ne,
    "lt": e.lt,
    "le": e.le,
    "gt": e.gt,
    "ge": e.ge,
    "exp": e.exp,
    "exp2": e.exp2,
    "expm1": e.expm1,
    "log": e.log,
    "log2": e.log2,
    "log10": e.log10,
    "log1p": e.log1p,
    "sigmoid": e.sigmoid,
    "erf": e.erf,
    "erfc": e.erfc,
    "lgamma": e.lgamma,
    "sin": e.sin,
    "cos": e.cos,
    "tan": e.tan,
    "asin": e.asin,
    "acos": e.acos,
    "atan": e.atan,
    "atan2": e.atan2,
    "sinh": e.sinh,
    "cosh": e.cosh,
    "tanh": e.tanh,
    "asinh": e.asinh,
    "acosh": e.acosh,
    "atanh": e.atanh,
}

_NAMES: Mapping[Any, str] = {op: name for name, op in ELEMENTWISE.items()} | {
    primitive: name for name, (primitive, _) in STRUCTURED.items()
}


def write_op(op: Op) -> tuple[str, dict[str, Any]]:
    if op in _NAMES:
        return _NAMES[op], {}
    if isinstance(op, Aten) and op.overload.namespace == "aten":
        library.overload_named(op.name)
        return op.name, library.write_call(op)
    require(not isinstance(op, Aten | Custom), f"{op.name} is a custom op, and an export holds no code")
    branches = isinstance(op, checks.Check) and type(op) not in _NAMES
    require(not branches, "this branches on a tensor's value, and an export holds one side. Use torch.where")
    require(type(op) in _NAMES, f"{op} has no stored form")
    name = _NAMES[type(op)]
    values = {key: getattr(op, key) for key in STRUCTURED[name][1]}
    require(type(op)(**values) == op, f"{op} has no stored form")
    return name, {key: list(x) if isinstance(x, tuple) else write_plain(x) for key, x in values.items()}


def read_node(name: str, stored: Mapping[str, Any], operands: Sequence[Value], types: Sequence[Type]) -> Node:
    if name.startswith("aten."):
        op: Op = library.read_call(name, stored, len(operands), len(types))
    else:
        row: Any = (None, {}) if name in ELEMENTWISE else look_up(STRUCTURED, name, "a known op")
        primitive, attributes = row
        require(stored.keys() == attributes.keys(), f"{name} has the attributes {', '.join(attributes) or '(none)'}")
        values = {key: tuple(x) if isinstance(x, list) else read_plain(x) for key, x in stored.items()}
        for key, value in values.items():
            require(attributes[key](value), f"{key} cannot be {value!r:.80}")
        op = primitive(**values) if primitive else ELEMENTWISE[name]
    _check_types(op, tuple(operand.type for operand in operands), tuple(types))
    return Node(op, operands, types)


@functools.lru_cache(maxsize=1 << 12)
def _check_types(op: Op, operands: tuple[Type, ...], results: tuple[Type, ...]) -> None:
    """Generated kernels trust the types. So wherever PyTorch will not check them at run time, it does so here."""
    op.signature(operands, results)
    if op.passes_through:
        require(len(operands) == 1 and operands == results, "a check has to give its one operand")
    elif op.kind is not Kind.LIBRARY or isinstance(op, contractions.Matmul):
        meta = torch.device("meta")
        with torch.autocast("cpu", enabled=False):
            made = op.evaluate([torch.empty(x.shape, dtype=x.dtype, device=meta) for x in operands], results, meta)
        assert isinstance(made, torch.Tensor)
        type_ = Type(tuple(made.shape), made.dtype)
        if (type_,) != results:
            raise Error(f"it gives {type_}, and not {', '.join(map(str, results))}")
        require(all(x.numel for x in operands) or not type_.numel or op.kind is Kind.CONCATENATION, "it reads nothing")

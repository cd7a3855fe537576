"""Fake tensor propagation: an op's result shapes, dtypes and strides, or an error that says why they are unknown."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch

from shardwright.capture.dispatch.schemas import leaves, map_leaves, tensors_in
from shardwright.capture.dynamic.host_scalars import hint_of
from shardwright.capture.introspection.callers import user_line, value_error
from shardwright.capture.introspection.tensors import is_strided
from shardwright.errors import Error
from shardwright.ops.contractions import fake_grouped_mm
from shardwright.torch_internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    OpOverload,
    UnsupportedOperatorException,
    disable_dispatch_modes,
    no_dispatch,
)

_FAKE_KERNELS: dict[OpOverload, Callable[..., Any]] = {torch.ops.aten._grouped_mm.default: fake_grouped_mm}
"""In place of those of PyTorch's that refuse what the real op accepts."""
_RELIABLE_STRIDES = (
    "convolution",
    "_unsafe_view",
    "empty",
    "new_",
    "zeros",
    "ones",
    "full",
    "clone",
    "embedding_dense",
)
_UNRELIABLE_STRIDES = ("copysign", "div", "floor_divide", "pow", "native_dropout_backward")
"""The elementwise ops whose fake kernels do not always give the strides that the real ones do."""
_MOST_BYTES_TRIED = 64 << 20
_strides: dict[Hashable, list[tuple[torch.Size, tuple[int, ...]]]] = {}
_CACHE_SIZE = 1 << 14
_layouts: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device] | None] = {}
"""For calls that repeat, as they do in every layer: the layout of the result, or None if it is the first argument."""


def run_fake(op: OpOverload, args: Any, kwargs: Any) -> Any:
    tensors = tensors_in([args, kwargs])
    if not (tensors and _is_plain(op)) or any(x.is_conj() or x.is_neg() for x in tensors):
        return _run(op, args, kwargs)
    key = (op, torch.get_default_dtype(), *map(_described, args), *kwargs, *map(_described, kwargs.values()))
    if key not in _layouts:
        result = _run(op, args, kwargs)
        if len(_layouts) == _CACHE_SIZE:
            _layouts.clear()
        _layouts[key] = None if result is args[0] else (result.shape, result.stride(), result.dtype, result.device)
        return result
    layout = _layouts[key]
    if layout is None:
        return args[0]
    with no_dispatch():
        empty = torch.empty_strided(layout[0], layout[1], dtype=layout[2], device="meta")
        return FakeTensor(cast(FakeTensor, tensors[0]).fake_mode, empty, layout[3])


@functools.cache
def _is_plain(op: OpOverload) -> bool:
    """Whether the op returns one new tensor or overwrites its first argument, and its operands' layouts decide the
    result's.
    """
    schema = op._schema
    single = len(schema.returns) == 1 and str(schema.returns[0].type) == "Tensor"
    regular = torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "_to_copy", "sum")
    return bool(op.namespace == "aten" and single and regular and not op.is_view) and not any(
        a.is_out for a in schema.arguments
    )


def _described(argument: object) -> Hashable:
    if isinstance(argument, FakeTensor):
        return argument.shape, argument.stride(), argument.dtype, argument.fake_device
    return tuple(map(_described, argument)) if isinstance(argument, list) else repr(hint_of(argument))


def _run(op: OpOverload, args: object, kwargs: object) -> Any:
    try:
        result = _FAKE_KERNELS.get(op, op)(*map_leaves(hint_of, args), **map_leaves(hint_of, kwargs))
    except DataDependentOutputException:
        raise value_error() from None
    except DynamicOutputShapeException:
        raise Error(
            f"{user_line()}: the shape that {op} gives depends on a tensor's values, which are not known while "
            "the step is captured. Keep the shape fixed, for example with torch.where and a mask."
        ) from None
    except UnsupportedOperatorException:
        raise Error(
            f"{user_line()}: {op} cannot be captured, since it has no fake kernel. "
            "Give it one with torch.library.register_fake."
        ) from None
    for tensor in tensors_in(result):
        require_dense(tensor)
    result = _with_eager_strides(op, args, kwargs, result)
    # A number from PyTorch's own fake kernels tells of shapes. One from a user's is a placeholder for the real answer.
    if op.namespace != "aten" and any(x is not None and not isinstance(x, torch.Tensor) for x in leaves(result)):
        raise value_error()
    return result


def _with_eager_strides(op: OpOverload, args: Any, kwargs: Any, result: Any) -> Any:
    """PyTorch's fake kernels give eager's strides for contiguous operands. For others, this asks the real op."""
    tensors, results = tensors_in([args, kwargs]), tensors_in(result)
    if not _may_differ_in_strides(op) or all(x.is_contiguous() for x in tensors) or not all(x.is_cpu for x in tensors):
        return result
    if sum(x.untyped_storage().nbytes() for x in (*tensors, *results)) > _MOST_BYTES_TRIED:
        return result
    key = (op, "strides", *map(_described, args), *kwargs, *map(_described, kwargs.values()))
    if key not in _strides:
        if len(_strides) == _CACHE_SIZE:
            _strides.clear()
        _strides[key] = _try_on_zeros(op, args, kwargs)
    layouts = iter(_strides[key])

    def laid_out(fake: Any) -> Any:
        shape, strides = next(layouts, (None, None)) if isinstance(fake, torch.Tensor) else (None, None)
        if strides is None or shape != fake.shape or strides == fake.stride():
            return fake
        return fake.new_empty_strided(shape, strides)

    return type(result)(map(laid_out, result)) if type(result) in (tuple, list) else laid_out(result)


def _try_on_zeros(op: OpOverload, args: object, kwargs: object) -> list[tuple[torch.Size, tuple[int, ...]]]:
    def zeros(x: object) -> Any:
        if not isinstance(x, torch.Tensor):
            return hint_of(x)
        memory = torch.zeros(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device="cpu")
        return memory.as_strided(x.shape, x.stride())

    with disable_dispatch_modes(), warnings.catch_warnings(action="ignore"):
        try:
            return [
                (x.shape, x.stride()) for x in tensors_in(op(*map_leaves(zeros, args), **map_leaves(zeros, kwargs)))
            ]
        except (RuntimeError, IndexError):  # Zeros may be a singular matrix, or a divisor.
            return []


@functools.cache
def _may_differ_in_strides(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or op.is_view or op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    return not name.startswith(_RELIABLE_STRIDES) and (not _is_plain(op) or name in _UNRELIABLE_STRIDES)


def require_dense(tensor: torch.Tensor) -> None:
    if not is_strided(tensor):
        raise Error(
            f"{user_line()}: only dense tensors can be captured, not sparse, nested or quantized ones. "
            "If this is an embedding's gradient, pass sparse=False."
        )

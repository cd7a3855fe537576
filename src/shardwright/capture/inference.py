"""Runs an op on fake tensors, for its results' shapes, dtypes and strides, and says why if that cannot be done."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)

from shardwright.capture.arguments import leaves, map_leaves, tensors_in
from shardwright.capture.host import hint_of
from shardwright.capture.origins import user_line
from shardwright.errors import Error


def infer(op: Any, args: Any, kwargs: Any) -> Any:
    try:
        result = op(*map_leaves(hint_of, args), **map_leaves(hint_of, kwargs))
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
    # A number from PyTorch's own fake kernels tells of shapes. One from a user's is a stand-in for the real answer.
    if op.namespace != "aten" and any(x is not None and not isinstance(x, torch.Tensor) for x in leaves(result)):
        raise value_error()
    return result


def require_dense(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Error(
            f"{user_line()}: only dense tensors can be captured, not sparse, nested or quantized ones. "
            "If this is an embedding's gradient, pass sparse=False."
        )


def value_error() -> Error:
    return Error(
        f"{user_line()}: this reads a tensor's value in Python (a branch on it, item(), float() or tolist()), but "
        "values are not known while the step is captured. Choose with torch.where, or return the value and use it "
        "outside the compiled function."
    )

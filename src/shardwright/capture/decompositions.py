"""Rewritings of PyTorch ops into others, which are then recorded in their place and can be split and fused."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions

from shardwright.ops.lowering import aten

_CPU = torch._C.DispatchKey.CPU
_DECOMPOSED = """
    aminmax binary_cross_entropy_backward binary_cross_entropy_with_logits elu_backward
    eye glu glu_backward hardshrink hardsigmoid hardswish hardswish_backward hardtanh_backward
    huber_loss huber_loss_backward leaky_relu_backward log_sigmoid_backward log_sigmoid_forward logsumexp mish
    mish_backward mse_loss mse_loss_backward nan_to_num nansum native_dropout_backward roll smooth_l1_loss
    smooth_l1_loss_backward softplus softplus_backward threshold xlogy celu softshrink frac isposinf isneginf
    pixel_shuffle pixel_unshuffle _prelu_kernel _prelu_kernel_backward _fused_rms_norm_backward _weight_norm_interface
    _unsafe_index _unsafe_index_put alias_copy expand_copy t_copy transpose_copy squeeze_copy unsqueeze_copy
""".split()  # noqa: SIM905


def _as_strided_copy(x: torch.Tensor, *geometry: Any) -> torch.Tensor:
    return x.as_strided(*geometry).clone(memory_format=torch.contiguous_format)


def _as_strided_scatter(x: torch.Tensor, source: torch.Tensor, *geometry: Any) -> torch.Tensor:
    memory = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0).clone()
    result = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    result.as_strided(*geometry).copy_(source)
    return result


def _weight_norm_backward(
    gradient: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int
) -> Any:
    direction = v / norms
    for_g = (gradient * direction).sum_to_size(norms.shape)
    return ((gradient - direction * for_g) * (g / norms)).to(v.dtype), for_g.to(g.dtype)


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    core = core_aten_decompositions()
    table = {op: core[op] for op in core if op.namespace == "aten" and op.overloadpacket.__name__ in _DECOMPOSED}
    return table | {
        aten._weight_norm_interface_backward.default: _weight_norm_backward,
        # These two read eager's strides, which a compiled function's own tensors need not have.
        aten.as_strided_copy.default: _as_strided_copy,
        aten.as_strided_scatter.default: _as_strided_scatter,
    }


def decomposition_for(op: Any) -> Callable[..., Any] | None:
    """The rewriting of a pure op, if it has one.

    Autograd takes composite ops apart, but not those that another rewriting calls, nor any in inference mode.
    """
    composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return _table().get(op) or (op.decompose if composite and not op.has_kernel_for_dispatch_key(_CPU) else None)


def _add_product(name: str) -> Callable[..., Any]:
    def add_product(x: torch.Tensor, y: torch.Tensor, z: torch.Tensor, value: Any = 1) -> Any:
        method = getattr(x, name)
        return method(y * value, z) if isinstance(value, torch.Tensor) else method(y, z, value=value)

    return add_product


_FOR_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: _add_product(name) for name in ("addcmul", "addcmul_", "addcdiv", "addcdiv_")},
    "maximum": torch.Tensor.clamp_min,
    "maximum_": torch.Tensor.clamp_min_,
    "minimum": torch.Tensor.clamp_max,
    "minimum_": torch.Tensor.clamp_max_,
    "norm": torch.linalg.vector_norm,
    "pow": torch.pow,
}


def for_each_tensor(op: Any, args: Any, kwargs: Any) -> Any:
    """Carries out a `_foreach_` op one tensor at a time. Returns `NotImplemented` for one that has no such form."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    function = _FOR_ONE_TENSOR.get(name) or getattr(torch.Tensor, name, None)
    if function is None or "out" in kwargs:
        return NotImplemented
    if name.startswith("addc") and op._overloadname == "Tensor":  # One vector holds the number for each call.
        args = [*args[:3], list(args[3].unbind())]
    lengths = {len(argument) for argument in args if isinstance(argument, list)}
    if len(lengths) > 1 or 0 in lengths:
        raise RuntimeError(f"{op} needs lists of one length, with at least one tensor, but got {sorted(lengths)}")
    results = [
        function(*(x[position] if isinstance(x, list) else x for x in args), **kwargs) for position in range(*lengths)
    ]
    return results if op._schema.returns else None

"""What PyTorch knows about its ops: which arguments they overwrite, their pure variants and their decompositions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import core_aten_decompositions

aten = torch.ops.aten

_DECOMPOSED = """
    addr aminmax binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits elu_backward
    eye glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh_backward
    huber_loss huber_loss_backward leaky_relu_backward log_sigmoid_backward log_sigmoid_forward logsumexp mish
    mish_backward mse_loss mse_loss_backward nan_to_num nansum native_dropout_backward roll smooth_l1_loss
    smooth_l1_loss_backward softplus softplus_backward threshold xlogy celu softshrink frac isposinf isneginf
    pixel_shuffle pixel_unshuffle _prelu_kernel _prelu_kernel_backward _fused_rms_norm_backward _weight_norm_interface
    _unsafe_index _unsafe_index_put alias_copy expand_copy t_copy transpose_copy squeeze_copy unsqueeze_copy
    cudnn_batch_norm cudnn_batch_norm_backward
""".split()  # noqa: SIM905

_RENAMED = {"normal_": "normal_functional", "__ilshift__": "__lshift__", "__irshift__": "__rshift__"}


@dataclass(frozen=True)
class Traits:
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that the op overwrites."""
    pure: Any
    """The overload that computes the same without overwriting, or None if there is none."""
    numeric: frozenset[int | str]
    """The arguments, by position and by name, that take a number as data and not as a size or an option."""
    random: bool


@functools.cache
def traits(op: Any) -> Traits:
    arguments = list(enumerate(op._schema.arguments))
    written = tuple((position, a.name) for position, a in arguments if a.alias_info and a.alias_info.is_write)
    numeric = [(position, a.name) for position, a in arguments if "Tensor" in str(a.type) or "number" in str(a.type)]
    return Traits(
        written,
        _pure_variant(op) if written else op,
        frozenset(key for pair in numeric for key in pair),
        torch.Tag.nondeterministic_seeded in op.tags,
    )


def _inputs(op: Any) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments if not argument.is_out]


def _pure_variant(op: Any) -> Any:
    name = op.overloadpacket.__name__
    packet = getattr(getattr(torch.ops, op.namespace), _RENAMED.get(name, name.removesuffix("_")), None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    pure = [candidate for candidate in candidates if not candidate._schema.is_mutable]
    exact = [candidate for candidate in pure if _inputs(candidate) == _inputs(op)]
    # A factory's `out=` variant lacks the options that `out` implies.
    longer = [candidate for candidate in pure if _inputs(candidate)[: len(_inputs(op))] == _inputs(op)]
    return next(iter(exact + longer), None)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = core_aten_decompositions()
    return {op: table[op] for op in table if op.namespace == "aten" and op.overloadpacket.__name__ in _DECOMPOSED}


def decomposition_for(op: Any) -> Callable[..., Any] | None:
    """PyTorch's own rewriting of the op, where that comes down to ops which we can split and fuse."""
    return _decompositions().get(op)

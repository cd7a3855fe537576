"""Calls of PyTorch's own ops in their stored form, and which of those ops an export may name."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from shardwright.capture.dispatch.schemas import schema_of
from shardwright.errors import Error
from shardwright.export.values import look_up, read_plain, require, tagged, write_plain
from shardwright.ops.library import Aten, OperandSlot, RankDependent
from shardwright.ops.lowering import aten
from shardwright.schema import typed

_FAMILIES = r"""
    linalg_\w+ fft_\w+ upsample_\w+ (reflection|replication)_pad\dd (adaptive_|fractional_)?(avg|max)_(un)?pool\dd
    max_pool\dd_with_indices grid_sampler_\dd affine_grid_generator im2col col2im channel_shuffle pixel_(un)?shuffle
    convolution conv_tbc embedding_bag(_forward_only|_dense|_per_sample_weights)? embedding_(renorm|dense)
    native_(batch|layer|group)_norm(_legit_functional)? batch_norm(_no_update|_with_update(_functional)?)?
    scaled_dot_product_\w+ (log_|safe_|masked_)?softmax(_backward_data)? glu rrelu_with_noise(_functional)?
    (ctc|soft_margin|multi_margin|multilabel_margin)_loss(_forward)? assert_async
    (add|b|baddb|addb|int_|scaled_)?mm(_v2)? (add)?mv addr v?dot trilinear [cp]?dist euclidean_dist norm renorm trace
    cholesky(_inverse|_solve|_solve_helper)? triangular_solve geqrf ormqr lu_unpack
    sum nansum all any max min aminmax count_nonzero logsumexp (std|var)(_mean)? (nan)?median mode kthvalue
    cum(max|min|prod) logcumsumexp segment_reduce hist(c|ogram(dd_\w+)?) is_(all|any)_true
    sort searchsorted bucketize isin nonzero_static take put index_(add|copy|fill|reduce) masked_(fill|scatter)
    scatter slice select diagonal(_scatter)? diag_embed block_diag tri[lu](_indices)? roll rot90 stack chunk_cat unfold
    complex polar conj_physical view_as_(real|complex) fill floor_divide rsub add_relu
    (new_)?(zeros?|ones|full)(_like)? eye arange range (lin|log)space (bartlett|blackman|hamming|hann|kaiser)_window
    rand(n|int)?(_like)? randperm random uniform normal(_functional)? log_normal bernoulli binomial multinomial
    cauchy exponential geometric poisson standard_gamma(_grad)? sample_dirichlet dirichlet_grad
"""
_LISTED = re.compile(f"_?({'|'.join(_FAMILIES.split())})(_backward)?")
"""Beside the ops that have one of the `_TAGS`. Families may be added, and never removed."""
_TAGS = {torch.Tag.pointwise, torch.Tag.core, torch.Tag.view_copy}
_RAW = re.compile(r"as_strided|_reshape_alias|empty|resize|sym_|_local_scalar|nonzero$")
"""Tagged ops that deal in memory or in sizes, and not in values."""
_NAME = re.compile(r"aten\.(\w+)\.(\w+)", re.ASCII)
_MARKS = {"device": RankDependent.DEVICE, "result_shape": RankDependent.RESULT_SHAPE}


def overload_named(name: Any) -> Any:
    """Only ops that compute tensors from their arguments: none reads a file, prints or runs other code."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise Error(f"{name!r:.80} is not a known op")
    packet = getattr(aten, match[1], None)
    exists = isinstance(packet, type(aten.add)) and match[2] in packet.overloads()
    require(exists, f"{name} is not a known op in PyTorch {torch.__version__}")
    overload = getattr(packet, match[2])
    listed = _LISTED.fullmatch(match[1]) or _TAGS & set(overload.tags)
    require(listed and not _RAW.match(match[1]) and not schema_of(overload).targets, f"{name} is not a known op")
    return overload


def write_argument(argument: Any) -> Any:
    if isinstance(argument, OperandSlot):
        return {"overwritten" if argument.overwritten else "number" if argument.number else "tensor": argument.position}
    if isinstance(argument, tuple):
        return [write_argument(item) for item in argument]
    if isinstance(argument, RankDependent | torch.device):
        return {"implied": "result_shape" if argument is RankDependent.RESULT_SHAPE else "device"}
    return write_plain(argument)


def read_argument(stored: Any, slots: list[OperandSlot]) -> Any:
    """Adds to `slots` those that it meets."""
    if isinstance(stored, list):
        return tuple(read_argument(item, slots) for item in stored)
    kind, contents = tagged(stored) if isinstance(stored, dict) else ("", stored)
    if kind in ("tensor", "number", "overwritten"):
        slots.append(OperandSlot(typed(int, contents, kind), kind == "number", kind == "overwritten"))
        return slots[-1]
    return look_up(_MARKS, contents, "implied") if kind == "implied" else read_plain(stored)


def write_call(op: Aten) -> dict[str, Any]:
    return {
        "args": write_argument(op.args),
        "kwargs": {name: write_argument(value) for name, value in op.kwargs},
        "returns": list(op.present),
        "seeded": op.seeded,
        "orders": [None if order is None else list(order) for order in op.orders],
    }


def read_call(name: str, stored: Mapping[str, Any], operands: int, results: int) -> Aten:
    overload = overload_named(name)
    require(stored.keys() == {"args", "kwargs", "returns", "seeded", "orders"}, f"{name} has the wrong attributes")
    slots: list[OperandSlot] = []
    args = read_argument(list(typed(tuple[Any, ...], stored["args"], "args")), slots)
    named = typed(dict[str, Any], stored["kwargs"], "kwargs")
    kwargs = tuple((key, read_argument(value, slots)) for key, value in named.items())
    present, seeded = typed(tuple[bool, ...], stored["returns"], "returns"), typed(bool, stored["seeded"], "seeded")
    orders = typed(tuple[tuple[int, ...] | None, ...], stored["orders"], "orders")
    copies = sum(slot.overwritten for slot in slots)
    used = sorted(slot.position for slot in slots)
    require(used == list(range(operands - seeded)), "the arguments do not use each operand once")
    require(sum(present) + copies == results, "the number of results is wrong")
    spelling = ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs)])
    return Aten(overload, args, kwargs, spelling, seeded, present, bool(copies), orders)

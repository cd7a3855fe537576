"""Masked selections such as `x[mask]`, whose length depends on values, for as long as nothing needs that length.

A `MaskedSelection` keeps all the rows and the mask. Whatever reads it gets a harmless filler in the rows that were not
selected, by way of `torch.where`, so neither their values nor their gradients reach a result.
"""

from __future__ import annotations

import functools
import gc
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.capture.dispatch.functionalization import Functionalizer
from shardwright.capture.introspection.callers import user_line
from shardwright.errors import Error
from shardwright.ir.passes import equivalent
from shardwright.ops.elementwise import identity
from shardwright.ops.lowering import aten
from shardwright.torch_internals import OpOverload, OpOverloadPacket, assert_async, bindings, make_wrapper_subclass


@dataclass(frozen=True, eq=False)
class _Mask:
    flags: Tensor
    selector: Selector
    line: str

    def matches(self, other: _Mask) -> bool:
        ours, theirs = (self.selector.memory.read(torch.func.debug_unwrap(mask.flags)) for mask in (self, other))
        return equivalent(ours, theirs)

    def refusal(self, use: str) -> Error:
        return Error(
            f"{self.line}: the shape of this masked selection depends on a tensor's values, so it can be reduced, as "
            f"by mean() or a loss, but not {use}. Count with mask.sum(), or keep the shape with torch.where."
        )


class MaskedSelection(Tensor):
    rows: Tensor
    axis: int
    """The dimension of `rows` along which the mask selects."""
    mask: _Mask
    shared: bool
    """Whether eager code would have another tensor on the same memory."""

    def __new__(cls, rows: Tensor, axis: int, mask: _Mask) -> MaskedSelection:
        self = make_wrapper_subclass(cls, rows.shape, dtype=rows.dtype, device=rows.device)
        vars(self).update(rows=rows, axis=axis, mask=mask, shared=False)
        return self

    def __init__(self, *_: object) -> None:
        pass

    @property
    def kept(self) -> Tensor:
        """The mask, ready to broadcast to the rows."""
        return self.mask.flags.view(-1, *[1] * (self.rows.dim() - self.axis - 1))

    def filled(self, filler: float) -> Tensor:
        return self.rows.masked_fill(~self.kept, filler)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        call = _FunctionCall(function, name, tuple(args), kwargs or {})
        first, *others = call.selections()
        if not all(first.mask.matches(other.mask) for other in others):
            raise first.mask.refusal(f"combined with a selection by another mask at {user_line()}")
        # Forward derivatives are off inside an `autograd.Function`, which would take no notice of the rows' graph.
        hidden = not (bindings._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        result = NotImplemented if hidden or call.kwargs.get("out") is not None else _handle(call, first)
        if result is NotImplemented:
            raise first.mask.refusal(f"given to {'an autograd.Function' if hidden else name} at {user_line()}")
        return result

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _FunctionCall(op, "", tuple(args), kwargs or {}).selections()[0].mask.refusal(f"given to {op}")


class Selector:
    """Makes the selections of one capture."""

    def __init__(self, memory: Functionalizer) -> None:
        self.memory = memory
        self._masks: weakref.WeakSet[_Mask] = weakref.WeakSet()

    def mask(self, flags: Tensor, line: str) -> _Mask:
        self._masks.add(mask := _Mask(flags, self, line))
        return mask

    def index(self, original: Callable[..., Any], x: Tensor, index: object) -> Any:
        """Replaces `x[index]`."""
        found = None if isinstance(x, MaskedSelection) else _find_mask(x, index)
        if found is None:
            return original(x, index)
        axis, flags, rest = found
        rows = x.flatten(axis, axis + flags.dim() - 1)[(slice(None),) * (axis + 1) + rest]
        mask = self.mask(flags.flatten().to(x.device, copy=True), user_line())
        return MaskedSelection(rows.clone(memory_format=torch.contiguous_format), axis, mask)

    def masked_select(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        operands = [*args, *(kwargs[name] for name in ("input", "mask") if name in kwargs)]
        if "out" in kwargs or any(isinstance(x, MaskedSelection) for x in operands) or operands[-1].dtype != torch.bool:
            return original(*args, **kwargs)
        return self.index(Tensor.__getitem__, *(x.flatten() for x in torch.broadcast_tensors(*operands)))

    def check(self) -> None:
        """Refuses a selection that outlives the step."""
        if self._masks:
            gc.collect()
        for mask in self._masks:
            raise mask.refusal("returned or kept")


def _find_mask(x: Tensor, index: object) -> tuple[int, Tensor, tuple[Any, ...]] | None:
    """For an index with whole slices, one mask and then plain indices: the mask's dimension, the mask and the rest."""
    parts = index if isinstance(index, tuple) else (index,)
    at = next((at for at, part in enumerate(parts) if isinstance(part, Tensor)), None)
    if at is None or isinstance(parts[at], MaskedSelection) or parts[at].dtype != torch.bool or not parts[at].dim():
        return None
    before, flags, rest = parts[:at], parts[at], parts[at + 1 :]
    if not (all(part is ... or _is_whole(part) for part in before) and all(map(_is_plain, rest))):
        return None
    axis = x.dim() - flags.dim() - sum(part is not None for part in rest) if ... in before else at
    if axis and any(isinstance(part, int) for part in rest):
        return None  # NumPy's rules may then move the selected dimension.
    if x.shape[axis : axis + flags.dim()] != flags.shape:
        raise IndexError(f"The shape of the mask {list(flags.shape)} does not match the tensor's, {list(x.shape)}")
    return axis, flags, rest


def _is_whole(part: object) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def _is_plain(part: object) -> bool:
    return part is None or part is ... or (isinstance(part, int | slice) and not isinstance(part, bool))


@dataclass(frozen=True)
class _FunctionCall:
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def selections(self) -> list[MaskedSelection]:
        given = (*self.args, *self.kwargs.values())
        flat = [x for item in given for x in (item if isinstance(item, list | tuple) else [item])]
        return [x for x in flat if isinstance(x, MaskedSelection)]

    def tensors(self) -> list[Tensor]:
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Tensor)]

    def argument(self, position: int, *names: str, default: object = None) -> Any:
        named = (self.kwargs[name] for name in names if name in self.kwargs)
        return self.args[position] if position < len(self.args) else next(named, default)

    def apply(
        self, convert: Callable[[MaskedSelection], Tensor], plain: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Any:
        def given(x: object) -> Any:
            return convert(x) if isinstance(x, MaskedSelection) else plain(x) if isinstance(x, Tensor) else x

        return self.function(*map(given, self.args), **{name: given(x) for name, x in self.kwargs.items()})

    def with_kwargs(self, **kwargs: object) -> _FunctionCall:
        return _FunctionCall(self.function, self.name, self.args, self.kwargs | kwargs)


_METADATA = {"dtype", "device", "requires_grad", "dim", "ndim", "is_floating_point", "is_cuda", "is_cpu"}
_CONVERSIONS = {"to", "type_as", "cpu", "cuda", "detach", "data", "contiguous", "zeros_like", "ones_like", "full_like"}
_CONVERSIONS |= {"double", "float", "half", "bfloat16", "long", "int", "bool", "clone"}
_VIEWS = {"__getitem__", "view", "reshape", "flatten", "squeeze", "unsqueeze"}
_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
_POINTWISE = {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")}
_POINTWISE |= {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert")}
_POINTWISE |= {"masked_fill", "isfinite", "isclose", "floor_divide", "dropout", "log_sigmoid", "softplus"}
_CLASS_LOSSES = {"cross_entropy", "nll_loss"}
_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"}
_LOSSES |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_EXTREMES = {"max", "amax", "min", "amin"}
_NEUTRAL = {"sum": 0, "nansum": 0, "count_nonzero": 0, "any": 0, "all": 1, "prod": 1, "logsumexp": -math.inf}
_DIM_POSITIONS = {
    **dict.fromkeys([*_NEUTRAL, *_EXTREMES, "mean", "var", "std", "argmax", "argmin", "softmax", "log_softmax"], 1),
    **dict.fromkeys(["gather", "squeeze", "unsqueeze"], 1),
    **dict.fromkeys([*_NORMS, "topk", "normalize", "cosine_similarity"], 2),
}
"""Where the functions that work along dimensions take them."""


def _handle(call: _FunctionCall, first: MaskedSelection) -> Any:
    name, leads = call.name, bool(call.args) and call.args[0] is first
    if name in _METADATA or (name == "size" and call.argument(1, "dim") is not None and _keeps_rows(call, first, 1)):
        return call.apply(lambda x: x.rows)
    if name == "__setitem__":
        return _assign(*call.args)
    if (pure := _out_of_place(call)) is not None:
        result = _handle(pure, first) if leads and not first.shared else NotImplemented
        if result is NotImplemented or result.rows.shape != first.rows.shape:
            return NotImplemented
        first.rows = torch.empty_like(first.rows).copy_(result.rows)
        return first if torch.can_cast(result.rows.dtype, first.rows.dtype) else NotImplemented
    if name in _LOSSES | _CLASS_LOSSES:
        return _loss(call, first)
    if name in _POINTWISE or (name in ("max", "min") and len(call.tensors()) > 1):
        return _pointwise(call, first)
    if name in _CONVERSIONS or (name in _VIEWS and name not in _DIM_POSITIONS):
        result = _rearranged(call, first) if leads else NotImplemented
    elif name in _DIM_POSITIONS and not _keeps_rows(call, first, _DIM_POSITIONS[name]):
        return _reduced(call, first) if leads else NotImplemented
    elif name in _DIM_POSITIONS or (leads and _works_on_rows(call, first)):
        result = _by_rows(call, first)
    else:
        return _pointwise(call, first) if _is_pointwise(name) else NotImplemented
    if isinstance(result, MaskedSelection) and (name in {*_VIEWS, "detach", "data"} or result.rows is first.rows):
        first.shared = result.shared = True
    return result


def _out_of_place(call: _FunctionCall) -> _FunctionCall | None:
    """If the call overwrites its first argument, the one that returns the result instead."""
    if call.kwargs.get("inplace"):
        return call.with_kwargs(inplace=False)
    augmented = call.name in {f"__i{name}__" for name in _OPERATORS}
    if not (augmented or (call.name.endswith("_") and not call.name.endswith("__"))):
        return None
    name = f"__{call.name[3:]}" if augmented else call.name[:-1]
    pointwise = hasattr(Tensor, name) and (name in _POINTWISE or _is_pointwise(name))
    return _FunctionCall(getattr(Tensor, name), name, call.args, call.kwargs) if pointwise else None


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = None if name.endswith("_") else getattr(aten, name, None)
    overloads = packet.overloads() if isinstance(packet, OpOverloadPacket) else []
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _pointwise(call: _FunctionCall, first: MaskedSelection) -> Any:
    """The filler is 1, on which no division and no logarithm fails."""
    from_end = first.axis - first.rows.dim()
    for x in call.tensors():
        if isinstance(x, MaskedSelection):
            if x.axis - x.rows.dim() != from_end:
                return NotImplemented
        elif x.dim() >= -from_end and x.shape[from_end] != 1:
            return NotImplemented

    def spread(x: Tensor) -> Tensor:
        """An operand that is broadcast gets its gradient from the selected rows alone."""
        return torch.where(first.kept, x.to(torch.result_type(x, first.rows)), 1) if x.requires_grad else x

    rows = call.apply(lambda x: x.filled(1), spread)
    return MaskedSelection(rows, rows.dim() + from_end, first.mask) if isinstance(rows, Tensor) else NotImplemented


def _rearranged(call: _FunctionCall, first: MaskedSelection) -> Any:
    name, given = call.name, call.args[1:]
    if name in _CONVERSIONS:
        rows = call.apply(lambda x: x.rows)
        return MaskedSelection(rows, first.axis, first.mask) if rows.device == first.rows.device else NotImplemented
    if name == "__getitem__":
        parts = given[0] if isinstance(given[0], tuple) else given
        if not all(map(_is_plain, parts)):
            return NotImplemented
        whole = len(parts) > first.axis and all(map(_is_whole, parts[: first.axis + 1]))
        behind = parts[:1] == (...,) and sum(p is not None for p in parts[1:]) < first.rows.dim() - first.axis
        return MaskedSelection(first.rows[parts], first.axis, first.mask) if whole or behind else NotImplemented
    sizes = given[0] if given and isinstance(given[0], Sequence) else given
    if first.axis or not (name == "flatten" or (sizes and sizes[0] == -1)):
        return NotImplemented
    rows, flags = call.apply(lambda x: x.rows.contiguous()), first.mask.flags
    repeats, left = divmod(len(rows), len(flags) or 1)
    if left:
        return NotImplemented
    flags = flags if repeats == 1 else flags[:, None].expand(-1, repeats).flatten()
    return MaskedSelection(rows, 0, first.mask.selector.mask(flags, first.mask.line))


def _dims(call: _FunctionCall, first: MaskedSelection, position: int) -> list[int]:
    default = {"topk": -1, "normalize": 1, "cosine_similarity": 1}.get(call.name)
    dims = call.argument(position, "dim", "axis", default=default)
    rank = first.rows.dim() + (call.name == "unsqueeze")
    if dims is None or isinstance(dims, bool) or dims in ((), []):
        return list(range(rank))
    return [int(dim) % rank for dim in (dims if isinstance(dims, Sequence) else [dims])]


def _keeps_rows(call: _FunctionCall, first: MaskedSelection, position: int) -> bool:
    """Whether the call works only on dimensions behind the selected one."""
    return min(_dims(call, first, position)) > first.axis


def _works_on_rows(call: _FunctionCall, first: MaskedSelection) -> bool:
    behind = first.rows.dim() - first.axis - 1
    if len(call.selections()) > 1:
        return False
    if call.name in ("layer_norm", "rms_norm"):
        return len(call.argument(1, "normalized_shape")) <= behind
    if call.name in ("linear", "matmul", "__matmul__"):
        return behind > 0 and call.argument(1, "weight", "other").dim() <= 2
    return call.name == "one_hot" or (call.name == "embedding" and call.kwargs.get("max_norm") is None)


def _by_rows(call: _FunctionCall, first: MaskedSelection) -> Any:
    """The filler for an index is 0, which any table has."""
    alike = all((x.axis, x.rows.dim()) == (first.axis, first.rows.dim()) for x in call.selections())
    if not alike or (call.name in _DIM_POSITIONS and len(call.tensors()) > len(call.selections())):
        return NotImplemented
    rows = call.apply(lambda x: x.rows if call.name in _VIEWS else x.filled(x.rows.is_floating_point()))
    if isinstance(rows, Tensor):
        return MaskedSelection(rows, first.axis, first.mask)
    return type(rows)([MaskedSelection(part, first.axis, first.mask) for part in rows])


def _reduced(call: _FunctionCall, first: MaskedSelection) -> Any:
    name, dtype, dims = call.name, first.rows.dtype, _dims(call, first, _DIM_POSITIONS[call.name])
    if first.axis not in dims:
        return NotImplemented
    if name in _NEUTRAL:
        return call.apply(lambda x: x.filled(_NEUTRAL[name]))
    if name in _NORMS:
        order = call.argument(1, "p", "ord")
        return call.apply(lambda x: x.filled(0)) if order in (None, "fro") or order >= 0 else NotImplemented
    if name in _EXTREMES and (name.startswith("a") or call.argument(1, "dim", "axis") is None):
        assert_async(first.mask.flags.any(), f"{name}() of a masked selection that has no elements")
        return call.apply(lambda x: x.filled(identity(name.removeprefix("a"), dtype)))
    if name not in ("mean", "var", "std"):
        return NotImplemented
    like = call.apply(lambda x: x.rows)
    rows = first.filled(0).to(torch.promote_types(like.dtype, torch.float32))
    count = first.mask.flags.sum() * math.prod(rows.shape[dim] for dim in dims if dim != first.axis)
    result = rows.sum(dims, keepdim=True) / count
    if name != "mean":
        flags = [x for x in call.args[1:3] if isinstance(x, bool)] or [call.kwargs.get("unbiased", True)]
        correction = call.kwargs.get("correction")
        freedom = (count.to(rows.dtype) - (int(flags[0]) if correction is None else correction)).clamp(min=0)
        deviations = (rows - result).masked_fill(~first.kept, 0)
        if name == "var":
            result = deviations.square().sum(dims) / freedom
        else:
            result = torch.linalg.vector_norm(deviations, dim=dims) / freedom.sqrt()
    return result.reshape(like.shape).to(like.dtype)


def _loss(call: _FunctionCall, first: MaskedSelection) -> Any:
    reduction, (scores, target) = call.kwargs.get("reduction"), call.args[:2]
    if call.kwargs.get("size_average") is not None or call.kwargs.get("reduce") is not None:
        return NotImplemented
    if call.name not in _CLASS_LOSSES:
        weighted = call.kwargs.get("weight") is not None and not call.name.startswith("binary")
        losses = NotImplemented if weighted else _pointwise(call.with_kwargs(reduction="none"), first)
    elif not all(isinstance(x, MaskedSelection) and x.axis == 0 for x in (scores, target)) or scores.rows.dim() < 2:
        return NotImplemented
    elif target.rows.is_floating_point():
        losses = MaskedSelection(call.with_kwargs(reduction="none").apply(lambda x: x.filled(0)), 0, first.mask)
    else:  # The loss can ignore rows by itself, and knows what its mean divides by.
        result = call.apply(lambda x: x.filled(call.kwargs["ignore_index"] if x is target else 0))
        return MaskedSelection(result, 0, first.mask) if reduction == "none" else result
    if losses is NotImplemented or reduction == "none":
        return losses
    if reduction == "batchmean" and not losses.axis:
        return losses.sum() / first.mask.flags.sum()
    return getattr(losses, reduction)() if reduction in ("mean", "sum") else NotImplemented


def _assign(x: Tensor, index: Any, source: Any) -> Any:
    """`x[mask] = source`, where the source was selected by the same mask."""
    found = _find_mask(x, index) if isinstance(source, MaskedSelection) and not isinstance(x, MaskedSelection) else None
    if found is None or not all(part is ... or _is_whole(part) for part in found[2]):
        return NotImplemented
    target = source.mask.selector.index(Tensor.__getitem__, x, index)
    alike = (target.axis, target.rows.dim(), x.dtype) == (source.axis, source.rows.dim(), source.rows.dtype)
    if not (alike and target.mask.matches(source.mask)):
        return NotImplemented
    x.copy_(torch.where(target.kept, source.rows, target.rows).reshape(x.shape))
    return None

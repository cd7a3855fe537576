"""Lowers one ATen call into IR: by a lowering rule, by a decomposition, or as a call of PyTorch itself."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.capture.dispatch.custom_ops import options_of
from shardwright.capture.dispatch.fake_propagation import run_fake
from shardwright.capture.dispatch.functionalization import Functionalizer
from shardwright.capture.dispatch.schemas import leaves, schema_of, tensors_in, type_of
from shardwright.capture.dynamic.host_scalars import Symbol
from shardwright.capture.dynamic.size_env import is_scalar, sizes_of
from shardwright.capture.introspection.callers import user_line
from shardwright.errors import GraphBreak
from shardwright.ir import Node, QualifiedName, Type, Value
from shardwright.ir.counts import counts_in
from shardwright.ir.index import dense_strides, memory_order
from shardwright.ir.program import NATIVE_DTYPES
from shardwright.ops import custom, library
from shardwright.ops.elementwise import add, cast
from shardwright.ops.lowering import FALLBACK, WithMutations, aten, lowering_for
from shardwright.ops.views import Reshape, full
from shardwright.torch_internals import (
    DispatchKey,
    OpOverload,
    core_aten_decompositions,
    disable_dispatch_modes,
    no_dispatch,
)

_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.logical_not}
_COMPARISONS |= {aten.logical_and, aten.logical_or, aten.logical_xor}
_ACCUMULATIONS = {aten.sum, aten.nansum, aten.mean, aten.prod, aten.cumsum, aten.cumprod}
"""Like factories, these compute in the dtype of their `out` argument."""


class RandomKeys:
    """Gives each random op its key: the step's seed plus the number of the draw.

    A draw is recognised by a ticket from PyTorch's real generator. So code that rewinds that generator to draw the same
    numbers again, as activation checkpointing does, gets the same key again.
    """

    def __init__(self) -> None:
        self.seed = Value(Type((), torch.int64), name="seed")
        self._numbers: dict[int, int] = {}

    @property
    def any(self) -> bool:
        return bool(self._numbers)

    def next_key(self) -> Value:
        with disable_dispatch_modes():
            ticket = int(torch.randint(1 << 62, (), device="cpu"))
        return add(self.seed, self._numbers.setdefault(ticket, len(self._numbers)))


@dataclass(frozen=True)
class AtenCall:
    """`args` and `kwargs` hold fakes and symbols. `positional` and `named` hold their IR values before the call."""

    op: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]
    positional: list[Any]
    named: dict[str, Any]

    def arguments(self, which: Sequence[tuple[int, str]]) -> list[torch.Tensor]:
        return tensors_in([self.args[at] if at < len(self.args) else self.kwargs.get(name) for at, name in which])


@dataclass(frozen=True)
class Lowerer:
    memory: Functionalizer
    draws: RandomKeys
    effects: list[Node]

    def record(self, call: AtenCall, result: object, owner: QualifiedName, retrace: Callable[..., Any]) -> None:
        """Notes what the results and the overwritten arguments now hold. `retrace` records a decomposition."""
        op = call.op
        if op.overloadpacket in (aten.as_strided, aten.as_strided_):
            return  # Memory works such a view out from its strides.
        if op.overloadpacket in (aten.resize_, aten.resize_as_):
            self.memory.resize(call.args[0])
            return
        if op.overloadpacket is aten.set_:
            raise GraphBreak(f"{user_line()}: {op} gives a tensor other memory, which cannot be captured. Use copy_.")
        targets, reshaping = call.arguments(schema_of(op).targets), torch.Tag.inplace_view in op.tags
        outputs = targets or leaves(result)
        types = [type_of(output) if isinstance(output, torch.Tensor) else None for output in outputs]
        if targets:
            call = _without_targets(call, targets)
            if not reshaping and _may_be_wider(call, targets):
                types = [type_of(x) for x in tensors_in(run_fake(call.op, call.args, call.kwargs))]
        made, updates = self._translate(call, types if call.op._schema.returns else [], retrace)
        for tensor, contents in updates:
            self.memory.write(tensor, _fitted(contents, tensor))
        for output, value in zip(outputs, made, strict=False):
            if isinstance(output, torch.Tensor):
                assert value is not None
                if targets and not reshaping:
                    self.memory.write(output, _fitted(value, output), call.op.overloadpacket in (aten.fill, aten.zero))
                else:
                    self.memory.bind(output, _fitted(value, output), owner)

    def _translate(
        self, call: AtenCall, types: Sequence[Type | None], retrace: Callable[..., Any]
    ) -> tuple[Sequence[Value | None], list[tuple[torch.Tensor, Value]]]:
        """The results, and the new contents of each argument that the op overwrites besides."""
        op, updated = call.op, call.arguments(schema_of(call.op).updated)
        key = self._key(call) if schema_of(op).random else None
        if types and not updated and not op.is_view and not any(type_ and type_.numel for type_ in types):
            return [full(type_.shape, 0, type_.dtype) if type_ else None for type_ in types], []
        native = all(map(_is_native, leaves([call.positional, call.named, types])))
        lowering = lowering_for(op) if native or op.is_view else None
        if lowering is not None:
            single = [str(returned.type) for returned in op._schema.returns] == ["Tensor"]
            with no_dispatch():  # A lowering may fold constants with real tensors.
                keyed = {**call.named, "key": key} if key else call.named
                lowered = lowering(types[0] if single else types, *call.positional, **keyed)
            if isinstance(lowered, WithMutations):
                return lowered.results, [(call.args[position], new) for position, new in lowered.updates.items()]
            if lowered is not FALLBACK:
                return leaves(lowered), []
        decomposition = decomposition_for(op)
        parts = NotImplemented if decomposition is None else retrace(decomposition, call.args, call.kwargs)
        if parts is not NotImplemented:
            return [None if part is None else self.memory.read(part) for part in leaves(parts)], []
        changed = [key for pair in schema_of(op).updated for key in pair]
        operands = [x for x in leaves([call.args, call.kwargs]) if isinstance(x, torch.Tensor) or is_scalar(x)]
        node = library.call(op, call.positional, call.named, types, key, changed, [*map(_order_of, operands)])
        if op.namespace != "aten":
            node = custom.declared(node, options_of(op, call.args, call.kwargs))
        self.effects.extend([node] if node.op.effectful else [])
        results = iter(node.results)
        return [next(results) if type_ else None for type_ in types], list(zip(updated, results, strict=True))

    def _key(self, call: AtenCall) -> Value:
        if any(isinstance(leaf, torch.Generator) for leaf in leaves([call.args, call.kwargs])):
            raise GraphBreak(
                f"{user_line()}: a compiled function draws from its own generator. Seed it by torch.manual_seed."
            )
        return self.draws.next_key()


def _without_targets(call: AtenCall, targets: Sequence[torch.Tensor]) -> AtenCall:
    """The same call of the op's functional variant."""
    pure, dropped = schema_of(call.op).pure, {name for _, name in schema_of(call.op).targets}
    kwargs, named = ({k: x for k, x in given.items() if k not in dropped} for given in (call.kwargs, call.named))
    if dropped & call.kwargs.keys() and (pure.overloadpacket in _ACCUMULATIONS or not tensors_in(call.args)):
        options = {"dtype": targets[0].dtype, "device": targets[0].device}
        implied = {a.name: options[a.name] for a in pure._schema.arguments if a.name in options and a.kwarg_only}
        kwargs, named = kwargs | implied, named | implied
    return AtenCall(pure, call.args, kwargs, call.positional, named)


def _may_be_wider(call: AtenCall, targets: Sequence[torch.Tensor]) -> bool:
    """Whether the pure op may give another dtype than that of the tensor which it is written to."""
    in_place = bool(call.args) and call.args[0] is targets[0]
    uniform = all(x.dtype == targets[0].dtype for x in tensors_in(call.args))
    return not (in_place and uniform) or call.op.overloadpacket in _COMPARISONS


def _order_of(operand: torch.Tensor | Symbol) -> library.Order:
    if isinstance(operand, Symbol):
        return None
    shape, strides = sizes_of(operand.shape), sizes_of(operand.stride())
    is_contiguous = strides == dense_strides(shape) if counts_in(shape) else operand.is_contiguous()
    order = range(operand.dim()) if is_contiguous else memory_order(strides)
    steps = zip(shape, strides, dense_strides(shape, order), strict=True)
    return tuple(order) if all(size == 1 or step == dense for size, step, dense in steps) else None


def _is_native(leaf: object) -> bool:
    return leaf.dtype in NATIVE_DTYPES if isinstance(leaf, Value | Type) else not isinstance(leaf, complex)


def _fitted(value: Value, tensor: torch.Tensor) -> Value:
    """Casts what a lowering computed to the type of `tensor`."""
    if 0 in sizes_of(tensor.shape) and value.type != type_of(tensor):
        return full(sizes_of(tensor.shape), 0, tensor.dtype)
    assert value.shape == sizes_of(tensor.shape), f"{value} was recorded in place of {type_of(tensor)}"
    value = cast(value, tensor.dtype)
    return Reshape()(value.type, value) if value.weak else value  # In a tensor, a number is promoted like a tensor.


_CPU = DispatchKey.CPU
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


_OWN_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    # These two read eager's strides, which a compiled function's own tensors need not have.
    aten.as_strided_copy.default: _as_strided_copy,
    aten.as_strided_scatter.default: _as_strided_scatter,
}


@functools.cache
def _core_decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch goes through all of its ops for this, so it is asked only once a step needs one of them."""
    return dict(core_aten_decompositions().items())


def decomposition_for(op: OpOverload) -> Callable[..., Any] | None:
    """The decomposition of a functional op, if it has one.

    Autograd decomposes composite ops, but not those that another decomposition calls, nor any in inference mode.
    """
    composite = op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
    is_core = op.namespace == "aten" and op.overloadpacket.__name__ in _DECOMPOSED
    table = _core_decompositions() if is_core else _OWN_DECOMPOSITIONS
    return table.get(op) or (op.decompose if composite and not op.has_kernel_for_dispatch_key(_CPU) else None)


def _add_product(name: str) -> Callable[..., Any]:
    def add_product(x: torch.Tensor, y: torch.Tensor, z: torch.Tensor, value: object = 1) -> Any:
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


def for_each_tensor(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs a `_foreach_` op one tensor at a time. Returns `NotImplemented` for one that has no such form."""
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

"""Turns one call of a PyTorch op into values: by a lowering, by a decomposition, or as a call of PyTorch itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch

from shardwright.capture.arguments import leaves, tensors_in, type_of
from shardwright.capture.decompositions import decomposition_for
from shardwright.capture.draws import Draws
from shardwright.capture.host import Symbol
from shardwright.capture.inference import infer
from shardwright.capture.memory import Memory
from shardwright.capture.origins import user_line
from shardwright.capture.registration import options_of
from shardwright.capture.variants import traits
from shardwright.errors import Error
from shardwright.ir import Node, Type, Value
from shardwright.ir.index import dense_strides, memory_order
from shardwright.ir.program import NATIVE_DTYPES
from shardwright.ops import custom, library
from shardwright.ops.elementwise import cast
from shardwright.ops.lowering import Updating, aten, lowering_for
from shardwright.ops.views import Reshape, full

_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.logical_not}
_COMPARISONS |= {aten.logical_and, aten.logical_or, aten.logical_xor}
_ACCUMULATIONS = {aten.sum, aten.nansum, aten.mean, aten.prod, aten.cumsum, aten.cumprod}
"""Like factories, these compute in the dtype of their `out` argument."""


@dataclass(frozen=True)
class Call:
    """The arguments twice over: as fake tensors and symbols, and as the values that those held before the call."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    positional: list[Any]
    named: dict[str, Any]

    def arguments(self, which: Sequence[tuple[int, str]]) -> list[torch.Tensor]:
        return tensors_in([self.args[at] if at < len(self.args) else self.kwargs.get(name) for at, name in which])


@dataclass(frozen=True)
class Translator:
    memory: Memory
    draws: Draws
    effects: list[Node]

    def record(self, call: Call, result: Any, owner: str, retrace: Callable[..., Any]) -> None:
        """Notes what the results and the overwritten arguments now hold. `retrace` records a decomposition."""
        op = call.op
        if op.overloadpacket in (aten.as_strided, aten.as_strided_):
            return  # Memory works such a view out from its strides.
        if op.overloadpacket in (aten.resize_, aten.resize_as_):
            self.memory.resize(call.args[0])
            return
        if op.overloadpacket is aten.set_:
            raise Error(f"{user_line()}: {op} gives a tensor other memory, which cannot be captured. Use copy_.")
        targets, reshaping = call.arguments(traits(op).targets), torch.Tag.inplace_view in op.tags
        outputs = targets or leaves(result)
        types = [type_of(output) if isinstance(output, torch.Tensor) else None for output in outputs]
        if targets:
            call = _without_targets(call, targets)
            if not reshaping and _may_be_wider(call, targets):
                types = [type_of(x) for x in tensors_in(infer(call.op, call.args, call.kwargs))]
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
        self, call: Call, types: Sequence[Type | None], retrace: Callable[..., Any]
    ) -> tuple[Sequence[Value | None], list[tuple[torch.Tensor, Value]]]:
        """The results, and the new contents of each argument that the op overwrites besides."""
        op, updated = call.op, call.arguments(traits(call.op).updated)
        key = self._key(call) if traits(op).random else None
        if types and not updated and not op.is_view and not any(type_ and type_.numel for type_ in types):
            return [full(type_.shape, 0, type_.dtype) if type_ else None for type_ in types], []
        native = all(map(_is_native, leaves([call.positional, call.named, types])))
        lowering = lowering_for(op) if native or op.is_view else None
        if lowering is not None:
            single = [str(returned.type) for returned in op._schema.returns] == ["Tensor"]
            with no_dispatch():  # A lowering may fold constants with real tensors.
                keyed = {**call.named, "key": key} if key else call.named
                lowered = lowering(types[0] if single else types, *call.positional, **keyed)
            if isinstance(lowered, Updating):
                return lowered.results, [(call.args[position], new) for position, new in lowered.updates.items()]
            if lowered is not NotImplemented:
                return leaves(lowered), []
        decomposition = decomposition_for(op)
        parts = NotImplemented if decomposition is None else retrace(decomposition, call.args, call.kwargs)
        if parts is not NotImplemented:
            return [None if part is None else self.memory.read(part) for part in leaves(parts)], []
        changed = [key for pair in traits(op).updated for key in pair]
        operands = [x for x in leaves([call.args, call.kwargs]) if isinstance(x, torch.Tensor | Symbol)]
        node = library.call(op, call.positional, call.named, types, key, changed, [*map(_order_of, operands)])
        if op.namespace != "aten":
            node = custom.declared(node, options_of(op, call.args, call.kwargs))
        self.effects.extend([node] if node.op.effectful else [])
        results = iter(node.results)
        return [next(results) if type_ else None for type_ in types], list(zip(updated, results, strict=True))

    def _key(self, call: Call) -> Value:
        if any(isinstance(leaf, torch.Generator) for leaf in leaves([call.args, call.kwargs])):
            raise Error(
                f"{user_line()}: a compiled function draws from its own generator. Seed it by torch.manual_seed."
            )
        return self.draws.next_key()


def _without_targets(call: Call, targets: Sequence[torch.Tensor]) -> Call:
    """The call of the pure variant."""
    pure, dropped = traits(call.op).pure, {name for _, name in traits(call.op).targets}
    kwargs, named = ({k: x for k, x in given.items() if k not in dropped} for given in (call.kwargs, call.named))
    if dropped & call.kwargs.keys() and (pure.overloadpacket in _ACCUMULATIONS or not tensors_in(call.args)):
        options = {"dtype": targets[0].dtype, "device": targets[0].device}
        implied = {a.name: options[a.name] for a in pure._schema.arguments if a.name in options and a.kwarg_only}
        kwargs, named = kwargs | implied, named | implied
    return Call(pure, call.args, kwargs, call.positional, named)


def _may_be_wider(call: Call, targets: Sequence[torch.Tensor]) -> bool:
    """Whether the pure op may give another dtype than that of the tensor which it is written to."""
    in_place = bool(call.args) and call.args[0] is targets[0]
    uniform = all(x.dtype == targets[0].dtype for x in tensors_in(call.args))
    return not (in_place and uniform) or call.op.overloadpacket in _COMPARISONS


def _order_of(operand: torch.Tensor | Symbol) -> library.Order:
    if isinstance(operand, Symbol):
        return None
    order = range(operand.dim()) if operand.is_contiguous() else memory_order(operand.stride())
    steps = zip(operand.shape, operand.stride(), dense_strides(operand.shape, order), strict=True)
    return tuple(order) if all(size == 1 or step == dense for size, step, dense in steps) else None


def _is_native(leaf: Any) -> bool:
    return leaf.dtype in NATIVE_DTYPES if isinstance(leaf, Value | Type) else not isinstance(leaf, complex)


def _fitted(value: Value, tensor: torch.Tensor) -> Value:
    """What a lowering computed, as the contents of `tensor`."""
    if tensor.numel() == 0 and value.type != type_of(tensor):
        return full(tensor.shape, 0, tensor.dtype)
    assert value.shape == tensor.shape, f"{value} was recorded in place of {type_of(tensor)}"
    value = cast(value, tensor.dtype)
    return Reshape()(value.type, value) if value.weak else value  # In a tensor, a number is promoted like a tensor.

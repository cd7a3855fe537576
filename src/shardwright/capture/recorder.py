"""The dispatch mode that turns each ATen call on fake tensors into nodes."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardwright.capture.draws import Draws
from shardwright.capture.frame import device_of, strides_of
from shardwright.capture.host import Symbol, Tape, hint_of, proxy, symbol_of
from shardwright.capture.memory import Memory, Storage
from shardwright.capture.origins import Origins, user_line
from shardwright.capture.variants import decomposition_for, traits
from shardwright.errors import Error
from shardwright.ir import Node, Number, Type, Value, literal, stamp
from shardwright.ir.program import NATIVE_DTYPES, next_serial
from shardwright.ops import library
from shardwright.ops.elementwise import cast
from shardwright.ops.lowering import Updating, aten, lowering_for
from shardwright.ops.views import full

_HOST_OPS = {
    aten.clone,
    aten._to_copy,
    aten.copy,
    aten.fill,
    aten.zero,
    aten.scalar_tensor,
    aten.full,
    aten.zeros,
    aten.ones,
}


def type_of(tensor: torch.Tensor) -> Type:
    return Type(tuple(tensor.shape), tensor.dtype)


def _each(function: Any, argument: Any) -> Any:
    if isinstance(argument, dict):
        return {name: _each(function, item) for name, item in argument.items()}
    return [_each(function, item) for item in argument] if isinstance(argument, list | tuple) else function(argument)


def _leaves(argument: Any) -> list[Any]:
    leaves: list[Any] = []
    _each(leaves.append, argument)
    return leaves


@dataclass(frozen=True)
class _HostCall:
    """An op on tensors of one element, as a function of numbers. PyTorch does the arithmetic, so it rounds alike."""

    op: Any
    dtypes: tuple[torch.dtype | None, ...]
    """For each argument, the dtype of the tensor that holds it, if one does."""
    options: tuple[tuple[str, Any], ...]
    result: torch.dtype

    def __call__(self, *numbers: Any) -> Number:
        pairs = zip(numbers, self.dtypes, strict=True)
        args = [torch.tensor(number, dtype=dtype, device="cpu") if dtype else number for number, dtype in pairs]
        result: Number = self.op(*args, **dict(self.options)).to(self.result).item()
        return result


class Recorder(TorchDispatchMode):
    def __init__(self, tape: Tape, origins: Origins) -> None:
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.tape, self.origins = tape, origins
        self.memory, self.draws = Memory(), Draws()
        self.effects: list[Node] = []
        self.constants: list[tuple[torch.Tensor, FakeTensor, Value]] = []
        """The real tensors that turned up, which become inputs too."""
        self.host_inputs: dict[tuple[Symbol, bool], Value] = {}
        self.made: list[tuple[weakref.ref[torch.Tensor], str]] = []
        """Each result, with its line."""

    def fake_like(self, tensor: torch.Tensor) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Error(f"{user_line()}: only dense tensors can be captured, not sparse, nested or quantized ones.")
        shape, strides, dtype, device = tensor.shape, strides_of(tensor), tensor.dtype, device_of(tensor)
        with _disable_current_modes(), self.fake_mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def host_value(self, number: Symbol | Number, dtype: torch.dtype | None = None) -> Value:
        """A host number as a value: as a Python number, or as a tensor of `dtype`."""
        if not isinstance(number, Symbol):
            assert dtype is not None
            return literal(number, dtype)
        wide = torch.float64 if isinstance(number.hint, float) else torch.int64
        value = Value(Type((), wide), name=f"host number {number.position}", weak=dtype is None)
        return cast(self.host_inputs.setdefault((number, dtype is None), value), dtype or wide)

    def bind_host(self, tensor: torch.Tensor, number: Symbol | Number, overwriting: bool = False) -> None:
        value = self.host_value(number, tensor.dtype)
        storage = self.memory.write(tensor, value) if overwriting else self.memory.bind(tensor, value)
        storage.host = number if storage.base is value else None
        # Reading the element through C++ would yield a plain number, and so a guard on it.
        tensor.item = functools.partial(_item, storage)  # type: ignore[method-assign]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default or op is aten.promote_types.default or op.namespace == "profiler":
            return op(*args, **(kwargs or {}))
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._lift(args[0], fresh=True)
        numeric = traits(op).numeric
        args = [self._admit(argument, position in numeric) for position, argument in enumerate(args)]
        kwargs = {name: self._admit(argument, name in numeric) for name, argument in (kwargs or {}).items()}
        tensors = [leaf for leaf in _leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        storages = [self.memory.storage(tensor) for tensor in tensors]
        if op is aten._local_scalar_dense.default:
            return _item(storages[0])
        owner = storages[0].owner if storages and storages[0] else ""
        origin, since = self.origins.current(owner), next_serial()
        values = _each(self._operand, args), _each(self._operand, kwargs)
        result = self._infer(op, args, kwargs)
        on_host = all(storage and storage.host is not None for storage in storages)
        if not (on_host and self._record_on_host(op, args, kwargs, result)):
            self._record(op, args, kwargs, values, result, origin.module)
        results = [leaf for leaf in _leaves(result) if isinstance(leaf, torch.Tensor)]
        self.made += [(weakref.ref(tensor), origin.line) for tensor in results]
        stamp([self.memory.read(tensor) for tensor in results + tensors], origin, since)
        return result

    def _admit(self, argument: Any, numeric: bool) -> Any:
        """Replaces real tensors by fakes, and proxies by symbols, or by their values where they are not data."""
        if isinstance(argument, list | tuple):
            return [self._admit(item, numeric) for item in argument]
        if isinstance(argument, torch.Tensor):
            return argument if isinstance(argument, FakeTensor) else self._lift(argument)
        argument = symbol_of(argument)
        fixed = isinstance(argument, Symbol) and (not numeric or isinstance(argument.hint, bool))
        return self.tape.guard(argument) if fixed else argument

    def _operand(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self.memory.read(argument)
        return self.host_value(argument) if isinstance(argument, Symbol) else argument

    def _lift(self, tensor: torch.Tensor, fresh: bool = False) -> Any:
        """A fake for a real tensor: one just made from Python data, or one reached in a way that no guard covers."""
        known = next((fake for real, fake, _ in self.constants if real is tensor), None)
        if known is not None:
            return known
        if tensor.requires_grad or hasattr(tensor, "whole_strides"):
            raise Error(
                f"{user_line()}: this uses a parameter that the compiled function neither receives nor names. "
                "Pass its module as an argument."
            )
        fake = self.fake_like(tensor)
        if fresh and tensor.dim() == 0 and not tensor.is_complex():
            with _disable_current_modes():
                self.bind_host(fake, tensor.item())
            return fake
        value = Value(type_of(tensor), name=f"constant {len(self.constants)}")
        self.memory.bind(fake, value)
        if fresh:
            self.constants.append((tensor, self.fake_like(tensor), value))  # Its writes must not reach the constant.
        else:
            self.constants.append((tensor, fake, value))
        return fake

    def _infer(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs the op on the fakes, for its results' shapes, dtypes and strides."""
        try:
            return op(*_each(hint_of, args), **_each(hint_of, kwargs))
        except DataDependentOutputException:
            raise _value_error() from None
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

    def _record_on_host(self, op: Any, args: Any, kwargs: Any, result: Any) -> bool:
        pure = traits(op).pure
        if not isinstance(result, torch.Tensor) or result.dim() or result.is_complex() or pure is None:
            return False
        if not (torch.Tag.pointwise in pure.tags or pure.overloadpacket in _HOST_OPS) or traits(op).random:
            return False
        if any(isinstance(leaf, Symbol | torch.Tensor) for leaf in _leaves(kwargs)) or result.device.type != "cpu":
            return False
        storages = [self.memory.storage(x) if isinstance(x, torch.Tensor) else None for x in args]
        numbers = [s.host if s else tuple(x) if isinstance(x, list) else x for x, s in zip(args, storages, strict=True)]
        dtypes = tuple(x.dtype if s else None for x, s in zip(args, storages, strict=True))
        with _disable_current_modes():
            number = self.tape.apply(_HostCall(pure, dtypes, tuple(kwargs.items()), result.dtype), *numbers)  # type: ignore[arg-type]
        self.bind_host(result, number, overwriting=bool(traits(op).written))
        return True

    def _record(self, op: Any, args: Any, kwargs: Any, values: Any, result: Any, owner: str) -> None:
        written, pure = traits(op).written, traits(op).pure
        if op.overloadpacket in (aten.as_strided, aten.as_strided_):
            return  # Memory works such a view out from its strides.
        if op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_) or pure is None:
            raise Error(f"{user_line()}: {op} changes a tensor in a way that cannot be captured. Use a pure op.")
        targets = _leaves([args[position] if position < len(args) else kwargs[name] for position, name in written])
        outputs = targets or _leaves(result)
        types = [type_of(output) if isinstance(output, torch.Tensor) else None for output in outputs]
        reshaping = torch.Tag.inplace_view in op.tags
        if written:
            kwargs, named = (
                {k: v for k, v in d.items() if k not in dict(written).values()} for d in (kwargs, values[1])
            )
            values = values[0], named
        if written and not reshaping:
            # The pure op may give a wider dtype than the tensor that it is written to.
            same = all(x.dtype == targets[0].dtype for x in _leaves(args) if isinstance(x, torch.Tensor))
            if not (same and args and args[0] is targets[0]) or pure.overloadpacket in _COMPARISONS:
                types = [type_of(x) for x in _leaves(self._infer(pure, args, kwargs))]
        lowered = self._lower(pure, args, kwargs, values, types, isinstance(result, torch.Tensor) or len(targets) == 1)
        for position, value in lowered.updates.items():
            self.memory.write(args[position], cast(value, args[position].dtype))
        for output, computed in zip(outputs, lowered.results, strict=False):
            if isinstance(output, torch.Tensor):
                assert computed is not None
                value = cast(computed, output.dtype) if output.numel() else _empty(computed, output)
                assert value.shape == output.shape, f"{op} was lowered to {value} in place of {type_of(output)}"
                if targets and not reshaping:
                    self.memory.write(output, value)
                else:
                    self.memory.bind(output, value, owner)

    def _lower(self, op: Any, args: Any, kwargs: Any, values: Any, types: Sequence[Any], single: bool) -> Updating:
        positional, named = values
        if traits(op).random and kwargs.get("generator") is not None:
            raise Error(
                f"{user_line()}: a compiled function draws from its own generator. Seed it by torch.manual_seed."
            )
        key = self.draws.next_key() if traits(op).random else None
        dtypes = [x.dtype for x in _leaves([positional, named, types]) if isinstance(x, Value | Type)]
        exotic = any(dtype not in NATIVE_DTYPES for dtype in dtypes) or any(
            isinstance(x, complex) for x in _leaves(values)
        )
        lowering = lowering_for(op) if not exotic or op.is_view else None
        if types and all(type_ and type_.numel == 0 for type_ in types) and not op.is_view:
            return Updating([full(type_.shape, 0, type_.dtype) for type_ in types], {})
        if lowering is not None:
            lowered = lowering(types[0] if single else types, *positional, **named, **({"key": key} if key else {}))
            if lowered is not NotImplemented:
                return lowered if isinstance(lowered, Updating) else Updating(_leaves(lowered), {})
        decomposition = None if exotic else decomposition_for(op)
        if decomposition is not None:
            with self:
                parts = decomposition(*_each(_proxied, args), **_each(_proxied, kwargs))
            if parts is not NotImplemented:
                return Updating([None if part is None else self.memory.read(part) for part in _leaves(parts)], {})
        if not any(types) and op._schema.returns:
            raise _value_error()
        node = library.call(op, positional, named, types if op._schema.returns else [], key)
        self.effects += [node] if node.op.effectful else []
        results = iter(node.results)
        return Updating([next(results) if type_ else None for type_ in types], {})


_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}


def _proxied(argument: Any) -> Any:
    return proxy(argument) if isinstance(argument, Symbol) else argument


def _empty(value: Value, tensor: torch.Tensor) -> Value:
    return value if value.type == type_of(tensor) else full(tensor.shape, 0, tensor.dtype)


def _item(storage: Storage | None) -> Any:
    if storage is None or storage.host is None:
        raise _value_error()
    return proxy(storage.host)


def _value_error() -> Error:
    return Error(
        f"{user_line()}: this reads a tensor's value in Python (a branch on it, item(), float() or tolist()), but "
        "values are not known while the step is captured. Choose with torch.where, or return the value and use it "
        "outside the compiled function."
    )

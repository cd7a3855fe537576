"""What a tensor carries besides its values: its class, its attributes, its hooks and the dtype of its gradient."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from shardwright.capture.introspection.sources import class_of
from shardwright.errors import GraphBreak
from shardwright.torch_internals import (
    DisableTorchFunction,
    FakeTensor,
    FakeTensorMode,
    bindings,
    disable_dispatch_modes,
    in_torch_func,
    use_count,
)

REAL_ID = "_shardwright_address"
"""The attribute under which a fake has the `id` of its real tensor."""


@functools.cache
def _internal_names() -> frozenset[str]:
    with DisableTorchFunction(), disable_dispatch_modes(), FakeTensorMode():
        return frozenset([*vars(torch.empty(0)), "_is_param", "item", "_debug_trace"])


def is_internal(tensor: Tensor, name: object) -> bool:
    """Whether an attribute of this name belongs to fake or sharded tensors, and not to the user."""
    if str(name).startswith("_shardwright"):
        return True
    if isinstance(tensor, FakeTensor):
        return name in _internal_names()
    return name in ("shard", "whole_strides") and "whole_strides" in vars(tensor)


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not is_internal(tensor, name)}


def has_plain_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ in (Tensor.__torch_dispatch__, FakeTensor.__torch_dispatch__)


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def unsupported_kind(tensor: Tensor) -> str | None:
    """Describes the tensor if it cannot be captured, because its memory is not simply its elements."""
    if not has_plain_dispatch(kind := class_of(tensor)):
        return (
            f"a {kind.__name__}, a tensor subclass with a __torch_dispatch__ of its own, which cannot be captured. "
            "Pass the plain tensors that it holds"
        )
    with DisableTorchFunction():
        if is_strided(tensor):
            return None
    return (
        "not dense, and only dense tensors can be captured, not sparse, nested or quantized ones. "
        "If it is an embedding's gradient, pass sparse=False"
    )


class Hooks(NamedTuple):
    """The autograd hooks of a leaf that requires a gradient."""

    on_gradient: tuple[Any, ...]
    after_accumulating: tuple[Any, ...]
    before_accumulator: tuple[Any, ...] = ()
    after_accumulator: tuple[Any, ...] = ()


def hooks_of(tensor: Tensor, of_accumulator: bool = True) -> Hooks:
    """A leaf's `AccumulateGrad` node exists only while something holds it, and then it holds the tensor."""
    tables = [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]
    if of_accumulator and use_count(tensor) > 1 and not in_torch_func():
        node = _accumulator(tensor)
        for register in (node.register_prehook, node.register_hook):
            with register(id) as handle:  # Only a handle leads to the node's table.
                tables.append(handle.hooks_dict_ref())
    return Hooks(*(tuple(table.values()) if table else () for table in tables))


def _accumulator(tensor: Tensor) -> Any:
    with DisableTorchFunction(), torch.inference_mode(False):
        return torch.autograd.graph.get_gradient_edge(tensor).node


def copy_autograd(source: Tensor, target: Tensor) -> Any:
    """Copies one leaf's flags and hooks to another. The hooks on its accumulator last while the result does."""
    with DisableTorchFunction():
        target.requires_grad_(source.requires_grad)
        if source.grad_dtype != source.dtype:
            target.grad_dtype = source.grad_dtype
        if not source.requires_grad:
            return None
        hooks = hooks_of(source)
        node = _accumulator(target) if hooks.before_accumulator or hooks.after_accumulator else None
        registers: list[Any] = [target.register_hook, target.register_post_accumulate_grad_hook]
        registers += [node.register_prehook, node.register_hook] if node else []
        for register, group in zip(registers, hooks, strict=False):
            for hook in group:
                register(hook)
        return node


def with_class(fake: Tensor, kind: type) -> Tensor:
    """Makes a fake tensor an instance of the class, with all of its behaviour."""
    if issubclass(kind, Parameter):
        vars(fake)["_is_param"] = True
    if kind not in (Tensor, Parameter):
        fake.__class__ = _fake_class(kind) if isinstance(fake, FakeTensor) else kind
    return fake


@functools.cache
def _fake_class(kind: Any) -> type:
    def dispatch(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kind.__torch_function__(function, tuple(getattr(t, "whole_class", t) for t in types), args, kwargs)

    members = {"whole_class": kind, "__module__": __name__}
    overrides = kind.__torch_function__ is not bindings._disabled_torch_function_impl
    members["__torch_function__"] = classmethod(dispatch) if overrides else bindings._disabled_torch_function_impl
    # The user's methods come first, but FakeTensor's before those of PyTorch's own classes.
    for base in (base for base in kind.__mro__[::-1] if base not in Parameter.__mro__):
        members = {name: x for name, x in vars(base).items() if name in vars(FakeTensor) and callable(x)} | members
    members.pop("__new__", None)
    try:
        return type(kind)(kind.__name__, (FakeTensor, kind), members)  # type: ignore[no-any-return]
    except TypeError as error:
        raise GraphBreak(f"The tensor subclass {kind.__name__} cannot be captured: {error}") from None


def copy_into(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`copy_`, also to a tensor that is expanded."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(values[once])
    return target

"""What a tensor carries besides its values: its class, its attributes, its hooks and the dtype of its gradient."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn import Parameter

from shardwright.capture.dispatch.origins import user_line
from shardwright.capture.introspection.sources import class_of
from shardwright.capture.patches.table import patched
from shardwright.errors import Error

REAL_ID = "_shardwright_address"
"""On a fake, the `id` of the tensor that it stands for."""
use_count: Callable[[Tensor], int] = Tensor._use_count  # type: ignore[attr-defined]
_PLAIN_DISPATCH = (Tensor.__torch_dispatch__, FakeTensor.__torch_dispatch__)


@functools.cache
def _internal_names() -> frozenset[str]:
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes(), FakeTensorMode():
        return frozenset([*vars(torch.empty(0)), "_is_param", "item", "_debug_trace"])


def is_internal(tensor: Tensor, name: Any) -> bool:
    """Whether an attribute of this name is not the user's, but that of a fake or of split state."""
    if str(name).startswith("_shardwright"):
        return True
    if isinstance(tensor, FakeTensor):
        return name in _internal_names()
    return name in ("shard", "whole_strides") and "whole_strides" in vars(tensor)


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not is_internal(tensor, name)}


def unsupported_kind(tensor: Tensor) -> str | None:
    """What the tensor is, if its memory is not simply its elements."""
    kind: Any = class_of(tensor)
    if kind.__torch_dispatch__ not in _PLAIN_DISPATCH:
        return (
            f"a {kind.__name__}, a tensor subclass with a __torch_dispatch__ of its own, which cannot be captured. "
            "Pass the plain tensors that it holds"
        )
    with torch._C.DisableTorchFunction():
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return (
                "not dense, and only dense tensors can be captured, not sparse, nested or quantized ones. "
                "If it is an embedding's gradient, pass sparse=False"
            )
    return None


class Hooks(NamedTuple):
    """Of a leaf that requires a gradient."""

    on_gradient: tuple[Any, ...]
    after_accumulating: tuple[Any, ...]
    before_accumulator: tuple[Any, ...] = ()
    after_accumulator: tuple[Any, ...] = ()


def hooks_of(tensor: Tensor, of_accumulator: bool = True) -> Hooks:
    """The node that accumulates a gradient exists only while something holds it, and then it holds the tensor."""
    tables = [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]
    if of_accumulator and use_count(tensor) > 1 and not torch._C._are_functorch_transforms_active():
        node = _accumulator(tensor)
        for register in (node.register_prehook, node.register_hook):
            with register(id) as handle:  # Only a handle leads to the node's table.
                tables.append(handle.hooks_dict_ref())
    return Hooks(*(tuple(table.values()) if table else () for table in tables))


def _accumulator(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction(), torch.inference_mode(False):
        return torch.autograd.graph.get_gradient_edge(tensor).node


def copy_autograd(source: Tensor, target: Tensor) -> Any:
    """For two leaves. Returns what has to be kept for the hooks on `target`'s accumulator to last."""
    with torch._C.DisableTorchFunction():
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
    overrides = kind.__torch_function__ is not torch._C._disabled_torch_function_impl
    members["__torch_function__"] = classmethod(dispatch) if overrides else torch._C._disabled_torch_function_impl
    # The user's methods come first, but FakeTensor's before those of PyTorch's own classes.
    for base in (base for base in kind.__mro__[::-1] if base not in Parameter.__mro__):
        members = {name: x for name, x in vars(base).items() if name in vars(FakeTensor) and callable(x)} | members
    members.pop("__new__", None)
    try:
        return type(kind)(kind.__name__, (FakeTensor, kind), members)  # type: ignore[no-any-return]
    except TypeError as error:
        raise Error(f"The tensor subclass {kind.__name__} cannot be captured: {error}") from None


@contextlib.contextmanager
def traceable_subclasses() -> Iterator[None]:
    """PyTorch cannot give a fake tensor another class, since it has a Python object already."""

    def as_subclass(original: Callable[..., Tensor], tensor: Tensor, cls: type) -> Tensor:
        with torch._C.DisableTorchFunction():
            return with_class(torch.ops.aten.alias.default(tensor), getattr(cls, "whole_class", cls))

    def make_subclass(original: Callable[..., Tensor], cls: type, data: Tensor, *args: Any, **options: Any) -> Tensor:
        if cls is FakeTensor or not isinstance(data, FakeTensor) or cls.__torch_dispatch__ not in _PLAIN_DISPATCH:  # type: ignore[attr-defined]
            return original(cls, data, *args, **options)
        with torch._C.DisableTorchFunction():
            return with_class(data.detach().requires_grad_(bool(args[0] if args else options.get("require_grad"))), cls)

    with patched(FakeTensor, "as_subclass", as_subclass), patched(Tensor, "_make_subclass", make_subclass):
        yield


def class_shown() -> contextlib.ExitStack:
    """Until it has been read once, or the result is closed, a fake's `__class__` is the one that it stands for."""
    stack = contextlib.ExitStack()

    def attribute(original: Callable[..., Any], tensor: Tensor, name: str) -> Any:
        if name != "__class__":
            return original(tensor, name)
        stack.close()
        return class_of(tensor)

    stack.enter_context(patched(FakeTensor, "__getattribute__", attribute))
    return stack


@contextlib.contextmanager
def fixed_modules() -> Iterator[None]:
    """`module.to()` and its like may be called, as long as they change nothing."""

    def apply(original: Any, module: torch.nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        tensors = [*module.parameters(recurse), *module.buffers(recurse)]
        if not any(isinstance(x, FakeTensor) and REAL_ID in vars(x) for x in tensors):
            return original(module, convert, recurse)
        if any(convert(x) is not x for x in tensors):
            raise Error(f"{user_line()}: this moves or casts a module's own tensors. Do that before the call.")
        return module

    with patched(torch.nn.Module, "_apply", apply):
        yield


def construct(original: Callable[..., Tensor], cls: type, *args: Any, **options: Any) -> Tensor:
    """Stands in for the `__new__` that a subclass inherits from `Tensor`."""
    return with_class(original(Tensor, *args, **options), cls)

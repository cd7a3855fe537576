"""A sealed tensor has its shape and no data, and every use of its values raises.

Its class answers what Python asks. Much of PyTorch never asks the class: constructors, `x.data = tensor`, autograd, and
any code under `DisableTorchFunction`. So it also has a dispatch key, whose only kernel raises.
"""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shardwright.errors import Error
from shardwright.ir import Strides

ADVICE = (
    "is split over the ranks, so it cannot be used outside a compiled function. "
    "Call sw.gather(model, optimizer) on all ranks first, or save it with sw.save or sw.state_dict."
)

METADATA = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_leaf", "grad", "grad_fn", "retains_grad"),
    *("size", "dim", "numel", "nelement", "element_size", "itemsize", "nbytes", "__len__", "__hash__", "__dir__"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized", "is_floating_point", "is_complex"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "_version", "_grad", "_grad_fn"),
    *("_backward_hooks", "_post_accumulate_grad_hooks", "grad_dtype"),
}

_KEY = "DeferredInit"
"""PyTorch reserves it for tensors whose data comes later, and has no use of its own for it. It outranks autograd."""
_C: Any = torch._C
_KEYS = _C.DispatchKeySet(_C._dispatch_key_parse(_KEY))


class Sealed(torch.Tensor):
    whole_strides: Strides
    whole_class: type

    def _refusal(self) -> Error:
        raise NotImplementedError

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        """An op has reached the dispatcher with this as its first sealed argument."""
        raise self._refusal()


def name_of(function: Any) -> str:
    """Of a function that `__torch_function__` is given. A property's getter and setter have the property's name."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def _first_sealed(arguments: Any) -> Sealed | None:
    return next((x for x in tree_leaves(arguments) if isinstance(x, Sealed)), None)


def refusal_for(arguments: Any) -> Error:
    if (first := _first_sealed(arguments)) is None:
        return Error("This tensor was taken from split state, and has no values. Call sw.gather, and take it again.")
    return first._refusal()


def is_sealed(tensor: torch.Tensor) -> bool:
    """Also true of what was taken from a sealed tensor behind its class's back."""
    return bool((_C._dispatch_keys(tensor) & _KEYS).raw_repr())


def seal(tensor: torch.Tensor, kind: type[Sealed], strides: Strides) -> None:
    """Lets go of the tensor's memory. It stays the same object, to Python and to autograd."""
    with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_KEYS):
        tensor.data = _nothing(tensor.shape, tensor.dtype, tensor.device)
    vars(tensor)["whole_strides"] = strides
    tensor.__class__ = _sealed_class(kind, type(tensor))


def unseal(tensor: Sealed, values: torch.Tensor) -> None:
    tensor.__class__ = tensor.whole_class
    del tensor.whole_strides
    with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_KEYS):
        tensor.data = values


@functools.cache
def _sealed_class(kind: type, whole: type) -> type:
    bases = (kind,) if whole is torch.Tensor else (kind, whole)
    return type(f"Split{whole.__name__}", bases, {"whole_class": whole})


class _KeyBearer(torch.Tensor):
    """Only a wrapper subclass can be made with a dispatch key of one's choice, which `.data` then passes on."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented


@functools.lru_cache(maxsize=4096)
def _nothing(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False), _C._ExcludeDispatchKeyGuard(_KEYS):
        tensor, storage = torch.empty(0, dtype=dtype, device=device), torch.UntypedStorage(0, device=device)
        tensor.data = torch.Tensor._make_wrapper_subclass(
            _KeyBearer, (0,), dtype=dtype, device=device, _extra_dispatch_keys=_KEYS
        )
        tensor.set_(storage, 0, shape, [0] * len(shape))
    storage.resize_(0)
    _C._set_throw_on_mutable_data_ptr(tensor)  # For what goes around the dispatcher too, as `to_dlpack` does.
    return tensor


def _kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op is torch.ops.aten.view_as.default:  # PyTorch's way to a leaf's gradient accumulator. The view is sealed too.
        with _C._ExcludeDispatchKeyGuard(_KEYS):
            return op(*args, **kwargs)
    if (first := _first_sealed((args, kwargs))) is None:
        raise refusal_for(())
    return first._dispatch(op, args, kwargs)


_library = torch.library.Library("_", "IMPL")
_library.fallback(_kernel, _KEY)

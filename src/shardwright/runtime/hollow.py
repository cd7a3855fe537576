"""Split state is hollow in place: the same objects, with their whole shapes and no data.

So optimizers' keys and users' references stay valid, and nothing can mistake a shard for the whole.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.cluster import Mesh
from shardwright.errors import Error
from shardwright.ir import Strides
from shardwright.plan.placement import Placement

ADVICE = (
    "is split over the ranks, so it cannot be used outside a compiled function. "
    "Call sw.gather(model, optimizer) on all ranks first, or save it with sw.save or sw.state_dict."
)

_METADATA = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_leaf", "grad", "grad_fn", "retains_grad"),
    *("size", "dim", "numel", "nelement", "element_size", "itemsize", "nbytes", "__len__", "__hash__", "__dir__"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized", "is_floating_point", "is_complex"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "_version", "_grad", "_grad_fn"),
    *("_backward_hooks", "_post_accumulate_grad_hooks", "grad_dtype"),
}


@dataclass
class Claim:
    """A compiled function's hold on the placement of some state. One that `trains` overrides one that does not."""

    trains: bool
    withdrawn: bool = False


@dataclass
class Shard:
    """This rank's part of a tensor. It is not `valid` after a step that failed while it wrote state."""

    local: torch.Tensor
    mesh: Mesh
    placement: Placement
    name: str
    valid: bool = True
    settled: Claim | None = None
    """Without a claim, as after loading, the next compiled function moves the tensor to where its plan wants it."""

    def binds(self, trains: bool) -> bool:
        """Whether a program has to take the tensor as it lies."""
        return self.settled is not None and not self.settled.withdrawn and (self.settled.trains or not trains)

    def lies(self, mesh: Mesh, placement: Placement) -> bool:
        return self.placement == placement and (self.mesh is mesh or self.mesh == mesh)


class Hollow(torch.Tensor):
    shard: Shard
    whole_strides: Strides
    whole_class: type

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")
        if name in _METADATA:
            with torch.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        flat = [
            x
            for item in (*args, *(kwargs or {}).values())
            for x in (item if isinstance(item, list | tuple) else [item])
        ]
        first = next(x for x in flat if isinstance(x, Hollow))
        if name in ("zero_", "_foreach_zero_"):
            for tensor in flat:
                (tensor.shard.local if isinstance(tensor, Hollow) else tensor).zero_()
            return args[0]
        if name == "__repr__":
            return f"<{first.shard.name}: {list(first.shape)}, split over the ranks>"
        raise Error(f"{first.shard.name} {ADVICE}")

    def __repr__(self) -> str:  # type: ignore[override]
        return self.__torch_function__(torch.Tensor.__repr__, (), (self,))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise Error(f"{self.shard.name} {ADVICE}")


@functools.cache
def _hollow_class(whole: type) -> type:
    bases = (Hollow,) if whole is torch.Tensor else (Hollow, whole)
    return type(f"Split{whole.__name__}", bases, {"whole_class": whole})


def hollow_out(tensor: torch.Tensor, shard: Shard, strides: Strides) -> torch.Tensor:
    tensor.data = placeholder(tensor.shape, tensor.dtype, tensor.device)
    vars(tensor).update(shard=shard, whole_strides=strides)
    tensor.__class__ = _hollow_class(type(tensor))
    return tensor


def placeholder(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One element, expanded. It is NaN, so that code which gets past our checks cannot go unnoticed."""
    with torch.inference_mode(False):
        return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


def fill_in(tensor: Hollow, whole: torch.Tensor) -> None:
    tensor.__class__ = tensor.whole_class
    del tensor.shard, tensor.whole_strides
    tensor.data = whole


def leave_meta(tensor: torch.Tensor, memory: torch.Tensor) -> None:
    """Gives a tensor on the meta device memory, which assigning to `.data` cannot. It stays the same object."""
    donor = memory.detach().requires_grad_(tensor.requires_grad)
    donor.__class__ = type(tensor)
    vars(donor).update(vars(tensor))
    torch.utils.swap_tensors(tensor, donor)
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(tensor, hooks) is not None:
            setattr(tensor, hooks, getattr(tensor, hooks))  # Tells autograd of them again.


def watch(optimizer: torch.optim.Optimizer) -> None:
    """Makes an optimizer refuse to step, save or load by itself while any of its tensors is hollow."""
    if not vars(optimizer).get(_WATCHED):
        optimizer.register_step_pre_hook(_refuse)
        optimizer.register_state_dict_pre_hook(_refuse)
        optimizer.register_load_state_dict_pre_hook(_refuse)
        vars(optimizer)[_WATCHED] = True


@contextlib.contextmanager
def unwatched(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """For code that knows what to do with hollow tensors."""
    _excused.add(id(optimizer))
    try:
        yield
    finally:
        _excused.discard(id(optimizer))


def _refuse(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    tensors = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    if id(optimizer) not in _excused and any(isinstance(tensor, Hollow) for tensor in tensors):
        raise Error(f"The optimizer's state {ADVICE}")


_refuse._shardwright_hook = True  # type: ignore[attr-defined]  # Guards look past it.
_WATCHED = "_shardwright_hook"
_excused: set[int] = set()

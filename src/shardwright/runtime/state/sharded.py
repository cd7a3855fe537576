"""Split state is hollow in place: the same objects, with their whole shapes and no data.

So optimizers' keys and users' references stay valid, and nothing can mistake a shard for the whole.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from shardwright.cluster import Mesh
from shardwright.errors import Error
from shardwright.ir import Strides
from shardwright.runtime.state.homes import Home
from shardwright.runtime.state.seal import ADVICE, METADATA, Sealed, name_of, refusal_for, seal
from shardwright.sharding.placement import Placement


@dataclass
class Owner:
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
    settled: Owner | None = None
    """Without a claim, as after loading, the next compiled function moves the tensor to where its plan wants it."""
    zeroed: bool = False
    """Whether this rank has called `zero_()`. That is carried out once all ranks are known to have."""
    version: int = 0
    """Counts the writes."""
    home: Home | None = field(default=None, init=False)
    """Only a tensor with aliases has one, and a copy of its shard has none."""

    def binds(self, trains: bool) -> bool:
        """Whether a program has to take the tensor as it lies."""
        return self.settled is not None and not self.settled.withdrawn and (self.settled.trains or not trains)

    def lies(self, mesh: Mesh, placement: Placement) -> bool:
        return self.placement == placement and (self.mesh is mesh or self.mesh == mesh)


class ShardedTensor(Sealed):
    shard: Shard

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name in METADATA:
            with torch.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        if name not in ("zero_", "_foreach_zero_") or not args:
            raise refusal_for((args, kwargs))
        for tensor in args[0] if isinstance(args[0], list | tuple) else args:
            if isinstance(tensor, ShardedTensor):
                tensor.shard.zeroed = True
            else:
                tensor.zero_()
        return args[0]

    def _refusal(self) -> Error:
        return Error(f"{self.shard.name} {ADVICE}")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.shard.name}: {list(self.shape)}, split over the ranks>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self._refusal()


def make_sharded(tensor: torch.Tensor, shard: Shard, strides: Strides) -> ShardedTensor:
    seal(tensor, ShardedTensor, strides)
    vars(tensor)["shard"] = shard
    return cast(ShardedTensor, tensor)


def placeholder(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One element, expanded, for a tensor whose values are not to be read."""
    with torch.inference_mode(False):
        return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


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
    if id(optimizer) not in _excused and any(isinstance(tensor, Sealed) for tensor in tensors):
        raise Error(f"The optimizer's state {ADVICE}")


_refuse._shardwright_hook = True  # type: ignore[attr-defined]  # Guards look past it.
_WATCHED = "_shardwright_hook"
_excused: set[int] = set()

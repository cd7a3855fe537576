"""The stack of functorch transformations around a call, behind one small interface.

Each of `torch.func`'s transformations is a *level*, which wraps the tensors that it concerns. Below them all lies plain
autograd, with forward mode's dual tensors, and the legacy vmap that `is_grads_batched` still uses.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, track_tensor_tree

from shardwright.errors import Error
from shardwright.torch_internals import (
    SingleLevelFunction,
    add_legacy_batch_dim,
    bindings,
    disable_dispatch_modes,
    eager_transforms,
    enable_single_level_autograd_function,
    functorch_bindings,
    in_dual_level,
    in_torch_func,
    pyfunctorch,
    pytree,
    remove_legacy_batch_dim,
    set_forward_grad_enabled,
    vmap_increment_nesting,
)

Backward = Callable[[Sequence[Tensor | None], Sequence[bool]], Sequence[Tensor | None]]
"""Takes the results' gradients, and which operands need one. Gives the operands' gradients."""

T = TypeVar("T")

_thread = threading.local()


class GradLevel:
    """A level of `grad`, `vjp` or `jvp`. Number 0 is plain autograd, which wraps nothing."""

    def __init__(self, number: int = 0, lowered: Callable[[], Any] = contextlib.nullcontext) -> None:
        self.number, self.lowered = number, lowered

    def unwrap(self, tensor: Tensor) -> Tensor:
        return functorch_bindings._unwrap_for_grad(tensor, self.number) if self.number else tensor

    def wrap(self, tensor: Tensor) -> Tensor:
        return functorch_bindings._wrap_for_grad(tensor, self.number) if self.number else tensor


class VmapLevel:
    """A level of `vmap`."""

    def __init__(self, number: int, size: int, randomness: str, lowered: Callable[[], Any]) -> None:
        self.number, self.size, self.randomness, self.lowered = number, size, randomness, lowered

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """Also gives the dimension that holds the batch, if one does."""
        return functorch_bindings._unwrap_batched(tensor, self.number)

    def wrap(self, tensor: Tensor, dim: int = 0) -> Tensor:
        return functorch_bindings._add_batch_dim(tensor, dim, self.number)


class _LegacyVmapLevel(VmapLevel):
    """The legacy vmap keeps no stack, so its level is found from a batched tensor."""

    def __init__(self, batched: Tensor) -> None:
        bindings._vmapmode_increment_nesting()
        self._depth = bindings._vmapmode_decrement_nesting()
        size = len(remove_legacy_batch_dim(batched, self._depth, 1, 0))
        super().__init__(0, size, "same", self._lowered)

    @contextlib.contextmanager
    def _lowered(self) -> Iterator[None]:
        bindings._vmapmode_decrement_nesting()
        try:
            yield
        finally:
            bindings._vmapmode_increment_nesting()

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        if not functorch_bindings.is_legacy_batchedtensor(tensor):
            return tensor, None
        return remove_legacy_batch_dim(tensor, self._depth, self.size, 0), 0

    def wrap(self, tensor: Tensor, dim: int = 0) -> Tensor:
        return add_legacy_batch_dim(tensor, dim, self._depth)


def innermost_level() -> GradLevel | VmapLevel:
    if not in_torch_func():
        return GradLevel()
    top = pyfunctorch.retrieve_current_functorch_interpreter()
    if isinstance(top, pyfunctorch.VmapInterpreter):
        return VmapLevel(top.level(), top.batch_size(), top.randomness(), top.lower)
    if isinstance(top, pyfunctorch.GradInterpreter | pyfunctorch.JvpInterpreter):
        return GradLevel(top.level(), top.lower)
    raise Error("torch.func.functionalize does not apply to a compiled function. Apply it to the plain one.")


def legacy_vmap_level(tensors: Sequence[Tensor]) -> VmapLevel | None:
    return next((_LegacyVmapLevel(x) for x in tensors if functorch_bindings.is_legacy_batchedtensor(x)), None)


def is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether a call on these tensors is under any transformation but plain reverse mode."""
    return in_torch_func() or bool(tangents_of(tensors)) or in_make_fx()


def may_be_transformed() -> bool:
    return in_torch_func() or in_dual_level() or in_make_fx()


def in_make_fx() -> bool:
    """Whether `make_fx` is tracing, as it does for `torch.func.linearize`."""
    return bool(bindings._len_torch_dispatch_stack()) and get_proxy_mode() is not None


def record_call(function: Callable[..., T], args: tuple[Any, ...], compute: Callable[[], T]) -> T:
    """Adds a call of `function` to the graph of `make_fx`, which cannot see into kernels."""
    tracer = cast(Any, get_proxy_mode()).tracer
    with disable_proxy_modes_tracing():
        result = compute()
    node = tracer.create_proxy("call_function", function, pytree.tree_map_only(Tensor, tracer.unwrap_proxy, args), {})
    return track_tensor_tree(result, node, constant=None, tracer=tracer)


def tangents_of(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """The tangent of each dual tensor at the innermost level, by the tensor's position."""
    if not in_dual_level():
        return {}
    plain = ((n, x) for n, x in enumerate(tensors) if not functorch_bindings.is_legacy_batchedtensor(x))
    pairs = ((position, forward_ad.unpack_dual(x).tangent) for position, x in plain)
    return {position: tangent for position, tangent in pairs if tangent is not None}


def without_tangent(tensor: Tensor) -> Tensor:
    return forward_ad.unpack_dual(tensor).primal if tangents_of([tensor]) else tensor


def unwrap_dead(tensor: Tensor) -> Tensor:
    """Without the wrappers of levels that have ended, as that of `vjp` has when its result is called."""
    while (inner := functorch_bindings.unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    return tensor


def unwrap_all(tensor: Tensor) -> Tensor:
    return torch.func.debug_unwrap(tensor) if functorch_bindings.is_functorch_wrapped_tensor(tensor) else tensor


def version_of(tensor: Tensor) -> int:
    """Counts the writes to the tensor's memory."""
    tensor = unwrap_all(tensor)
    return 0 if tensor.is_inference() else tensor._version


def materialize(tensor: Tensor) -> Tensor:
    """A dense tensor in memory, for autograd's sparse gradients, zero tensors and pending negations."""
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.clone() if tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj() else tensor


def has_saved_tensors_hooks() -> bool:
    """Whether something, such as activation checkpointing, decides what becomes of the tensors that autograd saves."""
    return bindings._autograd._top_saved_tensors_default_hooks(True) is not None


def with_backward(results: Sequence[Tensor], operands: Sequence[Tensor], backward: Backward) -> Sequence[Tensor]:
    """Puts fresh `results` into the graph of the innermost level, as one node."""
    with enable_single_level_autograd_function():
        return cast(Sequence[Tensor], _CompiledBackward.apply(list(results), backward, *operands))  # type: ignore[attr-defined]


class _CompiledBackward(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], backward: Backward, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.differentiate = backward
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        differentiate = ctx.differentiate
        if differentiate is None:
            raise Error(
                "This goes backward through a compiled function a second time, and the first time freed what that "
                "needs. Pass retain_graph=True the first time."
            )
        results = differentiate(gradients, [_is_needed(node) for node, _ in ctx.next_functions])
        if not bindings._autograd._get_current_graph_task_keep_graph():
            ctx.differentiate = None
        return None, None, *results


def _is_needed(node: object) -> bool:
    try:
        return node is not None and bool(bindings._will_engine_execute_node(node))
    except RuntimeError:  # It does not answer for a leaf whose gradient `autograd.grad` asks for.
        return True


@contextlib.contextmanager
def untransformed() -> Iterator[None]:
    """Suspends every transformation, dispatch mode and saved-tensors hook."""
    hooks = []
    try:
        while has_saved_tensors_hooks():
            hooks.append(bindings._autograd._top_saved_tensors_default_hooks(True))
            bindings._autograd._pop_saved_tensors_default_hooks()
        with outside_torch_func(), disable_dispatch_modes(), set_forward_grad_enabled(True):
            yield
    finally:
        for pack, unpack in reversed(hooks):
            bindings._autograd._push_saved_tensors_default_hooks(pack, unpack)


def outside_torch_func() -> contextlib.AbstractContextManager[Any]:
    return pyfunctorch.temporarily_clear_interpreter_stack()


@contextlib.contextmanager
def batching(size: int, randomness: str) -> Iterator[VmapLevel]:
    with vmap_increment_nesting(size, randomness) as number:
        yield VmapLevel(number, size, randomness, contextlib.nullcontext)


def has_mask_per_sample(error: RuntimeError) -> bool:
    """Whether `vmap` has refused to select by a mask that is batched."""
    return str(error).startswith("vmap:") and "dynamic shape" in str(error)


def samples(operands: Sequence[Any], dims: Sequence[int | None], size: int, randomness: str) -> Iterator[list[Any]]:
    """Each sample's operands, for a loop in place of `vmap`."""
    generator = torch.get_rng_state() if randomness == "same" else None
    for number in range(size):
        if generator is not None:
            torch.set_rng_state(generator)
        yield [x if dim is None else x.select(dim, number) for x, dim in zip(operands, dims, strict=True)]


@contextlib.contextmanager
def forward_mode() -> Iterator[GradLevel]:
    """Unlike `torch.func.jvp`, it can begin while the caller has dual tensors of its own."""
    duals: Any = forward_ad.dual_level() if not in_dual_level() else contextlib.nullcontext()
    with eager_transforms.jvp_increment_nesting() as number, duals:
        yield GradLevel(number)


@contextlib.contextmanager
def reverse_mode() -> Iterator[tuple[GradLevel, Callable[[Tensor], Tensor]]]:
    """Also yields what turns a tensor into a variable of its own, to differentiate by.

    Plain autograd serves where it can, since `torch.func` refuses checkpointing and the older custom functions.
    """
    if not in_torch_func():
        yield GradLevel(), lambda x: x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        return
    refusal = "Activation checkpointing and other hooks on saved tensors do not work under torch.func."
    with eager_transforms.grad_increment_nesting() as number, torch.autograd.graph.disable_saved_tensors_hooks(refusal):
        level = GradLevel(number)
        yield level, lambda x: eager_transforms._create_differentiable(level.wrap(x))


@contextlib.contextmanager
def higher_order() -> Iterator[None]:
    """Within the block, derivatives of any order may be needed."""
    before, _thread.any_derivative = getattr(_thread, "any_derivative", False), True
    try:
        yield
    finally:
        _thread.any_derivative = before


def needs_higher_order() -> bool:
    """Whether ops that have only a first reverse derivative, and no batching rule, have to be decomposed."""
    return in_torch_func() or getattr(_thread, "any_derivative", False)

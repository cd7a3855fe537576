"""Makes `torch.amp.GradScaler` traceable: its two kernels become plain ops, and its skip a branch on finiteness."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from shardwright.capture.patches import patched
from shardwright.errors import Error


@contextlib.contextmanager
def traceable_scalers(objects: Sequence[Any], function: str) -> Iterator[None]:
    scalers = [thing for thing in objects if isinstance(thing, GradScaler) and thing.is_enabled()]
    stages = [_stages(scaler) for scaler in scalers]
    idle = {id(scaler): scaler._per_optimizer_states for scaler in scalers if not scaler._per_optimizer_states}
    with (
        contextlib.ExitStack() as stack,
        patched(torch, "_amp_foreach_non_finite_check_and_unscale_", _unscale),
        patched(torch, "_amp_update_scale_", _update_scale),
        patched(GradScaler, "_maybe_opt_step", _step_if_finite),
    ):
        for scaler in (scaler for scaler in scalers if id(scaler) in idle):  # `update` throws this table away.
            stack.callback(setattr, scaler, "_per_optimizer_states", idle[id(scaler)])
            scaler._per_optimizer_states = copy.copy(idle[id(scaler)])
        yield
        after = [_stages(scaler) for scaler in scalers]
    if any(now not in ([], before) for now, before in zip(after, stages, strict=True)):
        raise Error(
            f"{function} leaves its GradScaler in the middle of an update. "
            "Call unscale_(), step() and update() in one compiled function."
        )


def _stages(scaler: GradScaler) -> list[Any]:
    return [state["stage"] for state in scaler._per_optimizer_states.values()]


def _unscale(_: Any, gradients: Sequence[Tensor], found: Tensor, inverse: Tensor) -> None:
    finite = torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
    found.masked_fill_(~finite, 1)
    for gradient in gradients:
        gradient.mul_(inverse)


def _step_if_finite(
    original: Callable[..., Any], scaler: Any, optimizer: Any, state: Any, *args: Any, **kw: Any
) -> Any:
    """Once the branch is taken the flags are constants, so a step that is skipped needs no backward pass again."""
    flags = state["found_inf_per_device"]
    for device, found in flags.items():
        flags[device] = torch.full((), bool(found != 0), dtype=found.dtype, device="cpu")
    return original(scaler, optimizer, state, *args, **kw)


def _update_scale(
    _: Any, scale: Tensor, streak: Tensor, found: Tensor, growth: float, backoff: float, interval: int
) -> None:
    overflowed, due = found != 0, streak + 1 == interval
    grown, shrunk = ((scale.double() * factor).float() for factor in (growth, backoff))
    scale.copy_(torch.where(overflowed, shrunk, torch.where(due & grown.isfinite(), grown, scale)))
    streak.copy_(torch.where(overflowed | due, 0, streak + 1))

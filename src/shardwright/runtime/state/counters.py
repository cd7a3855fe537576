"""An optimizer's counters, which a compiled step keeps on the host.

Fused and capturable optimizers, and ASGD, keep theirs on the GPU, where reading each would stall every step. They go
back there before a plain `optimizer.step()`.
"""

from collections.abc import Iterator

import torch
from torch.optim import ASGD, Optimizer

from shardwright.capture import is_capturing
from shardwright.capture.guards.flatten import COUNTERS


def keep_counters_on_host(optimizer: Optimizer) -> None:
    first = next(_counters(optimizer), None)
    if first is not None and not first[0].is_cpu:
        for counter, _ in _counters(optimizer):
            counter.data = counter.cpu()
    hooks = vars(optimizer).get("_optimizer_step_pre_hooks")
    if hooks is not None and _return_counters not in hooks.values():
        optimizer.register_step_pre_hook(_return_counters)


def _return_counters(optimizer: Optimizer, *_: object) -> None:
    for counter, device in () if is_capturing() else _counters(optimizer):
        counter.data = counter.to(device)


_return_counters._shardwright_hook = True  # type: ignore[attr-defined]  # Guards look past it.


def _counters(optimizer: Optimizer) -> Iterator[tuple[torch.Tensor, torch.device]]:
    """Each counter that PyTorch keeps with its parameter, and that parameter's device."""
    for group in optimizer.param_groups:
        if group.get("fused") or group.get("capturable") or isinstance(optimizer, ASGD):
            for parameter in group["params"]:
                for name, value in optimizer.state.get(parameter, {}).items():
                    if name in COUNTERS and type(value) is torch.Tensor and not value.ndim:
                        yield value, parameter.device

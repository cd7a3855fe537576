"""Makes the optimizers of `torch.optim` traceable."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._subclasses.fake_tensor import FakeTensor
from torch.optim import LBFGS, Adafactor, Optimizer, SparseAdam
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright.capture.origins import user_line
from shardwright.capture.patches import patched
from shardwright.errors import Error

_FUSING: tuple[str, ...] = ("foreach", "fused", "capturable")
_UNSCALES = "_step_supports_amp_scaling"
"""Tells a `GradScaler` to leave its work to the fused kernel."""
_REFUSED = {
    Adafactor: "reads the norms of its parameters in Python",
    LBFGS: "reads its closure's loss in Python",
    SparseAdam: "takes sparse gradients",
}


@contextlib.contextmanager
def traceable(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    thread = threading.get_ident()

    def require_known(optimizer: Optimizer, *_: Any) -> None:
        """One that was made inside the function has fakes for parameters, and so does its work."""
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        known = optimizer in optimizers or all(isinstance(parameter, FakeTensor) for parameter in parameters)
        if not known and threading.get_ident() == thread:
            raise Error(
                f"{user_line()}: this uses an optimizer that the compiled function neither receives nor names. "
                "Pass it as an argument."
            )

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        for kind, reason in _REFUSED.items():
            if type(optimizer) is kind and threading.get_ident() == thread:
                raise Error(
                    f"{user_line()}: {kind.__name__} {reason}, so its step cannot be compiled. "
                    "Use another optimizer, such as AdamW."
                )
        require_known(optimizer)

    def zero_grad(original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        require_known(optimizer)
        original(optimizer, *args, **kwargs)

    with (
        register_optimizer_step_pre_hook(before_step),
        patched(Optimizer, "zero_grad", zero_grad),
        _one_tensor_at_a_time(optimizers),
    ):
        yield


@contextlib.contextmanager
def _one_tensor_at_a_time(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Switches off the optimizers' own ways of fusing, which hide the arithmetic that we split and fuse."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    saved = [{name: group[name] for name in _FUSING if name in group} for group in groups]
    unscaling = [optimizer for optimizer in optimizers if vars(optimizer).get(_UNSCALES)]
    try:
        for group, options in zip(groups, saved, strict=True):
            group.update(dict.fromkeys(options, False))
        for optimizer in unscaling:
            setattr(optimizer, _UNSCALES, False)
        yield
    finally:
        for optimizer in unscaling:
            setattr(optimizer, _UNSCALES, True)
        for group, options in zip(groups, saved, strict=True):
            group.update(options)

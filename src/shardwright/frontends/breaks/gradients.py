"""Refuses a look at a gradient that flows within a piece, where a capture of the whole step would have shown it."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from shardwright.capture.autograd_boundary import INTERIOR_RESULTS
from shardwright.capture.introspection.callers import user_line
from shardwright.capture.patches.table import Patch, patched
from shardwright.errors import Error


def refusing_hidden_gradients() -> contextlib.AbstractContextManager[None]:
    return patched({Patch.WATCH_GRADIENT: _watch, Patch.RUN_BACKWARD: _run_backward})


def _watch(original: Callable[..., Any], tensor: Tensor, *args: object, **kwargs: object) -> Any:
    _require_visible([tensor])
    return original(tensor, *args, **kwargs)


def _run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its arguments are the outputs, their gradients, two flags and then the inputs."""
    _require_visible(args[4] if len(args) > 4 else kwargs.get("inputs", ()))
    return original(*args, **kwargs)


def _require_visible(tensors: Iterable[object]) -> None:
    if any(isinstance(x, Tensor) and x in INTERIOR_RESULTS for x in tensors):
        raise Error(
            f"{user_line()}: a compiled call has computed other results from this tensor, so a part of its gradient "
            "stays within that call. Remove the step's graph break, which fullgraph=True names, or call the modules "
            "before and after this tensor one by one."
        )

"""Refuses a step that prints or logs a tensor, which would show a stand-in once and never a value."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from shardwright.capture.code import is_library
from shardwright.capture.inference import value_error
from shardwright.capture.origins import user_line
from shardwright.errors import Error


class Printing:
    """The error comes after the step, since the text may be for an exception, and since loggers swallow errors."""

    def __init__(self) -> None:
        self._line: str | None = None

    def spell(self, original: Callable[..., str], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> str:
        """Stands in for `__repr__` and `__format__`."""
        if any(args):
            raise value_error()
        if self._line is None and not _is_for_a_message():
            self._line = user_line()
        return f"<tensor of shape {list(tensor.shape)}, whose values are not known while the step is captured>"

    def check(self) -> None:
        if self._line is not None:
            raise Error(
                f"{self._line}: this turns a tensor into text, but the Python of a compiled function runs only once, "
                "before any value is known. Return the value, and log it outside."
            )


def _is_for_a_message() -> bool:
    """A library's model may word an error before it knows whether to raise it. Its user cannot change that."""
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        frames.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    if torch.nn.Module.__module__ not in frames:
        return False
    return all(map(is_library, frames[: frames.index(torch.nn.Module.__module__)]))

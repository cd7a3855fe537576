"""Catches the calls of PyTorch's Python API that lose their meaning on the way down to ATen."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch import eager_transforms
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from shardwright.capture.dispatch.dispatch_mode import DispatchTracer
from shardwright.capture.dispatch.fake_propagation import value_error
from shardwright.capture.dispatch.origins import user_line
from shardwright.capture.dispatch.selections import Selector
from shardwright.capture.dynamic.host_scalars import Symbol, symbol_of
from shardwright.capture.introspection.callers import Author, author_of, is_library, module_of
from shardwright.capture.patches.table import patched
from shardwright.errors import Error


class FunctionTracer(TorchFunctionMode):
    def __init__(self, recorder: DispatchTracer) -> None:
        super().__init__()
        self._selector, self._printing = Selector(recorder.memory), _TensorFormatting()
        self._handlers: dict[Any, Callable[..., Any]] = {
            torch.tensor: _from_number,
            torch.as_tensor: _from_number,
            torch.masked_select: self._selector.masked_select,
            torch.Tensor.masked_select: self._selector.masked_select,
            torch.Tensor.__getitem__: self._selector.index,
            torch.Tensor.__repr__: self._printing.spell,
            torch.Tensor.__format__: self._printing.spell,
            torch.Tensor.__array__: _refuse_values,
            torch.Tensor.numpy: _refuse_values,
            torch.Tensor.data_ptr: _refuse_address,
        }
        self.differentiated = self.accumulated = False
        """Whether a backward pass has run, and whether one has added to `.grad`s."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A mode is off during a call that it has seen, but hooks and recomputation in `backward` need it too."""

        def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.differentiated = True
            self.accumulated = self.accumulated or kwargs.get("accumulate_grad", False)
            with self:
                return original(*args, **kwargs)

        with self, patched(torch.autograd, "_engine_run_backward", run_backward), _linearizing_in_line():
            yield
        self._printing.check()
        self._selector.check()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(function)
        return handler(function, *args, **(kwargs or {})) if handler else function(*args, **(kwargs or {}))


def _linearizing_in_line() -> contextlib.AbstractContextManager[None]:
    """`torch.func.linearize` traces a function to fold its constants. Calling it does as well: repeats are merged."""
    fake_state: dict[Any, Callable[[Any], Any]] = {
        make_fx: lambda function: lambda _: function,
        split_const_subgraphs: lambda function: lambda *tangents: pytree.tree_leaves(function(tangents)),
    }
    return patched(eager_transforms, "lazy_dynamo_disallow", lambda _, step: fake_state[step])


def _refuse_values(*_: Any, **__: Any) -> None:
    raise value_error()


def _refuse_address(original: Callable[..., Any], tensor: torch.Tensor) -> Any:
    """PyTorch's own code knows what to make of a fake's."""
    frames = (frame.f_globals for frame, _ in traceback.walk_stack(None))
    caller = next(author for names in frames if (author := author_of(module_of(names))) is not Author.SHARDWRIGHT)
    if caller is Author.TORCH:
        return original(tensor)
    raise Error(f"{user_line()}: a tensor has no address while the step is captured. Compare tensors with `is`.")


def _from_number(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """PyTorch would ask a host number for its value, which every later call would then have to share."""
    symbol = symbol_of(args[0]) if len(args) == 1 else None
    if not isinstance(symbol, Symbol):
        return function(*args, **options)
    usual = torch.get_default_dtype() if isinstance(symbol.hint, float) else torch.int64
    return torch.full((), args[0], dtype=options.pop("dtype", None) or usual, **options)


class _TensorFormatting:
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

"""Turns an exception that only a trace would raise into an error that names the user's line."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Sequence

from shardwright.capture.code import Author, author_of, module_of
from shardwright.capture.effects import Effect
from shardwright.capture.objects import is_machinery
from shardwright.errors import Error

_OF_THE_TRACE = re.compile(r"Fake|\bSym(Int|Float|Bool)|\b_(Int|Float)\b|\bStream\b|HaltedIterator|\bmeta\b|\bMeta\b")
_NO_BAD_INPUT = (KeyError, AttributeError, NotImplementedError, TypeError, AssertionError, StopIteration)


@contextlib.contextmanager
def explained(title: str, effects: Sequence[Effect]) -> Iterator[None]:
    """An exception that eager code would raise too stays as it is, and comes after what the step has printed."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        modules = [module_of(frame.f_globals) for frame, _ in frames]
        inside = is_machinery(modules[-1]) and not modules[-1].startswith(("torch._ops", "logging"))
        own = [entry for entry, module in zip(frames, modules, strict=True) if author_of(module) > Author.TORCH]
        if not (_OF_THE_TRACE.search(str(error)) or (inside and isinstance(error, _NO_BAD_INPUT))):
            for effect in effects:
                effect.at_once()
            raise
        where = f"{own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else title
        raise Error(
            f"{where}: this cannot be captured, since it does not work on the stand-ins for "
            f"tensors and numbers that a step is traced with ({type(error).__name__}: {error}). Do it outside the "
            "compiled function, or run with SHARDWRIGHT_DISABLE=1 to see whether the plain function fails too."
        ) from error

"""A step's side effects on the world outside.

What it prints, logs, warns of and writes to files is recorded, so that each call can repeat it. Advancing an iterator
or a generator, or writing to an array, cannot be repeated, and is a graph break.
"""

import contextlib
import io
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from shardwright.capture.dynamic.host_scalars import hint_of
from shardwright.capture.guards.bytecode import BytecodeTracer
from shardwright.capture.introspection.callers import Author, author_of_frame, module_of, user_line
from shardwright.capture.introspection.objects import Category, category_of, with_parts
from shardwright.capture.log_text import LogText, rendered, restored
from shardwright.capture.patches.table import Patch, patched
from shardwright.errors import GraphBreak


class RecordedEffect(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """They may hold host scalars, and proxies for files."""

    def run_now(self) -> None:
        """Has the effect, with the scalars of the call that is being traced."""
        self.function(*_as_traced(self.arguments))


def _as_traced(thing: Any) -> Any:
    if type(thing) is dict:
        return {key: _as_traced(value) for key, value in thing.items()}
    if type(thing) is list:
        return [*map(_as_traced, thing)]
    if isinstance(thing, tuple):
        return with_parts(thing, [*map(_as_traced, thing)])
    return thing.original if isinstance(thing, FileProxy) else hint_of(thing)


class EffectRecorder:
    def __init__(self, tracer: BytecodeTracer, stop: Callable[[GraphBreak], NoReturn], text: LogText) -> None:
        self.recorded: list[RecordedEffect] = []
        self._tracer, self.stop, self._text = tracer, stop, text
        self._thread: int | None = None

    @property
    def is_recording(self) -> bool:
        """False in other threads, in imports and in cached functions, whose effects happen once in eager code too."""
        return threading.get_ident() == self._thread and not self._tracer.suspended

    @contextlib.contextmanager
    def recording(self, may_read_files: bool = False) -> Iterator[None]:
        self._may_read_files = may_read_files
        self._stdout, self._filters, self._thread = sys.stdout, warnings.filters, threading.get_ident()
        replacements: dict[Patch, Callable[..., Any]] = {
            Patch.PRINT: self._print,
            Patch.OPEN: self._open,
            Patch.IO_OPEN: self._open,
            Patch.LOG: self._log,
            Patch.WARN: self._warn,
        }
        try:
            with patched({patch: self._while_recording(replacement) for patch, replacement in replacements.items()}):
                yield
        finally:
            self._thread = None

    def _while_recording(self, replacement: Callable[..., Any]) -> Callable[..., Any]:
        def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.is_recording:
                return replacement(original, *args, **kwargs)
            if replacement == self._warn:
                return self._warn_now(original, *args, **kwargs)
            return original(*args, **kwargs)

        return choose

    def _print(self, original: Callable[..., None], *values: object, file: object = None, **options: object) -> None:
        target = sys.stdout if file is None else file
        if target is self._stdout or (isinstance(target, FileProxy) and target.original is not None):
            texts = [self._text.parts(x) for x in values]
            self.recorded.append(
                RecordedEffect(_print_values, (texts, None if target is self._stdout else target, options))
            )
        else:
            original(*values, file=file, **options)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if isinstance(file, int) or "r" in mode or "+" in mode:
            if self._may_read_files:
                return original(file, mode, *args, **options)
            self.stop(
                GraphBreak(
                    f"{user_line()}: this reads the file {file}, but the Python of a captured step runs only once. "
                    "Read it outside, and pass in what it holds."
                )
            )
        stream = FileProxy(None, self)
        self.recorded.append(RecordedEffect(_write_file, ((os.fspath(file), mode, *args), options, stream.written)))
        return stream

    def _log(self, original: Callable[..., None], logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name.partition(".")[0] == "torch":
            return self._tracer.untraced(original, logger, record)  # type: ignore[no-any-return]
        given = record.args if type(record.args) is tuple else (record.args,)
        late = [self._text.late(x) for x in given]
        if all(new is not None or type(x) in _PLAIN for x, new in zip(given, late, strict=True)):
            message, args = (
                self._text.parts(record.msg),
                [x if new is None else new for x, new in zip(given, late, strict=True)],
            )
        else:
            message, args = [record.getMessage()], []
        fields = {key: x for key, x in vars(record).items() if key not in _PER_CALL_FIELDS}
        self.recorded.append(RecordedEffect(_log_record, (logger.name, fields, message, args)))
        return None

    def _warn(
        self, original: Any, message: Any, category: Any = None, stacklevel: int = 1, *rest: object, **options: object
    ) -> None:
        frame = sys._getframe(_DEPTH)
        if author_of_frame(frame) <= Author.TORCH or warnings.filters is not self._filters:
            return self._tracer.untraced(original, message, category, stacklevel + _DEPTH + 1)  # type: ignore[no-any-return]
        for _ in range(stacklevel - 1):
            frame = frame.f_back or frame
        category = type(message) if isinstance(message, Warning) else category or UserWarning
        where = frame.f_code.co_filename, frame.f_lineno, module_of(frame.f_globals)
        self.recorded.append(RecordedEffect(_warn_at, (str(message), category, *where)))
        return None

    def _warn_now(self, original: Any, message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
        original(message, category, stacklevel + _DEPTH, **options)


_DEPTH = 3
"""How many of our frames lie between a call of `warnings.warn` and ours."""
_PER_CALL_FIELDS = ("created", "msecs", "relativeCreated", "thread", "threadName", "process", "processName", "taskName")
_PER_CALL_FIELDS += ("msg", "args", "exc_info")  # type: ignore[assignment]
_PLAIN = (str, int, float, bool)
_warned: dict[str, dict[Any, Any]] = {}


def _print_values(values: list[Any], file: Any, options: dict[str, Any]) -> None:
    print(*map(rendered, values), file=file, **options)


def _write_file(args: tuple[Any, ...], options: dict[str, Any], written: list[Any]) -> None:
    with open(*args, **options) as file:
        file.writelines(written)


def _log_record(name: str, fields: dict[str, Any], message: list[Any], args: list[Any]) -> None:
    record = logging.makeLogRecord(fields | {"msg": rendered(message), "args": tuple(map(restored, args))})
    logging.getLogger(name).handle(record)


def _warn_at(message: str, category: type[Warning], file: str, line: int, module: str) -> None:
    warnings.warn_explicit(message, category, file, line, module, _warned.setdefault(module, {}))


def _call_method(file: object, method: str, *args: object) -> None:
    getattr(file, method)(*args)


class _Muting(threading.local):
    is_on = False


muting = _Muting()
"""While it is on, a compiled call repeats no effects."""


class FileProxy:
    """Replaces a file during a trace: an `original` that the step found, or one that it opens for writing."""

    _proxy_for = Category.FILE

    def __init__(self, original: object, effects: EffectRecorder) -> None:
        self.original, self._effects = original, effects
        self.written: list[Any] = []

    def _do(self, method: str, *args: object) -> None:
        if self.original is None:
            self.written += args
        elif self._effects.is_recording:
            self._effects.recorded.append(RecordedEffect(_call_method, (self, method, *args)))
        else:
            _call_method(self.original, method, *args)

    def write(self, text: Any) -> int:
        self._do("write", text if isinstance(text, str) else bytes(text))
        return len(text)

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._do("flush")

    def close(self) -> None:
        self._do("close")

    def __enter__(self) -> "FileProxy":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Any:
        return self.__getattr__("__iter__")()

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()

    def __getattr__(self, name: str) -> Any:
        if self.original is not None and (
            name in ("name", "mode", "encoding", "isatty") or not self._effects.is_recording
        ):
            return getattr(self.original, name)
        if not hasattr(self.original or io.TextIOWrapper, name):
            raise AttributeError(name)
        return lambda *_, **__: self._effects.stop(
            GraphBreak(
                f"{user_line()}: this uses a file's {name}, but a compiled function can only write to files, since "
                "its Python runs only once. Read the file outside, and pass in what it holds."
            )
        )


class IteratorProxy:
    """Replaces an iterator during a trace, since most cannot be wound back."""

    _proxy_for = Category.ITERATOR

    def __init__(self, original: object, stop: Callable[[GraphBreak], NoReturn]) -> None:
        self.original, self._stop = original, stop

    def __iter__(self) -> "IteratorProxy":
        return self

    def __next__(self, *_: object) -> NoReturn:
        self._stop(advancing_error())

    send = __next__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def advancing_error() -> GraphBreak:
    return GraphBreak(
        f"{user_line()}: this advances an iterator, but the Python of a captured step runs only once, so "
        "every call would get the same item. Take the item outside, and pass it in."
    )


class GeneratorWatch:
    """Refuses a step that advances a generator of random numbers or writes to an array, and undoes that."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[Any, Any, str]] = {}

    def watch(self, source: object, where: str | None = None) -> None:
        """For an array or a generator that the step is about to use."""
        if id(source) not in self._watched and not isinstance(source, random.SystemRandom):
            self._watched[id(source)] = source, state_of(source), where or user_line()

    @contextlib.contextmanager
    def isolated(self, function: str) -> Iterator[None]:
        """The global generators are always watched. PyTorch's own may be drawn from, but not seeded."""
        for generator in (random.random.__self__, np.random.random.__self__):  # type: ignore[attr-defined]
            self.watch(generator, function)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_CAPTURE_SEED)
            try:
                yield
            finally:
                changed = [entry for entry in self._watched.values() if not _same(entry[1], state_of(entry[0]))]
                for source, state, _ in reversed(changed):
                    restore_state(source, state)
            if torch.default_generator.initial_seed() != _CAPTURE_SEED:
                raise GraphBreak(
                    f"{function} seeds PyTorch's generator. Call torch.manual_seed outside the compiled function."
                )
        for source, _, line in changed:
            if category_of(source) is Category.ARRAY:
                raise GraphBreak(
                    f"{line}: the step writes to this array, but its Python runs only once. Use a tensor instead."
                )
            raise GraphBreak(
                f"{line}: this draws from Python's or NumPy's generator, but the Python of a captured step runs "
                "only once, so every call would get the same draw. Use torch.rand, or draw outside and pass the "
                "number in."
            )


_CAPTURE_SEED = 0x5AAD_0C0D_E5EE_D001


def state_of(source: Any) -> Any:
    """Of a generator or an array."""
    if isinstance(source, torch.Generator):
        return source.get_state().numpy()
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    return np.array(source) if category_of(source) is Category.ARRAY else getattr(source, "bit_generator", source).state


def restore_state(source: Any, state: Any) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(torch.from_numpy(state))
    elif isinstance(source, random.Random):
        source.setstate(state)
    elif isinstance(source, np.random.RandomState):
        source.set_state(state)
    elif category_of(source) is not Category.ARRAY:
        getattr(source, "bit_generator", source).state = state
    elif isinstance(source, np.ndarray | memoryview):
        np.asarray(source)[...] = state
    else:
        del source[:]
        source.extend(state.tolist())


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return all(_same(part, new[name]) for name, part in old.items())
    return bool(old.tobytes() == new.tobytes() if isinstance(old, np.ndarray) else old == new)

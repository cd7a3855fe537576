"""Holds back what a step prints, logs, warns of and writes to files while it is traced, so that each call can do it."""

import builtins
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

from shardwright.capture.dispatch.origins import user_line
from shardwright.capture.dispatch.schemas import map_leaves
from shardwright.capture.dynamic.host_scalars import Symbol, hint_of, symbol_of
from shardwright.capture.guards.bytecode import BytecodeTracer
from shardwright.capture.introspection.callers import Author, author_of, module_of
from shardwright.capture.introspection.objects import Category, category_of
from shardwright.capture.patches.table import patched
from shardwright.errors import Error


class SideEffect(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """They may hold host numbers, and files that the step found."""

    def at_once(self) -> None:
        """With the numbers of the call that is being traced."""
        self.function(*map_leaves(lambda x: x.original if isinstance(x, FileProxy) else hint_of(x), self.arguments))


class EffectRecorder:
    def __init__(self, tracer: BytecodeTracer, stop: Callable[[Error], NoReturn]) -> None:
        self.held: list[SideEffect] = []
        self._tracer, self.stop = tracer, stop
        self._thread: int | None = None

    @property
    def are_held(self) -> bool:
        """An import, or a function that memoizes its result, has its effects once in eager code too."""
        return threading.get_ident() == self._thread and not self._tracer.suspended

    @contextlib.contextmanager
    def holding(self, reads: bool = False) -> Iterator[None]:
        """With `reads`, the code may read files."""
        self._may_read = reads
        self._stdout, self._filters, self._thread = sys.stdout, warnings.filters, threading.get_ident()
        replacements = (
            (builtins, "print", self._print),
            (builtins, "open", self._open),
            (io, "open", self._open),
            (logging.Logger, "handle", self._log),
            (warnings, "warn", self._warn),
        )
        try:
            with contextlib.ExitStack() as stack:
                for owner, name, replacement in replacements:
                    stack.enter_context(patched(owner, name, self._unless_passed(replacement)))
                yield
        finally:
            self._thread = None

    def _unless_passed(self, replacement: Callable[..., Any]) -> Callable[..., Any]:
        def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.are_held:
                return replacement(original, *args, **kwargs)
            if replacement == self._warn:
                return self._warn_now(original, *args, **kwargs)
            return original(*args, **kwargs)

        return choose

    def _print(self, original: Callable[..., None], *values: Any, file: Any = None, **options: Any) -> None:
        target = sys.stdout if file is None else file
        if target is self._stdout or (isinstance(target, FileProxy) and target.original is not None):
            texts = [x if isinstance(symbol_of(x), Symbol) else str(x) for x in values]
            self.held.append(SideEffect(_print_values, (texts, None if target is self._stdout else target, options)))
        else:
            original(*values, file=file, **options)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if isinstance(file, int) or "r" in mode or "+" in mode:
            if self._may_read:
                return original(file, mode, *args, **options)
            self.stop(
                Error(
                    f"{user_line()}: this reads the file {file}, but the Python of a compiled function runs only once. "
                    "Read it outside, and pass in what it holds."
                )
            )
        stream = FileProxy(None, self)
        self.held.append(SideEffect(_write_file, ((os.fspath(file), mode, *args), options, stream.written)))
        return stream

    def _log(self, original: Callable[..., None], logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name.partition(".")[0] == "torch":
            return self._tracer.untraced(original, logger, record)  # type: ignore[no-any-return]
        fields = vars(record) | {"msg": record.getMessage(), "args": (), "exc_info": None}
        self.held.append(
            SideEffect(_log_record, (logger.name, {k: x for k, x in fields.items() if k not in _OF_THE_MOMENT}))
        )
        return None

    def _warn(
        self, original: Any, message: Any, category: Any = None, stacklevel: int = 1, *rest: Any, **options: Any
    ) -> None:
        frame = sys._getframe(_DEPTH)
        if author_of(module_of(frame.f_globals)) <= Author.TORCH or warnings.filters is not self._filters:
            return self._tracer.untraced(original, message, category, stacklevel + _DEPTH + 1)  # type: ignore[no-any-return]
        for _ in range(stacklevel - 1):
            frame = frame.f_back or frame
        category = type(message) if isinstance(message, Warning) else category or UserWarning
        where = frame.f_code.co_filename, frame.f_lineno, module_of(frame.f_globals)
        self.held.append(SideEffect(_warn_at, (str(message), category, *where)))
        return None

    def _warn_now(self, original: Any, message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
        original(message, category, stacklevel + _DEPTH, **options)


_DEPTH = 3
"""How many of our frames lie between a call of `warnings.warn` and ours."""
_OF_THE_MOMENT = ("created", "msecs", "relativeCreated", "thread", "threadName", "process", "processName", "taskName")
_warned: dict[str, dict[Any, Any]] = {}


def _print_values(values: list[Any], file: Any, options: dict[str, Any]) -> None:
    print(*values, file=file, **options)


def _write_file(args: tuple[Any, ...], options: dict[str, Any], written: list[Any]) -> None:
    with open(*args, **options) as file:
        file.writelines(written)


def _log_record(name: str, fields: dict[str, Any]) -> None:
    logging.getLogger(name).handle(logging.makeLogRecord(fields))


def _warn_at(message: str, category: type[Warning], file: str, line: int, module: str) -> None:
    warnings.warn_explicit(message, category, file, line, module, _warned.setdefault(module, {}))


def _call_method(file: Any, method: str, *args: Any) -> None:
    getattr(file, method)(*args)


class _Muting(threading.local):
    is_on = False


muting = _Muting()
"""While it is on, a compiled call repeats no effects."""


class FileProxy:
    """Stands in for a file: an `original` that the step found, or one that it opens for writing."""

    _stands_for = Category.FILE

    def __init__(self, original: Any, effects: EffectRecorder) -> None:
        self.original, self._effects = original, effects
        self.written: list[Any] = []

    def _do(self, method: str, *args: Any) -> None:
        if self.original is None:
            self.written += args
        elif self._effects.are_held:
            self._effects.held.append(SideEffect(_call_method, (self, method, *args)))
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
        if self.original is not None and (name in ("name", "mode", "encoding", "isatty") or not self._effects.are_held):
            return getattr(self.original, name)
        if not hasattr(self.original or io.TextIOWrapper, name):
            raise AttributeError(name)
        return lambda *_, **__: self._effects.stop(
            Error(
                f"{user_line()}: this uses a file's {name}, but a compiled function can only write to files, since "
                "its Python runs only once. Read the file outside, and pass in what it holds."
            )
        )


class IteratorProxy:
    """Stands in for an iterator during capture, since most cannot be wound back."""

    _stands_for = Category.ITERATOR

    def __init__(self, original: Any, stop: Callable[[Error], NoReturn]) -> None:
        self.original, self._stop = original, stop

    def __iter__(self) -> "IteratorProxy":
        return self

    def __next__(self, *_: Any) -> NoReturn:
        self._stop(advancing_error())

    send = __next__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def advancing_error() -> Error:
    return Error(
        f"{user_line()}: this advances an iterator, but the Python of a compiled function runs only once, so "
        "every call would get the same item. Take the item outside, and pass it in."
    )


class GeneratorWatch:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[Any, Any, str]] = {}

    def watch(self, source: Any) -> None:
        """For an array or a generator that the step is about to use."""
        if id(source) not in self._watched and not isinstance(source, random.SystemRandom):
            self._watched[id(source)] = source, _state(source), user_line()

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Puts back the generators and arrays that the block changes, and then raises."""
        try:
            yield
        finally:
            changed = [entry for entry in self._watched.values() if not _same(entry[1], _state(entry[0]))]
            for source, state, _ in reversed(changed):
                _restore(source, state)
        for source, _, line in changed:
            if category_of(source) is Category.ARRAY:
                raise Error(
                    f"{line}: the step writes to this array, but its Python runs only once. Use a tensor instead."
                )
            raise Error(
                f"{line}: this draws from Python's or NumPy's generator, but the Python of a compiled function runs "
                "only once, so every call would get the same draw. Use torch.rand, or draw outside and pass the "
                "number in."
            )


def _state(source: Any) -> Any:
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    return np.array(source) if category_of(source) is Category.ARRAY else getattr(source, "bit_generator", source).state


def _restore(source: Any, state: Any) -> None:
    if isinstance(source, random.Random):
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

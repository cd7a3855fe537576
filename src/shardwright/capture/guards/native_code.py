"""Refuses compiled code that may reach the clock, a file or state of its own.

Nothing can be seen of what compiled code does, so all of it is refused that is not known only to compute.
"""

import contextlib
import functools
import types
from collections.abc import Iterable
from typing import Any

from shardwright.capture.dispatch.dispatch_mode import COLLECTIVE
from shardwright.torch_internals import bindings

_HARMLESS = {
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "abc", "sre", "re", "struct"),
    *("json", "bisect", "heapq", "string", "weakref", "typing", "types", "contextvars", "codecs", "unicodedata"),
    *("binascii", "zlib", "hashlib", "md5", "sha1", "sha2", "sha256", "sha512", "sha3", "blake2", "statistics"),
    *("decimal", "datetime", "sys", "warnings", "pickle", "array", "random", "gc", "thread", "io", "logging", "os"),
    *("torch", "numpy", "scipy", "shardwright", "pybind11_builtins", "optree"),
}
_HARMLESS_CALLS = {"posix.fspath", "posix.getpid", "posix.cpu_count", "posix._path_normpath", "nt.fspath"}
_CLOCK = "reads the clock", "Read it outside, and pass the number in"
_THREAD = "starts a thread", "Do that outside"
_HARMFUL_CALLS = {
    **dict.fromkeys(("datetime.now", "datetime.today", "datetime.utcnow"), _CLOCK),
    **dict.fromkeys(("thread.start_new_thread", "thread.start_joinable_thread"), _THREAD),
    "builtins.input": ("reads the terminal", "Do that outside"),
    "io.FileIO": ("opens a file", "Use open()"),
    "posix.urandom": ("draws from the system's generator", "Use torch.rand, or draw outside and pass the number in"),
    "posix.putenv": ("changes the environment", "Do that outside"),
}
_UNKNOWN = "is compiled code, of which capture cannot tell what it reads or changes", "Call it outside"
_COLLECTIVES = (
    *("all_", "_all_", "reduce", "_reduce_s", "broadcast", "gather", "scatter", "barrier", "monitored_barrier"),
    *("send", "recv", "isend", "irecv", "batch_isend"),
)
_LOGGING = (
    "this is Lightning's self.log, which keeps its values in the Trainer on every step, but the Python of a compiled "
    "function runs only once. Return the value from the compiled function, and call self.log outside."
)
_WRAPPED = (
    "this model is wrapped in DistributedDataParallel, whose hooks would communicate on their own. Shardwright splits "
    "the step itself, so pass the plain model."
)
FORBIDDEN = (COLLECTIVE, _WRAPPED)
"""These would mean something else in Python too, where every rank has the whole batch."""
_REFUSED_CALLS = {
    "torch.distributed.distributed_c10d": (_COLLECTIVES, COLLECTIVE),
    "torch.nn.parallel.distributed": (("forward",), _WRAPPED),
    "logging": (("setLevel", "addHandler", "removeHandler", "basicConfig"), "this sets up logging. Do that outside."),
    "torch.random": (("initial_seed", "seed"), "a step has a generator of its own. Ask for the seed outside."),
    "threading": (("start", "_newname"), "this starts a thread, of which a capture sees nothing. Do that outside."),
    "lightning.pytorch.core.module": (("log",), _LOGGING),
    "pytorch_lightning.core.module": (("log",), _LOGGING),
}
_QUERIES = ("_get_", "get_", "is_anomaly_")
_TRACED_QUERIES = ("get_autocast", "get_default_dtype", "_get_tracing_state", "_get_sequence_nr", "_get_dispatch")
"""The call's modes are guarded already, and the rest tell of the trace itself."""


def refusal_reason(thing: Any) -> str | None:
    """Why a step may not use a built-in function, or a class or object that is not written in Python."""
    if type(thing) is types.BuiltinFunctionType:
        owner = thing.__self__
        holder = owner if isinstance(owner, type) else type(owner)
        return _refusal_reason(thing.__module__ or holder.__module__, thing.__name__)
    kind = thing if isinstance(thing, type) else type(thing)
    if kind.__name__ == "cython_function_or_method":
        return _refusal_reason(str(thing.__module__), thing.__name__)
    return _refusal_reason(str(kind.__module__), kind.__name__)


@functools.lru_cache(maxsize=4096)
def _refusal_reason(module: str, name: str) -> str | None:
    package = module.partition(".")[0].lstrip("_")
    reason = _CLOCK if package == "time" and name != "sleep" else _HARMFUL_CALLS.get(f"{package}.{name}")
    if reason is None and (package in _HARMLESS or f"{package}.{name}" in _HARMLESS_CALLS):
        return None
    what, advice = reason or _UNKNOWN
    spelled = f"{'os' if package == 'posix' else module}.{name}"
    return f"{spelled} {what}, and the Python of a captured step runs only once. {advice}."


def call_refusal_reason(module: str, name: str) -> str | None:
    """The same for a function that is written in Python, and would fail in a way that hides the cause."""
    names, reason = _REFUSED_CALLS.get(module, ((), None))
    return reason if name.startswith(names) and name not in ("logger", "loggers") else None


def getter_for(function: object) -> Any:
    """If the function changes one of PyTorch's settings, the query for that setting."""
    name = function.__name__ if type(function) is types.BuiltinFunctionType else ""
    if not name.startswith(("_set_", "set_")) or function.__module__ not in ("torch", "torch._C"):
        return None
    setting = name.partition("set_")[2]
    getters: Iterable[Any] = (getattr(bindings, f"{verb}_{setting}", None) for verb in ("_get", "get", "is"))
    for getter in filter(is_query, getters):
        with contextlib.suppress(TypeError):  # It may need arguments.
            return getter if isinstance(getter(), bool | int | str) else None
    return None


def is_query(function: object) -> bool:
    """Whether a call without arguments asks for one of PyTorch's settings."""
    if type(function) is not types.BuiltinFunctionType or function.__module__ not in ("torch", "torch._C"):
        return False
    return function.__name__.startswith(_QUERIES) and not function.__name__.startswith(_TRACED_QUERIES)

"""The text of a log line, with gaps for the numbers and tensors that differ from call to call.

An f-string has to give a `str`, so it gets a placeholder for such a number. That is sound only if the string goes
straight into `print` or a logger. If it turns out not to, the trace starts again, and formats that number as usual.
"""

import dis
import functools
import itertools
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.capture.autograd_boundary import GRADIENT_SOURCE
from shardwright.capture.dynamic.host_scalars import Symbol, symbol_of
from shardwright.capture.introspection.callers import Author, author_of_frame, callers, module_of
from shardwright.capture.introspection.sources import class_of
from shardwright.torch_internals import FakeTensor

Site = tuple[types.CodeType, int]
"""An instruction, by its offset."""
_LOGGING = frozenset(("print", "log", "debug", "info", "warning", "error", "exception", "critical"))
_PLACEHOLDER = re.compile("\U000f0000(\\d+)\U000f0001")
"""Its delimiters are characters for private use."""


class Formatted(NamedTuple):
    number: Any
    spec: str


class Shown(NamedTuple):
    """A tensor's values, and what its text says of its graph."""

    values: Tensor
    requires_grad: bool
    node: str | None


class _Gap(NamedTuple):
    part: Formatted
    site: Site
    call: dis.Positions


class LogText:
    def __init__(self, snapshot: Callable[[Tensor], Tensor], excluded: set[Site]) -> None:
        """The `excluded` instructions get no placeholders. It grows from one attempt at a trace to the next."""
        self._snapshot, self._excluded = snapshot, excluded
        self._gaps: list[_Gap] = []
        self._open: set[int] = set()

    def placeholder(self, number: Callable[[], Any], spec: str) -> str | None:
        """For an f-string that is formatting a number. None if its text may have another use than in a log."""
        frame = next(x for x in callers() if author_of_frame(x) not in (Author.SHARDWRIGHT, Author.TORCH))
        site = frame.f_code, frame.f_lasti
        if site in self._excluded or (call := _consumer(*site)) is None:
            return None
        if not isinstance(symbol := symbol_of(value := number()), Symbol):
            return format(value, spec)
        format(symbol.hint, spec)  # A wrong `spec` is raised here.
        self._open.add(len(self._gaps))
        self._gaps.append(_Gap(Formatted(value, spec), site, call))
        return f"\U000f0000{len(self._gaps) - 1}\U000f0001"

    def parts(self, thing: object) -> list[Any]:
        """What `rendered` makes `str(thing)` of. The caller is `print` or a logger."""
        if (late := self.late(thing)) is not None:
            return [late]
        parts: list[Any] = _PLACEHOLDER.split(str(thing)) if self._gaps else [str(thing)]
        for position in range(1, len(parts), 2):
            gap = self._gaps[number := int(parts[position])]
            parts[position] = gap.part
            if type(thing) is str and _calling() == (gap.site[0], gap.call):
                self._open.discard(number)
        return parts

    def late(self, thing: Any) -> Any:
        """What stands for a number or a tensor until the program has run. None for anything else."""
        if isinstance(thing, FakeTensor) and class_of(thing) is Tensor:
            node = None if thing.grad_fn is None else type(thing.grad_fn).__name__
            return Shown(self._snapshot(thing), thing.requires_grad, node)
        return thing if isinstance(symbol_of(thing), Symbol) else None

    def exclude_strays(self) -> bool:
        """After a trace. Returns whether any placeholder has missed the log, so that it has to start again."""
        self._excluded.update(self._gaps[number].site for number in self._open)
        return bool(self._open)


def rendered(parts: Sequence[Any]) -> str:
    return "".join(format(*part) if type(part) is Formatted else str(restored(part)) for part in parts)


def restored(thing: Any) -> Any:
    """For what `late` gave, an object that prints as the step's own would."""
    if type(thing) is not Shown:
        return thing
    if thing.node is None:
        return thing.values.detach().requires_grad_(thing.requires_grad)
    with torch.enable_grad():
        tensor = _node_named(thing.node).apply([thing.values.detach()], GRADIENT_SOURCE)
    type(tensor.grad_fn).__name__ = thing.node
    return tensor


@functools.cache
def _node_named(name: str) -> Any:
    return type(name, (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, boxed, _: boxed[0])})


def _calling() -> tuple[types.CodeType, dis.Positions]:
    """The call that has led to `print` or a logger."""
    own = ("shardwright", "logging")
    frame = next(x for x in callers() if module_of(x.f_globals).partition(".")[0] not in own)
    return frame.f_code, dis.Positions(*next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)))


@functools.lru_cache(maxsize=1024)
def _consumer(code: types.CodeType, offset: int) -> dis.Positions | None:
    """The call that takes the text which an f-string formats at this offset, if that is only joined with other text.

    The instructions that get the text are those whose place in the source surrounds the f-string's.
    """
    later = [x for x in dis.get_instructions(code) if x.offset >= offset] if _LOGGING & {*code.co_names} else []
    if not later or not later[0].opname.startswith("FORMAT_") or later[0].offset != offset:
        return None
    for instruction in (x for x in later if _surrounds(x.positions, later[0].positions)):
        if instruction.opname in ("CALL", "CALL_KW"):
            return instruction.positions
        is_sum = instruction.opname == "BINARY_OP" and instruction.argrepr == "+"
        if not is_sum and instruction.opname not in ("BUILD_STRING", "KW_NAMES", "PRECALL", "LOAD_CONST"):
            break
    return None


def _surrounds(outer: Any, inner: Any) -> bool:
    if None in (*outer, *inner) or outer == inner:
        return False
    starts = (outer.lineno, outer.col_offset), (inner.lineno, inner.col_offset)
    ends = (inner.end_lineno, inner.end_col_offset), (outer.end_lineno, outer.end_col_offset)
    return starts[0] <= starts[1] and ends[0] <= ends[1]

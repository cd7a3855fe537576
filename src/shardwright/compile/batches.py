"""Makes the whole batch on every rank, from each rank's own rows or from rank 0's."""

import copy
import dataclasses
import itertools
import math
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from shardwright.errors import Error
from shardwright.runtime import ranks
from shardwright.runtime.hollow import Hollow

_STATE = (torch.nn.Module, torch.optim.Optimizer, torch.nn.Parameter, Hollow)
_HOST = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for a tensor while the structure around it travels."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Batch(NamedTuple):
    arguments: dict[str, Any]
    rows: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    """Each of the caller's tensors, with its rows of the whole."""

    def write_back(self) -> None:
        """Passes on what the step changed in place."""
        for own, rows in self.rows:
            if rows._version:
                own.copy_(rows)


def whole_batch(mode: str, purpose: str, arguments: dict[str, Any], static: Collection[str]) -> Batch:
    """Collective. The batch is in the arguments that hold tensors but no state, and are not `static`."""
    found = {name: list(_leaves(value)) for name, value in arguments.items() if name not in static}
    batch = {
        name: arguments[name]
        for name, leaves in found.items()
        if any(isinstance(x, torch.Tensor) for x in leaves) and not any(isinstance(x, _STATE) for x in leaves)
    }
    failure = None
    for name in batch:
        if any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in found[name]):
            failure = Error(f"{name} requires a gradient, which batch={mode!r} cannot pass back. Use batch='same'.")
    ranks.roll_call(f"{purpose} with batch={mode!r}", [], failure)
    made = _concatenated(batch) if mode == "local" else Batch(_from_first_rank(batch))
    return made._replace(arguments=arguments | made.arguments)


def _from_first_rank(batch: dict[str, Any]) -> dict[str, Any]:
    first = ranks.world()[0] == 0
    _, told = ranks.together(lambda: (None, _mapped(_slot, batch) if first else None))
    own = (x for x in _leaves(batch) if isinstance(x, torch.Tensor))

    def share(slot: Any) -> Any:
        if not isinstance(slot, _Slot):
            return slot
        wire = ranks.carrier(_HOST)
        tensor = next(own).to(wire).contiguous() if first else torch.empty(slot.shape, dtype=slot.dtype, device=wire)
        if slot.nbytes:
            dist.broadcast(ranks.as_bytes(tensor), 0)
        return tensor.to(_HOST if slot.on_host else "cuda" if torch.cuda.is_available() else _HOST)

    shared: dict[str, Any] = _mapped(share, told[0])
    return shared


def _concatenated(batch: dict[str, Any]) -> Batch:
    rank, size = ranks.world()
    named = [(name, x) for name, value in batch.items() for x in _leaves(value) if _has_rows(x)]
    everyone = ranks.from_all([(name, _slot(x)) for name, x in named])
    for other, theirs in enumerate(everyone):
        for pair in itertools.zip_longest(everyone[0], theirs):
            first, second = (x and f"{x[0]} has rows of {x[1].dtype}{list(x[1].shape[1:])}" for x in pair)
            if first != second:
                raise Error(
                    f"With batch='local', {first or 'a tensor is absent'} on rank 0, but {second or 'it is absent'} "
                    f"on rank {other}. Ranks may differ only in the number of rows: pad all to the same length."
                )
    starts = [[0, *itertools.accumulate(slot.nbytes for _, slot in theirs)] for theirs in everyone]
    table = torch.zeros(size + 1, max(1, *(own[-1] for own in starts)), dtype=torch.uint8, device=ranks.carrier(_HOST))
    for (_, x), start in zip(named, starts[rank], strict=False):
        table[size, start : start + x.nbytes] = ranks.as_bytes(x.resolve_conj().resolve_neg().contiguous())
    dist.all_gather(list(table[:size]), table[size])
    wholes, rows = [], []
    for number, (_, x) in enumerate(named):
        counts = [theirs[number][1].shape[0] for theirs in everyone]
        flat = torch.cat([table[other, own[number] : own[number + 1]] for other, own in enumerate(starts)])
        with torch.inference_mode(False):
            wholes.append(torch.empty((sum(counts), *x.shape[1:]), dtype=x.dtype, device=x.device))
        wholes[-1].data.view(-1).view(torch.uint8).copy_(flat)  # Through `data`, which counts no version.
        rows.append((x, wholes[-1].split(counts)[rank]))
    remaining = iter(wholes)
    return Batch(_mapped(lambda x: next(remaining) if _has_rows(x) else x, batch), rows)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dim() > 0


def _slot(leaf: Any) -> Any:
    return _Slot(tuple(leaf.shape), leaf.dtype, leaf.is_cpu) if isinstance(leaf, torch.Tensor) else leaf


def _leaves(value: Any) -> Iterator[Any]:
    found: list[Any] = []
    _mapped(lambda leaf: found.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    return iter(found)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Like `tree_map`, but also enters dataclasses and `UserDict`s such as `BatchEncoding`."""

    def visit(leaf: Any) -> Any:
        is_record = dataclasses.is_dataclass(leaf) and not isinstance(leaf, type | _Slot) and hasattr(leaf, "__dict__")
        if not (is_record or isinstance(leaf, UserDict)):
            return function(leaf)
        rebuilt = copy.copy(leaf)
        vars(rebuilt).update(_mapped(function, vars(leaf) if is_record else {"data": leaf.data}))
        return rebuilt

    return pytree.tree_map(visit, value)

"""The batch of a distributed call: proxies for all ranks' rows in place of this rank's own, or a copy of rank 0's."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from shardwright.capture import Captured, Frame
from shardwright.capture.captured import FlatCall
from shardwright.capture.introspection.tensors import is_strided, own_attributes
from shardwright.capture.tracer import Invoke, read_structure
from shardwright.cluster.group import HOST, Group
from shardwright.errors import Error
from shardwright.frontends.agreement import checksum
from shardwright.frontends.batch.containers import Substitutes, map_named, named_leaves, outline
from shardwright.frontends.batch.dimensions import BatchTrace, Dims, LocalShapes, first_guess, infer_batch_dims
from shardwright.frontends.batch.rows import local_outputs
from shardwright.ir.structure import Rows
from shardwright.plan.passes.masking import mask_selections
from shardwright.runtime.rows import RowTransfer, dataless_like, global_proxy, local_rows, redistribute_rows
from shardwright.runtime.state.tensor import ShardedTensor
from shardwright.sharding.batch import row_ranges

_STATE = (torch.nn.Module, torch.optim.Optimizer, torch.nn.Parameter, ShardedTensor)
_MOST_LAYOUTS = 1024

Arguments = dict[str, Any]
Capture = Callable[[Frame], Captured]


@dataclasses.dataclass(frozen=True)
class BatchOptions:
    """The fields mean what `parallelize` says of `batch` and `batch_dims`."""

    mode: str = "same"
    dims: Mapping[str, int | None] | None = None

    def __post_init__(self) -> None:
        if self.mode not in ("same", "local", "rank0"):
            raise Error(f"batch is one of 'same', 'local', 'rank0', not {self.mode!r}.")
        if self.dims is None:
            return
        if self.mode != "local":
            raise Error(f"batch_dims goes with batch='local'. With batch={self.mode!r}, nothing is joined.")
        entries = self.dims.items() if isinstance(self.dims, Mapping) else [(None, None)]
        if not all(isinstance(name, str) and (dim is None or type(dim) is int) for name, dim in entries):
            example = {"batch.input_ids": 0, "table": None}
            raise Error(f"batch_dims maps names to dimensions or to None, as in {example}, and is not {self.dims!r}.")


SAME_BATCH = BatchOptions()


@dataclasses.dataclass(frozen=True)
class Batch:
    """One call's arguments, as this rank has passed them and as the step gets them."""

    own: Arguments
    arguments: Arguments
    substitutes: Substitutes
    passed: tuple[LocalShapes, ...] = ()
    given: Dims = dataclasses.field(default_factory=dict)
    verified: bool = True
    """Whether the batch dimensions have been checked for this very call. Matching a program checks them too."""

    def pass_back(self, captured: Captured, call: FlatCall, result: object, rank: int) -> None:
        """After the step, repeats in this rank's own arguments what it has changed in the others."""
        for position in () if self.passed else captured.program.updates.values():  # `RowScatter` returns local rows.
            written = call.tensors[position]
            own = self.substitutes.original(written)
            if own is not written and isinstance(own, torch.Tensor) and own.shape == written.shape:
                own.detach().copy_(written)
        if captured.assignments or captured.appends:
            parts = functools.cache(lambda: local_outputs(captured, call.frame, result, rank))
            self.substitutes.pass_back(lambda leaf: parts()[id(leaf)]() if id(leaf) in parts() else leaf)

    def gathered(self, group: Group) -> Arguments:
        """Collective. On rank 0, the arguments with all ranks' rows in place of the proxies."""
        rank, size = group.rank, group.size

        def collect(_: str, leaf: Any) -> Any:
            for tensor, (dim, counts) in local_rows([leaf]).values():
                want = (range(sum(counts)), *[range(0)] * (size - 1))
                (whole,) = redistribute_rows([RowTransfer(tensor, dim, row_ranges(counts), want)], HOST, group)
                return leaf if rank else whole.to(tensor.device, copy=True)
            return leaf

        collected: Arguments = map_named(collect, self.arguments)
        return collected


class BatchJoiner:
    """Makes the batch of each call of one function. It is in the arguments that hold tensors but no state."""

    def __init__(
        self, options: BatchOptions, name: str, static: Collection[str], accepts: Callable[[str], bool], group: Group
    ) -> None:
        self.mode, self._given, self._name, self._static = options.mode, dict(options.dims or {}), name, static
        self._group = group
        for key in self._given:
            argument = key.partition(".")[0]
            if argument in static or not (accepts(argument) or argument == "*args"):
                raise Error(f"batch_dims has {key!r}, but {name} has no such argument, or it is static.")
        self._joined: Collection[str] = ()
        """The names of the proxies in the latest arguments."""
        self._earlier: Dims = {}
        self._layouts: dict[tuple[int, ...], tuple[LocalShapes, ...]] = {}
        """By a digest from each rank, so that the ranks spell out their shapes only when those are new."""

    def of(self, arguments: Arguments) -> Batch:
        """Collective. Until the batch is `verified`, it is taken to have the batch dimensions of earlier calls."""
        found = {name: named_leaves(value, name) for name, value in arguments.items() if name not in self._static}
        names = [name for name, own in found.items() if _is_batch(own.values())]
        tensors = {key: x for name in names for key, x in found[name].items() if isinstance(x, torch.Tensor)}
        failure, layout, given = None, [], {}
        try:
            for key, x in tensors.items():
                if reason := _why_not_sendable(x, self.mode):
                    raise Error(f"{key} {reason}, so it cannot travel, as batch={self.mode!r} needs. Use batch='same'.")
            layout = [(key, x.dtype, tuple(x.shape)) for key, x in tensors.items() if x.dim()]
            given = self._named([key for own in found.values() for key in own], tensors) if self._given else {}
        except Error as error:
            failure = error
        mark = int.from_bytes(hashlib.blake2b(repr(layout).encode(), digest_size=7).digest())
        marks = tuple(
            row[0] for row in self._group.handshake(f"{self._name} with batch={self.mode!r}", [mark], failure)
        )
        if self.mode == "rank0":
            substitutes = Substitutes()
            shared = _from_first_rank(self._group, {name: arguments[name] for name in names}, arguments, substitutes)
            return Batch(arguments, arguments | shared, substitutes)
        if marks not in self._layouts:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[marks] = _passed(self._group.all_gather(layout))
        passed = self._layouts[marks]
        dims = first_guess(passed, self._earlier) | given
        for each in passed:
            each.require(dims[each.name])
        return Batch(arguments, *self._join(arguments, passed, dims), passed, given, verified=False)

    def verified(self, batch: Batch, frame_of: Callable[[Arguments], Frame], capture: Capture) -> Batch:
        """Collective. Finds the batch dimensions from the program and from the ranks' values."""
        if batch.verified:
            return batch
        tensors = named_leaves(batch.own)
        _, sums = self._group.run_and_gather(lambda: (None, {x.name: checksum(tensors[x.name]) for x in batch.passed}))
        unequal = [name for name in sums[0] if len({theirs[name] for theirs in sums}) > 1]
        trace = functools.partial(self._traced, batch, frame_of, capture)
        _, inferred = self._group.run_and_gather(
            lambda: (None, infer_batch_dims(batch.passed, unequal, batch.given, self._earlier, trace))
        )
        self._earlier |= {name: dim for name, dim in inferred[0].items() if tensors[name].numel() or name in unequal}
        return Batch(batch.own, *self._join(batch.own, batch.passed, inferred[0]), batch.passed, batch.given)

    def on_copies(self, invoke: Invoke) -> Invoke:
        """Has the step captured on copies of the ranks' rows, to which its writes are passed on.

        A copy costs nothing in a program. One that the step returns or keeps is an output like any other, so no
        proxy reaches the caller.
        """

        def run(arguments: Arguments) -> Any:
            if not self._joined:
                return invoke(arguments)
            pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

            def copied(_: str, tensor: torch.Tensor) -> torch.Tensor:
                pairs.append((tensor, (copy := tensor.clone()).detach()))
                return copy

            read_structure(arguments)
            on_copies, substitutes = _replaced(arguments, self._joined, copied)
            result = invoke(on_copies)
            substitutes.pass_back()
            _require_same_tensors(arguments, on_copies, substitutes)
            for tensor, copy in pairs:
                tensor.copy_(copy)
            return result

        return run if self.mode == "local" else invoke

    def _join(self, own: Arguments, passed: Collection[LocalShapes], dims: Dims) -> tuple[Arguments, Substitutes]:
        rows = {x.name: Rows(dim, tuple(s[dim] for s in x.shapes)) for x in passed if (dim := dims[x.name]) is not None}
        self._joined = rows.keys()
        return _replaced(own, rows, lambda name, tensor: global_proxy(tensor, rows[name]))

    def _traced(
        self, batch: Batch, frame_of: Callable[[Arguments], Frame], capture: Capture, dims: Dims | None
    ) -> BatchTrace:
        if dims is None:
            shapes = {x.name: x.shapes for x in batch.passed if x.uneven is not None}
            rank = max(range(len(batch.passed[0].shapes)), key=lambda n: sum(math.prod(s[n]) for s in shapes.values()))
            self._joined = shapes.keys()
            arguments, _ = _replaced(batch.own, shapes, lambda name, tensor: dataless_like(shapes[name][rank], tensor))
        else:
            arguments, _ = self._join(batch.own, batch.passed, dims)
        captured, tensors = capture(frame := frame_of(arguments)), named_leaves(arguments)
        inputs = {id(frame.tensors[at]): x for at, x in zip(captured.tensors, captured.program.inputs, strict=False)}
        values = {x.name: inputs[id(tensors[x.name])] for x in batch.passed if id(tensors[x.name]) in inputs}
        program = mask_selections(captured.program, at_any_cost=True)  # Selected rows are still the batch's rows.
        return BatchTrace(program, values, set(inputs.values()) - set(values.values()))

    def _named(self, found: Collection[str], tensors: Mapping[str, torch.Tensor]) -> Dims:
        """What `batch_dims` says of each tensor. An entry holds for all that it names, and the longest counts."""
        keys: dict[str, str] = {}
        for key in sorted(self._given, key=len):
            if not any(_is_within(name, key) for name in found):
                raise Error(f"batch_dims has {key!r}, but the batch's tensors are {', '.join(tensors) or 'none'}.")
            keys |= {name: key for name, x in tensors.items() if _is_within(name, key) and (x.dim() or name == key)}
        dims: Dims = {}
        for name, key in keys.items():
            dim, rank = self._given[key], tensors[name].dim()
            if dim is not None and not -rank <= dim < rank:
                raise Error(f"batch_dims gives {name} dimension {dim}, but it has only {rank} dimensions.")
            dims |= {name: None if dim is None else dim % rank} if rank else {}
        return dims


def _why_not_sendable(tensor: torch.Tensor, mode: str) -> str | None:
    if tensor.requires_grad:
        return "requires a gradient"
    if not is_strided(tensor):
        return "is sparse, nested or quantized"
    is_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_memory or (mode == "rank0" and type(tensor) is not torch.Tensor):
        return f"is a {type(tensor).__name__}"
    return next((f"has the attribute {name}" for name in own_attributes(tensor)), None)


def _is_within(name: str, holder: str) -> bool:
    return name == holder or name.startswith(f"{holder}.")


def _is_batch(found: Collection[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) for x in found) and not any(isinstance(x, _STATE) for x in found)


def _replaced(
    arguments: Arguments, names: Collection[str], new: Callable[[str, Any], Any]
) -> tuple[Arguments, Substitutes]:
    """The arguments with a `new` leaf for each of the named ones. It looks into no argument that holds none."""

    def function(name: str, leaf: object) -> Any:
        return new(name, leaf) if name in names else leaf

    holders, substitutes = (key for key in arguments if any(_is_within(name, key) for name in names)), Substitutes()
    return arguments | {key: substitutes.map_named(function, arguments[key], key) for key in holders}, substitutes


def _require_same_tensors(arguments: Arguments, copies: Arguments, substitutes: Substitutes) -> None:
    """A registered class may keep its items where a change to them cannot be repeated."""
    for key in (key for key in arguments if copies[key] is not arguments[key]):
        own, changed = named_leaves(arguments[key], key), named_leaves(copies[key], key)
        for name in own | changed:
            old, new = own.get(name), substitutes.original(changed.get(name))
            if (name in own) != (name in changed) or (old is not new and isinstance(new, torch.Tensor)):
                raise Error(
                    f"The step changes {name}, and with batch='local' that cannot reach the caller's "
                    f"{type(arguments[key]).__name__}. Pass the rows in a dictionary, a list or a dataclass, or "
                    "return the value."
                )


def _passed(layouts: list[list[tuple[str, torch.dtype, tuple[int, ...]]]]) -> tuple[LocalShapes, ...]:
    for rank, layout in enumerate(layouts):
        for pair in itertools.zip_longest(layouts[0], layout):
            first, other = (x and f"{x[0]} is {x[1]} with {len(x[2])} dimensions" for x in pair)
            if first != other:
                raise Error(
                    f"With batch='local', {first or 'a tensor is absent'} on rank 0, but {other or 'it is absent'} "
                    f"on rank {rank}. Ranks may differ only in their numbers of rows."
                )
    return tuple(LocalShapes(each[0][0], tuple(shape for *_, shape in each)) for each in zip(*layouts, strict=True))


class _TensorSpec:
    """Replaces a tensor while the containers around it are sent."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype, self.on_host = tuple(tensor.shape), tensor.dtype, tensor.is_cpu


def _from_first_rank(group: Group, batch: Arguments, arguments: Arguments, substitutes: Substitutes) -> Arguments:
    """Rank 0's batch. It comes in this rank's own `arguments` where those are built like rank 0's."""
    first, own = group.rank == 0, named_leaves(batch)
    slots = map_named(lambda _, leaf: _TensorSpec(leaf) if isinstance(leaf, torch.Tensor) else leaf, batch)
    sent_slots = group.run_on_first(lambda: slots)

    def share(name: str, slot: object) -> Any:
        if not isinstance(slot, _TensorSpec):
            return own[name] if first else slot
        tensor = own[name].to(HOST).contiguous() if first else torch.empty(slot.shape, dtype=slot.dtype, device=HOST)
        if tensor.numel():
            group.broadcast(tensor, 0)
        return tensor.to(HOST if slot.on_host else "cuda" if torch.cuda.is_available() else HOST)

    def argument(key: str, theirs: object) -> Any:
        if not (first or (key in arguments and outline(arguments[key]) == outline(theirs))):
            return map_named(share, theirs, key)
        sent = named_leaves(theirs, key)
        return substitutes.map_named(lambda name, _: share(name, sent[name]), arguments[key], key)

    return {key: argument(key, theirs) for key, theirs in sent_slots.items()}

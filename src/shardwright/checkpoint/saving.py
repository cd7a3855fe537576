"""`sw.save`: each rank writes its shards to a file of its own, and then rank 0 commits them."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwright.checkpoint import kinds, stock
from shardwright.checkpoint.chunks import Chunk, Stored, Writer
from shardwright.checkpoint.folder import Draft, local_path, stored_tensors
from shardwright.checkpoint.trees import Encoder, Tree, dtype_name
from shardwright.cluster import join
from shardwright.cluster.group import WORLD, as_bytes
from shardwright.errors import Error
from shardwright.runtime.state.distribute import require_valid, slabs_of
from shardwright.runtime.state.tensor import ShardedTensor
from shardwright.runtime.state.writes import settle_zeroing
from shardwright.sharding.boxes import held_boxes, whole
from shardwright.sharding.placement import Box, Partial, splits

_MOST_BOXES = 64
"""A tensor whose shards have more boxes than this is put together first, since each box costs a chunk."""


def save(path: str | os.PathLike[str], /, **state: Any) -> None:
    """Writes a checkpoint to the folder `path`. Call it on all ranks. It changes no state.

    It takes modules, optimizers, parameters, generators, any object with a `state_dict()`, and plain values. Pending
    gradients and the global generators are saved too. A checkpoint that is there already is replaced atomically.
    """
    join()
    WORLD.handshake("sw.save", [])
    rank = WORLD.rank
    with torch.no_grad():
        looked, outlines = WORLD.run_and_gather(lambda: _look_at(path, state))
        target, snapshot = looked
        _require_alike([outline for outline, _ in outlines])
        settle_zeroing([snapshot.tensors[key] for key in sorted(snapshot.tensors)], WORLD)

        def begin() -> Draft:
            with _explained(target):
                return Draft.begin(target)

        draft = dataclasses.replace(WORLD.run_on_first(begin), target=target)
        mine = snapshot if rank == 0 else snapshot.beyond(outlines[0][1], rank)
        try:
            _, parts = WORLD.run_and_gather(lambda: (None, _write(draft, snapshot, mine)))
        except Exception:
            if rank == 0:  # Another rank may have lost contact just as rank 0 goes on to commit its file.
                draft.discard()
            raise
        WORLD.run(lambda: _commit(draft, parts) if rank == 0 else None)


@dataclass(frozen=True)
class _Snapshot:
    """The manifest's entries by section and name, and their tensors."""

    entries: dict[tuple[str, str], dict[str, Tree]]
    tensors: dict[str, torch.Tensor]
    personal: dict[tuple[str, str], Any]
    """The contents of the entries in which ranks may differ, such as a data position."""
    digests: dict[tuple[str, str], str]

    def beyond(self, first_digests: Mapping[tuple[str, str], str], rank: int) -> "_Snapshot":
        """What this rank has to save because rank 0 has it otherwise."""
        encoder, entries = Encoder(), {}
        for place, digest in first_digests.items():
            if self.digests.get(place, digest) != digest:
                entries[place] = {"contents": encoder.encode(self.personal[place], f"rank {rank}'s {'.'.join(place)}")}
        for key in (key for key, tensor in encoder.tensors.items() if isinstance(tensor, ShardedTensor)):
            raise Error(f"{key} is split, within something that differs among the ranks. Pass it by its own keyword.")
        return _Snapshot(entries, encoder.tensors, {}, {})


def _look_at(path: Any, state: Mapping[str, Any]) -> tuple[tuple[Path, _Snapshot], Any]:
    target, encoder = local_path(path), Encoder()
    if not state:
        raise Error("sw.save was given nothing to save. Pass the state by keyword, as in sw.save(path, model=model).")
    entries, personal = {}, {}
    things = {("state", name): thing for name, thing in state.items()}
    things |= {("random", name): generator for name, generator in kinds.global_generators().items()}
    for (section, name), thing in things.items():
        kind, prefix = kinds.kind_of(thing), name if section == "state" else f"random state.{name}"
        parts = _parts_of(thing, kind, state)
        if kind in ("object", "value"):
            personal[section, name] = parts["contents"]
        entries[section, name] = {"kind": kind, "class": type(thing).__name__} | {
            part: encoder.encode(value, prefix if part == "contents" else f"{part} of {prefix}")
            for part, value in parts.items()
        }
    outline = {name: f"a {kinds.kind_of(thing)}" for name, thing in state.items()}
    for key, tensor in encoder.tensors.items():
        if isinstance(tensor, ShardedTensor):
            require_valid(tensor.shard)
            outline[key] = f"a split {tensor.dtype}{list(tensor.shape)}"
    digests = {place: _digest(value) for place, value in personal.items()} if WORLD.size > 1 else {}
    return (target, _Snapshot(entries, encoder.tensors, personal, digests)), (outline, digests)


def _parts_of(thing: Any, kind: str, state: Mapping[str, Any]) -> dict[str, Any]:
    if kind == "module":
        contents = dict(thing.state_dict(keep_vars=True))
        gradients = {key: parameter.grad for key, parameter in thing.named_parameters() if parameter.grad is not None}
        return {"contents": contents, "gradients": gradients, "buffers": kinds.transient_buffers(thing, contents)}
    if kind == "parameter":
        return {"contents": thing, "gradients": {"": thing.grad} if thing.is_leaf and thing.grad is not None else {}}
    if kind == "optimizer":
        contents, parameters = kinds.optimizer_contents(thing), kinds.parameters_of(thing)
        names = dict(enumerate(kinds.parameter_names(thing, state) or ()))
        contents["state"] = {names.get(number, number): own for number, own in contents["state"].items()}
        contents["param_groups"] = [
            {**group, "params": [names.get(number, number) for number in group["params"]]}
            for group in contents["param_groups"]
        ]
        return {"contents": contents, "shapes": [list(parameter.shape) for parameter in parameters]}
    access = kinds.access_to(thing)
    return {"contents": access.get() if access else thing}


def _digest(value: Any) -> str:
    encoder = Encoder()
    digest = hashlib.sha256(json.dumps(encoder.encode(value, "")).encode())
    for tensor in encoder.tensors.values():
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        if not isinstance(tensor, ShardedTensor):
            digest.update(as_bytes(tensor.cpu().resolve_conj().resolve_neg().contiguous()).numpy().data)
    return digest.hexdigest()


def _require_alike(outlines: Sequence[Mapping[str, str]]) -> None:
    for rank, outline in enumerate(outlines):
        for key in {**outlines[0], **outline}:
            if outlines[0].get(key) != outline.get(key):
                first, other = (each.get(key, "absent or whole") for each in (outlines[0], outline))
                raise Error(
                    f"sw.save was given different state: {key} is {first} on rank 0, but {other} on rank {rank}."
                )


@dataclass(frozen=True)
class _Part:
    """What one rank wrote."""

    file: str
    size: int
    entries: dict[tuple[str, str], dict[str, Tree]]
    tensors: dict[str, dict[str, Any]]
    stock: dict[stock.Route, stock.TensorKey | Chunk]


def _write(draft: Draft, shared: _Snapshot, mine: _Snapshot) -> _Part:
    """Collective. Of a tensor that is whole, rank 0's values are saved: they are the ones that a step would use."""
    rank = WORLD.rank
    split = sorted(
        ((key, x) for key, x in shared.tensors.items() if isinstance(x, ShardedTensor)), key=lambda pair: pair[0]
    )
    plain = [(key, x) for key, x in mine.tensors.items() if not isinstance(x, ShardedTensor)]
    tensors, items = {}, {}
    with _explained(draft.target), Writer(draft.data_file(rank)) as writer:
        for turn, (key, tensor) in enumerate([*split, *plain]):
            boxes = _my_boxes(tensor, turn) if isinstance(tensor, ShardedTensor) else [(whole(tensor.shape), tensor)]
            chunks = [chunk for box, values in boxes if values.numel() for chunk in writer.add_box(box, values)]
            tensors[key] = {"shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype), "chunks": chunks}
        if rank == 0:
            trees = {name: entry["contents"] for (section, name), entry in mine.entries.items() if section == "state"}
            for route, value in stock.flattened(trees).items():
                items[route] = value if isinstance(value, stock.TensorKey) else writer.add(value)
    return _Part(writer.path.name, writer.size, mine.entries, tensors, items)


def _my_boxes(tensor: ShardedTensor, turn: int) -> Iterable[tuple[Box, torch.Tensor]]:
    """Collective. What this rank writes of a split tensor. Ranks that have the same values take turns."""
    shard, (rank, size), shape = tensor.shard, (WORLD.rank, WORLD.size), tuple(tensor.shape)
    is_partial = any(isinstance(entry, Partial) for entry in shard.placement)
    if is_partial or any(split.outer > _MOST_BOXES for split in splits(shard.placement)):
        return (slab for slab in slabs_of(tensor, tensor.shard.name, WORLD) if turn % size == rank)
    if rank not in shard.mesh.ranks:
        return []
    at = shard.mesh.coordinates(rank)
    for entry, member, members in zip(shard.placement, at, shard.mesh.shape, strict=True):
        if entry is None:
            turn, chosen = divmod(turn, members)
            if member != chosen:
                return []
    return [(box, shard.local[index]) for box, index in held_boxes(shape, shard.placement, at)]


def _commit(draft: Draft, parts: Sequence[_Part]) -> None:
    files = {part.file: part.size for part in parts}
    manifest: dict[str, Any] = {"ranks": len(parts), "state": {}, "random": {}, "files": files, "tensors": {}}
    for rank, part in enumerate(parts):
        for (section, name), entry in part.entries.items():
            if rank == 0:
                manifest[section][name] = entry
            else:
                manifest[section][name].setdefault("others", {})[str(rank)] = entry["contents"]
        for key, record in part.tensors.items():
            manifest["tensors"].setdefault(key, {**record, "chunks": []})["chunks"] += record["chunks"]
    try:
        stored = stored_tensors(draft.target, manifest)  # It checks that the shards add up.
    except Error:
        draft.discard()
        raise
    items: dict[stock.Route, Stored | Chunk] = {
        route: item if isinstance(item, Chunk) else stored[item] for route, item in parts[0].stock.items()
    }
    with _explained(draft.target):
        draft.commit(manifest, lambda digest: stock.metadata(items, digest))


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        unshared = isinstance(error, FileNotFoundError) and WORLD.rank > 0
        advice = " Every rank has to pass the same folder, on a file system that they all share." * unshared
        raise Error(
            f"Could not save to {target}: {error.strerror or error}.{advice} "
            "The state, and any checkpoint that was there, are as they were."
        ) from error

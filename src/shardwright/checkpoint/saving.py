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

from shardwright.checkpoint import stateful
from shardwright.checkpoint.chunks import Chunk, ChunkWriter, KeyPath, StoredTensor, TensorKey, dcp_items, dcp_metadata
from shardwright.checkpoint.encoding import Encoder, Tree, dtype_name
from shardwright.checkpoint.folder import Draft, local_path, stored_tensors
from shardwright.cluster.group import Group, as_bytes
from shardwright.errors import Error
from shardwright.runtime.state.distribute import require_valid, slabs_of
from shardwright.runtime.state.tensor import ShardedTensor
from shardwright.runtime.state.writes import settle_zeroing
from shardwright.sharding.boxes import held_boxes, whole
from shardwright.sharding.placement import Box, Partial, splits

_MOST_BOXES = 64
"""A tensor whose shards have more boxes than this is put together first, since each box costs a chunk."""


def save(path: str | os.PathLike[str], /, **state: object) -> None:
    """Writes a checkpoint to the folder `path`. Call it on all ranks. It changes no state.

    It takes modules, optimizers, parameters, generators, any object with a `state_dict()`, and plain values. Pending
    gradients and the global generators are saved too. A checkpoint that is there already is replaced atomically.
    Split modules, optimizers and tensors are saved by the ranks that hold them. To save only other things on a
    subgroup, pass it as `group=`.
    """
    group = stateful.open_call("sw.save", state)
    rank = group.rank
    with torch.no_grad():
        looked, outlines = group.run_and_gather(lambda: _collect(path, state, group))
        target, contents = looked
        _require_alike([outline for outline, _ in outlines])
        settle_zeroing([contents.tensors[key] for key in sorted(contents.tensors)], group)

        def begin() -> Draft:
            with _explained(target):
                return Draft.begin(target)

        draft = dataclasses.replace(group.run_on_first(begin), target=target)
        mine = contents if rank == 0 else contents.differences(outlines[0][1], rank)
        try:
            _, parts = group.run_and_gather(lambda: (None, _write(draft, contents, mine, group)))
        except Exception:
            if rank == 0:  # Another rank may have lost contact just as rank 0 goes on to commit its file.
                draft.discard()
            raise
        group.run(lambda: _commit(draft, parts) if rank == 0 else None)


@dataclass(frozen=True)
class _Contents:
    """The manifest's entries by section and name, and their tensors."""

    entries: dict[tuple[str, str], dict[str, Tree]]
    tensors: dict[str, torch.Tensor]
    per_rank: dict[tuple[str, str], Any]
    """The contents of the entries in which ranks may differ, such as a data position."""
    digests: dict[tuple[str, str], str]

    def differences(self, first_digests: Mapping[tuple[str, str], str], rank: int) -> "_Contents":
        """What this rank has to save because it differs from rank 0's."""
        encoder, entries = Encoder(), {}
        for place, digest in first_digests.items():
            if self.digests.get(place, digest) != digest:
                entries[place] = {"contents": encoder.encode(self.per_rank[place], f"rank {rank}'s {'.'.join(place)}")}
        for key in (key for key, tensor in encoder.tensors.items() if isinstance(tensor, ShardedTensor)):
            raise Error(f"{key} is split, within something that differs among the ranks. Pass it by its own keyword.")
        return _Contents(entries, encoder.tensors, {}, {})


def _collect(path: object, state: Mapping[str, object], group: Group) -> tuple[tuple[Path, _Contents], Any]:
    target, encoder = local_path(path), Encoder()
    if not state:
        raise Error("sw.save was given nothing to save. Pass the state by keyword, as in sw.save(path, model=model).")
    entries, per_rank = {}, {}
    things = {("state", name): thing for name, thing in state.items()}
    things |= {("random", name): generator for name, generator in stateful.global_generators().items()}
    for (section, name), thing in things.items():
        kind, prefix = stateful.kind_of(thing), name if section == "state" else f"random state.{name}"
        parts = _parts_of(thing, kind, state)
        if kind in ("object", "value"):
            per_rank[section, name] = parts["contents"]
        entries[section, name] = {"kind": kind, "class": type(thing).__name__} | {
            part: encoder.encode(value, prefix if part == "contents" else f"{part} of {prefix}")
            for part, value in parts.items()
        }
    outline = {name: f"a {stateful.kind_of(thing)}" for name, thing in state.items()}
    for key, tensor in encoder.tensors.items():
        if isinstance(tensor, ShardedTensor):
            require_valid(tensor.shard)
            outline[key] = f"a split {tensor.dtype}{list(tensor.shape)}"
    digests = {place: _digest(value) for place, value in per_rank.items()} if group.size > 1 else {}
    return (target, _Contents(entries, encoder.tensors, per_rank, digests)), (outline, digests)


def _parts_of(thing: Any, kind: str, state: Mapping[str, Any]) -> dict[str, Any]:
    if kind == "module":
        contents = dict(thing.state_dict(keep_vars=True))
        gradients = {key: parameter.grad for key, parameter in thing.named_parameters() if parameter.grad is not None}
        return {"contents": contents, "gradients": gradients, "buffers": stateful.transient_buffers(thing, contents)}
    if kind == "parameter":
        return {"contents": thing, "gradients": {"": thing.grad} if thing.is_leaf and thing.grad is not None else {}}
    if kind == "optimizer":
        contents, parameters = stateful.optimizer_contents(thing), stateful.parameters_of(thing)
        names = dict(enumerate(stateful.parameter_names(thing, state) or ()))
        contents["state"] = {names.get(number, number): own for number, own in contents["state"].items()}
        contents["param_groups"] = [
            {**group, "params": [names.get(number, number) for number in group["params"]]}
            for group in contents["param_groups"]
        ]
        return {"contents": contents, "shapes": [list(parameter.shape) for parameter in parameters]}
    access = stateful.access_to(thing)
    return {"contents": access.get() if access else thing}


def _digest(value: object) -> str:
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
class _RankFile:
    """What one rank wrote."""

    file: str
    size: int
    entries: dict[tuple[str, str], dict[str, Tree]]
    tensors: dict[str, dict[str, Any]]
    dcp: dict[KeyPath, TensorKey | Chunk]


def _write(draft: Draft, shared: _Contents, mine: _Contents, group: Group) -> _RankFile:
    """Collective. Of a tensor that is whole, rank 0's values are saved: they are the ones that a step would use."""
    rank = group.rank
    split = sorted(
        ((key, x) for key, x in shared.tensors.items() if isinstance(x, ShardedTensor)), key=lambda pair: pair[0]
    )
    plain = [(key, x) for key, x in mine.tensors.items() if not isinstance(x, ShardedTensor)]
    tensors, items = {}, {}
    with _explained(draft.target, rank), ChunkWriter(draft.data_file(rank)) as writer:
        for turn, (key, tensor) in enumerate([*split, *plain]):
            boxes = (
                _boxes_to_write(tensor, turn) if isinstance(tensor, ShardedTensor) else [(whole(tensor.shape), tensor)]
            )
            chunks = [chunk for box, values in boxes if values.numel() for chunk in writer.add_box(box, values)]
            tensors[key] = {"shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype), "chunks": chunks}
        if rank == 0:
            trees = {name: entry["contents"] for (section, name), entry in mine.entries.items() if section == "state"}
            for route, value in dcp_items(trees).items():
                items[route] = value if isinstance(value, TensorKey) else writer.add(value)
    return _RankFile(writer.path.name, writer.size, mine.entries, tensors, items)


def _boxes_to_write(tensor: ShardedTensor, turn: int) -> Iterable[tuple[Box, torch.Tensor]]:
    """Collective. What this rank writes of a split tensor. Ranks that have the same values take turns."""
    shard, shape = tensor.shard, tuple(tensor.shape)
    rank, size = shard.group.rank, shard.group.size
    is_partial = any(isinstance(entry, Partial) for entry in shard.placement)
    if is_partial or any(split.outer > _MOST_BOXES for split in splits(shard.placement)):
        return (slab for slab in slabs_of(tensor, shard.name, shard.group) if turn % size == rank)
    if rank not in shard.mesh.ranks:
        return []
    at = shard.mesh.coordinates(rank)
    for entry, member, members in zip(shard.placement, at, shard.mesh.shape, strict=True):
        if entry is None:
            turn, chosen = divmod(turn, members)
            if member != chosen:
                return []
    return [(box, shard.local[index]) for box, index in held_boxes(shape, shard.placement, at)]


def _commit(draft: Draft, parts: Sequence[_RankFile]) -> None:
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
    items: dict[KeyPath, StoredTensor | Chunk] = {
        route: item if isinstance(item, Chunk) else stored[item] for route, item in parts[0].dcp.items()
    }
    with _explained(draft.target):
        draft.commit(manifest, lambda digest: dcp_metadata(items, digest))


@contextlib.contextmanager
def _explained(target: Path, rank: int = 0) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        unshared = isinstance(error, FileNotFoundError) and rank > 0
        advice = " Every rank has to pass the same folder, on a file system that they all share." * unshared
        raise Error(
            f"Could not save to {target}: {error.strerror or error}.{advice} "
            "The state, and any checkpoint that was there, are as they were."
        ) from error

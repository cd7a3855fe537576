"""Describes a checkpoint to `torch.distributed.checkpoint`, under the keys that its own `save` would give."""

import pickle
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch

from shardwright.checkpoint.chunks import Chunk, Stored
from shardwright.checkpoint.trees import Tree, decode
from shardwright.sharding.placement import extents

Route = tuple[str | int, ...]


class TensorKey(str):
    """Stands for a tensor among plain values."""


def flattened(trees: Mapping[str, Tree]) -> dict[Route, Any]:
    """Each tensor's key, and each other value that holds neither tensors nor dictionaries."""
    return dict(_walk({name: decode(tree, TensorKey) for name, tree in trees.items()}, ()))


def _walk(value: Any, route: Route) -> Iterator[tuple[Route, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, (*route, str(key)))
    elif isinstance(value, list | tuple) and not _is_plain(value):
        for position, item in enumerate(value):
            yield from _walk(item, (*route, position))
    else:
        yield route, str(value) if isinstance(value, PurePath) else value


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else not isinstance(value, dict | TensorKey)


def metadata(items: Mapping[Route, Stored | Chunk], save_id: str) -> bytes:
    """The contents of `.metadata`. A chunk by itself holds a plain value."""
    # These take seconds to import. The format names `_StorageInfo`, so PyTorch has to keep it for its own old files.
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    entries: dict[str, Any] = {}
    routes, places = {}, {}
    for route, item in items.items():
        key = ".".join(map(str, route))
        routes[key] = route
        if isinstance(item, Chunk):
            entries[key] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(key)] = _StorageInfo(item.file, item.offset, item.length)
            continue
        boxes: list[dcp.ChunkStorageMetadata] = []
        for chunk in item.chunks:
            corner = torch.Size(start for start, _ in chunk.box)
            places[dcp.MetadataIndex(key, corner, len(boxes))] = _StorageInfo(chunk.file, chunk.offset, chunk.length)
            boxes.append(dcp.ChunkStorageMetadata(corner, torch.Size(extents(chunk.box))))
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(item.dtype), torch.Size(item.shape), boxes)
    return pickle.dumps(dcp.Metadata(entries, routes, places, dcp.StorageMeta(save_id=save_id), "1.0.0"))

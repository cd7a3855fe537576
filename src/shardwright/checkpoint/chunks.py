"""The data files, in the layout of `torch.distributed.checkpoint`, and the metadata through which that reads them.

Each file is a row of chunks as `torch.save` writes them, and a chunk is one box of one tensor.
"""

import contextlib
import io
import os
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import TracebackType
from typing import Any, NamedTuple, Self

import torch

from shardwright.checkpoint.encoding import Tree, decode
from shardwright.errors import Error
from shardwright.ir import Shape
from shardwright.sharding.boxes import SLAB_BYTES, overlap, slabs, within
from shardwright.sharding.placement import Box, extents
from shardwright.torch_internals import dcp_storage_info

_ARCHIVE = b"PK\x03\x04"


class Chunk(NamedTuple):
    file: str
    offset: int
    length: int
    checksum: int
    box: Box


class ChunkWriter:
    """One rank's file. After a failure it writes no more, and raises on leaving: the ranks have to stay in step."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._file: io.BufferedWriter | None = None
        self._failure: OSError | None = None

    def __enter__(self) -> Self:
        try:
            self._file = self.path.open("xb")
        except OSError as error:
            self._failure = error
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._file is not None:
            with self._file as file:
                file.flush()
                os.fsync(file.fileno())
        if self._failure is not None and error is None:
            raise self._failure

    def add_box(self, box: Box, values: torch.Tensor) -> list[Chunk]:
        # A view would take its whole storage with it.
        return [
            self.add(
                torch.empty(extents(slab), dtype=values.dtype, device="cpu").copy_(values[within(slab, box)]), slab
            )
            for slab in slabs(box, SLAB_BYTES // values.element_size())
        ]

    def add(self, value: object, box: Box = ()) -> Chunk:
        buffer = io.BytesIO()
        torch.save(value, buffer)
        data = buffer.getbuffer()
        try:
            if self._file is not None and self._failure is None:
                self._file.write(data)
        except OSError as error:
            self._failure = error
        self.size += len(data)
        return Chunk(self.path.name, self.size - len(data), len(data), zlib.crc32(data), box)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a checkpoint."""

    folder: Path
    key: str
    shape: Shape
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]

    def check(self, wanted: Sequence[Box]) -> None:
        for chunk in self._overlapping(wanted):
            self._read(chunk)

    def pieces(self, wanted: Sequence[Box]) -> Iterator[tuple[Box, torch.Tensor]]:
        for chunk in self._overlapping(wanted):
            yield chunk.box, self._read(chunk)

    def _overlapping(self, wanted: Sequence[Box]) -> list[Chunk]:
        return [chunk for chunk in self.chunks if any(overlap(chunk.box, box) is not None for box in wanted)]

    def _read(self, chunk: Chunk) -> torch.Tensor:
        with (self.folder / chunk.file).open("rb") as file:
            file.seek(chunk.offset)
            data = file.read(chunk.length)
        if zlib.crc32(data) != chunk.checksum:
            raise Error(f"{self.folder / chunk.file} is damaged: the bytes of {self.key} fail their checksum.")
        values = None
        if data.startswith(_ARCHIVE):  # `torch.load` would take anything else for one of its older formats.
            with contextlib.suppress(pickle.UnpicklingError):
                values = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if type(values) is not torch.Tensor or (values.shape, values.dtype) != (extents(chunk.box), self.dtype):
            raise Error(f"{self.folder / chunk.file} is damaged: it has something else in place of {self.key}.")
        return values


KeyPath = tuple[str | int, ...]


class TensorKey(str):
    """Stands for a tensor among plain values."""


def dcp_items(trees: Mapping[str, Tree]) -> dict[KeyPath, Any]:
    """By the keys that DCP's own `save` would give: each tensor's key, and each value that holds no tensor or
    dictionary.
    """
    return dict(_walk({name: decode(tree, TensorKey) for name, tree in trees.items()}, ()))


def _walk(value: object, route: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, (*route, str(key)))
    elif isinstance(value, list | tuple) and not _is_plain(value):
        for position, item in enumerate(value):
            yield from _walk(item, (*route, position))
    else:
        yield route, str(value) if isinstance(value, PurePath) else value


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else not isinstance(value, dict | TensorKey)


def dcp_metadata(items: Mapping[KeyPath, StoredTensor | Chunk], save_id: str) -> bytes:
    """The contents of `.metadata`. A chunk by itself holds a plain value."""
    from torch.distributed.checkpoint import metadata as dcp  # It takes seconds to import.

    entries: dict[str, Any] = {}
    routes, places = {}, {}
    for route, item in items.items():
        key = ".".join(map(str, route))
        routes[key] = route
        if isinstance(item, Chunk):
            entries[key] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(key)] = dcp_storage_info(item.file, item.offset, item.length)
            continue
        boxes: list[dcp.ChunkStorageMetadata] = []
        for chunk in item.chunks:
            corner = torch.Size(start for start, _ in chunk.box)
            places[dcp.MetadataIndex(key, corner, len(boxes))] = dcp_storage_info(
                chunk.file, chunk.offset, chunk.length
            )
            boxes.append(dcp.ChunkStorageMetadata(corner, torch.Size(extents(chunk.box))))
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(item.dtype), torch.Size(item.shape), boxes)
    return pickle.dumps(dcp.Metadata(entries, routes, places, dcp.StorageMeta(save_id=save_id), "1.0.0"))

"""The data files. Each is a row of chunks as `torch.save` writes them, and a chunk is one box of one tensor."""

import contextlib
import io
import os
import pickle
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

import torch

from shardwright.errors import Error
from shardwright.ir import Shape
from shardwright.sharding.boxes import SLAB_BYTES, overlap, slabs, within
from shardwright.sharding.placement import Box, extents

_ARCHIVE = b"PK\x03\x04"


class Chunk(NamedTuple):
    file: str
    offset: int
    length: int
    checksum: int
    box: Box


class Writer:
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

    def add(self, value: Any, box: Box = ()) -> Chunk:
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
class Stored:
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

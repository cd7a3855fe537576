"""Makes sure that all ranks read the same bytes, where each host may have a copy of its own."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardwright.cluster.group import WORLD
from shardwright.cluster.memory import machine_identity
from shardwright.errors import Error

BLOCK_BYTES = 16 << 20


class Stamp(NamedTuple):
    """Ranks with equal stamps see one and the same file."""

    name: str
    size: int
    machine: str
    device: int
    inode: int
    modified: int


def stamp(file: Path) -> Stamp:
    status = os.stat(file)
    return Stamp(file.name, status.st_size, machine_identity(), status.st_dev, status.st_ino, status.st_mtime_ns)


def require_same(files: Sequence[Path], stamps: Sequence[Sequence[Stamp]]) -> None:
    """Collective. `stamps` has each rank's. Each copy is hashed once, in blocks that its readers deal among them."""
    rank = WORLD.rank
    for peer, theirs in enumerate(stamps):
        first, other = ([(each.name, each.size) for each in row] for row in (stamps[0], theirs))
        if first != other:
            raise _differs(min(set(first) ^ set(other), default=("order of files", 0))[0], peer)

    def hash_share() -> tuple[None, dict[tuple[int, int], bytes]]:
        blocks: list[tuple[int, int]] = []
        for number, own in enumerate(stamps[rank]):
            readers = [peer for peer, theirs in enumerate(stamps) if theirs[number] == own]
            if len(readers) < len(stamps):
                starts = range(0, own.size, BLOCK_BYTES)[readers.index(rank) :: len(readers)]
                blocks += [(number, start) for start in starts]
        return None, {(number, start): _digest(files[number], start) for number, start in blocks}

    seen: dict[tuple[int, int], tuple[int, bytes]] = {}
    for peer, digests in enumerate(WORLD.run_and_gather(hash_share)[1]):
        for block, digest in digests.items():
            earlier, expected = seen.setdefault(block, (peer, digest))
            if digest != expected:
                raise _differs(files[block[0]].name, peer, earlier)


def require_unchanged(files: Sequence[Path], stamps: Sequence[Stamp]) -> None:
    for file, before in zip(files, stamps, strict=True):
        if not file.exists() or stamp(file) != before:
            raise Error(f"{file} changed while it was being read, so the state may mix two revisions. Load it again.")


def _digest(path: Path, start: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(BLOCK_BYTES)).digest()
    except OSError as error:
        raise Error(f"Could not read {path}: {error.strerror}.") from error


def _differs(name: str, rank: int, other: int = 0) -> Error:
    return Error(
        f"sw.load finds another {name} on rank {rank} than on rank {other}. Give every host the same revision of the "
        "folder. Nothing was loaded."
    )

"""The disk cache for kernels and plans: atomic, checksummed and bounded in size.

An entry is one file that holds a checksum and then the data. It is written under a temporary name and renamed, so
processes can share a folder without locks. The cache never fails its caller: what cannot be read is a miss, and what
cannot be written is dropped.
"""

import contextlib
import hashlib
import os
import re
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from shardwright.files import atomic_write

SIZE_LIMIT = 1 << 30
"""Bytes of entries that a folder keeps. Each process may add a sixteenth of this between two checks."""

_CHECKSUM_SIZE = 64
_KIND = re.compile(r"[\w-]+")
# The folder may be shared with other files. Nothing is counted or deleted unless it has a name like this.
_ENTRY_NAME = re.compile(rf"(?P<kind>{_KIND.pattern})\.[0-9a-f]{{64}}(\.[0-9a-f]{{32}})?\.shardwright")

_bytes_until_trim: dict[Path, int] = {}
_unwritable_folders: set[Path] = set()


@dataclass(frozen=True)
class CacheUsage:
    """How many entries of one kind the cache holds, and their size in bytes."""

    entries: int
    size: int


@dataclass(frozen=True)
class _CacheFile:
    path: Path
    kind: str
    size: int
    last_used: int


def folder() -> Path:
    """Where the cache is now. The folder need not exist."""
    chosen = os.environ.get("SHARDWRIGHT_CACHE") or platformdirs.user_cache_dir("shardwright")
    return Path(os.path.expanduser(chosen))


def digest(*parts: str | bytes) -> str:
    """A key for `parts`, in 64 hexadecimal digits. Where one part ends and the next begins matters."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


def load(kind: str, key: str) -> bytes | None:
    """The data stored under `kind` and `key`, or None if the entry is absent or damaged."""
    path = _entry_path(kind, key)
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, data = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    if checksum != _checksum(path, data):
        return None
    with contextlib.suppress(OSError):  # A read-only cache still serves what it has.
        os.utime(path)
    return data


def store(kind: str, key: str, data: bytes) -> None:
    """Keep `data` under `kind` and `key`. If the folder cannot be written, warn once and go on without."""
    path = _entry_path(kind, key)
    content = _checksum(path, data) + data
    # A killed writer leaves its draft behind. That is named like an entry, so it is evicted like one.
    draft = path.with_suffix(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The draft is gone if another process has just cleared the cache.
        with contextlib.suppress(FileNotFoundError), atomic_write(path, draft=draft, durable=False):
            draft.write_bytes(content)
    except OSError as error:
        _warn_once(path.parent, error)
    else:
        _keep_within_limit(path.parent, len(content))


def usage() -> dict[str, CacheUsage]:
    """What the cache holds, by kind."""
    sizes: dict[str, list[int]] = {}
    for entry in _entries(folder()):
        sizes.setdefault(entry.kind, []).append(entry.size)
    return {kind: CacheUsage(len(sizes[kind]), sum(sizes[kind])) for kind in sorted(sizes)}


def clear() -> None:
    """Delete every entry that can be deleted. Other files in the folder stay, and running processes are unharmed."""
    for entry in _entries(folder()):
        _delete(entry.path)


def _entry_path(kind: str, key: str) -> Path:
    if not _KIND.fullmatch(kind):
        raise ValueError(f"a kind of cache entry is made of letters, digits, '_' and '-', unlike {kind!r}")
    return folder() / f"{kind}.{digest(key)}.shardwright"


def _checksum(path: Path, data: bytes) -> bytes:
    """Covers the name too, so that sound data under the wrong name is a miss."""
    return digest(path.name, data).encode()


def _warn_once(root: Path, error: OSError) -> None:
    if root not in _unwritable_folders:
        _unwritable_folders.add(root)
        warnings.warn(
            f"Cannot write to the cache in {root} ({error.strerror}), so the next run will plan and compile again. "
            "Set SHARDWRIGHT_CACHE to a writable folder with free space.",
            stacklevel=3,
        )


def _keep_within_limit(root: Path, bytes_written: int) -> None:
    """Evict the least recently used entries. Listing a folder is slow, so do it at the first write and then seldom."""
    _bytes_until_trim[root] = _bytes_until_trim.get(root, 0) - bytes_written
    if _bytes_until_trim[root] > 0:
        return
    _bytes_until_trim[root] = SIZE_LIMIT // 16
    entries = sorted(_entries(root), key=lambda entry: entry.last_used)
    excess = sum(entry.size for entry in entries) - SIZE_LIMIT
    for entry in entries:
        if excess <= 0:
            break
        _delete(entry.path)
        excess -= entry.size


def _entries(root: Path) -> list[_CacheFile]:
    try:
        names = os.listdir(root)
    except OSError:
        return []
    entries = []
    for name in names:
        if match := _ENTRY_NAME.fullmatch(name):
            with contextlib.suppress(OSError):  # Another process may evict it first.
                status = (root / name).lstat()
                entries.append(_CacheFile(root / name, match["kind"], status.st_size, status.st_mtime_ns))
    return entries


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

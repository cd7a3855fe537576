"""Atomic writes: a reader sees the old file or folder or the new one, never a part."""

import contextlib
import ctypes
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from shardwright.errors import Error


@contextlib.contextmanager
def atomic_write(target: Path, *, draft: Path | None = None, durable: bool = True) -> Iterator[Path]:
    """Yields an unused path beside `target`. The file or folder that the block makes there then replaces `target`.

    If the block raises, the draft is removed and `target` is untouched. Several processes may write one file at once.
    A killed writer leaves its draft behind, so a caller that tidies up later can choose the `draft` path. A `durable`
    write reaches the disk before it replaces anything, and so survives a power cut.
    """
    draft = draft or _unused_path(target)
    try:
        yield draft
        if durable:
            for path in (*draft.rglob("*"), draft):
                sync(path)
        if draft.is_dir() and target.is_dir():
            _swap_folders(draft, target)
        else:
            os.replace(draft, target)
        if durable:
            sync(target.parent)
    finally:
        with contextlib.suppress(OSError):
            shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink()


def replace_file(path: Path, text: str, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Writes a file that a user has named, atomically, and never over a file of another `kind`."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not (target.is_file() and (target.stat().st_size == 0 or is_of_kind(target))):
            raise Error(f"{path} exists and is not a {kind}, so it would be lost. Remove it, or name another file.")
        with atomic_write(target) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"{path}: cannot write the {kind}: {error.strerror}") from error


def sync(path: Path) -> None:
    """Flushes a file's data, or a folder's names, to the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Not every file system can sync a folder.
            raise


def _unused_path(sibling: Path) -> Path:
    return sibling.parent / f".shardwright-{uuid.uuid4().hex}.tmp"


def _swap_folders(first: Path, second: Path) -> None:
    """Linux swaps in one step on most file systems. Elsewhere, `second` is absent for a moment."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    at_fdcwd, rename_exchange = -100, 2
    if rename is not None and rename(at_fdcwd, bytes(first), at_fdcwd, bytes(second), rename_exchange) == 0:
        return
    former = second.rename(_unused_path(second))
    try:
        first.rename(second)
    except BaseException:
        former.rename(second)
        raise
    former.rename(first)

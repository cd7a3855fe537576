"""Writes a file that a user has named: whole or not at all, and never over a file of another kind."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path

from shardwright.errors import Error


def replace_file(path: Path, text: str, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Readers see the old file or the new one, never a part, even if several ranks write at once."""
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if target.exists() and not (target.is_file() and (target.stat().st_size == 0 or is_of_kind(target))):
            raise Error(f"{path} exists and is not a {kind}, so it would be lost. Remove it, or name another file.")
        file = temporary.open("x", encoding="utf-8")
        try:
            with file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"{path}: cannot write the {kind}: {error.strerror}") from error

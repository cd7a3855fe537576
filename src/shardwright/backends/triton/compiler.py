"""Hands generated source to Triton's compiler, and keeps what that makes of it in our cache."""

import contextlib
import functools
import io
import linecache
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

from shardwright import cache

EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
"""Compiler options that keep arithmetic as written, so that replicas round alike: no multiplication is contracted with
an addition, and no subnormal number is flushed to zero."""


@functools.cache
def load(source: str) -> Any:
    """The function `kernel` that the source defines. Equal sources give the same function, which is compiled once."""
    file_name = f"<shardwright kernel {cache.digest(source)[:16]}>"
    # Triton reads a function's text through `inspect`, which looks here before it looks for a file.
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    names: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, file_name, "exec"), names)
    return names["kernel"]


@contextlib.contextmanager
def through_our_cache() -> Iterator[None]:
    """Meanwhile, Triton looks up and stores kernels in `shardwright.cache`, which is checksummed and bounded."""
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        triton.knobs.cache.manager_class = _CacheManager
        yield


class _CacheManager(FileCacheManager):  # type: ignore[misc]
    """A group is all the files of one kernel, from its source to its binary. Triton's key covers the target too."""

    def get_group(self, filename: str) -> dict[str, str] | None:
        data = cache.load("triton", cache.digest(self.key, filename))
        if data is None:
            return None
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {name: self.put(archive.read(name), name) for name in archive.namelist()}

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, path in group.items():
                archive.write(path, name)
        cache.store("triton", cache.digest(self.key, filename), data.getvalue())

"""How every kernel is compiled: with exact arithmetic, and through Shardwright's cache."""

import contextlib
import io
import tempfile
import zipfile
from collections.abc import Iterator

import triton
from triton.runtime.cache import FileCacheManager

from shardwright import cache

EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
"""Compiler options that keep arithmetic as written, so that replicas round alike: no multiplication is contracted with
an addition, and no subnormal number is flushed to zero."""


@contextlib.contextmanager
def through_our_cache() -> Iterator[None]:
    """In this context, Triton looks up and stores kernels in `shardwright.cache`, which is checksummed and bounded."""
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

"""Counts the tensor memory of one system among several that share a process.

The process's own size cannot tell systems apart, and Python sees neither DDP's buckets nor a kernel's scratch
tensors. So PyTorch's allocator is replaced, for a while, by one that counts.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.clusters import BenchmarkError

_SOURCE = Path(__file__).with_suffix(".cpp")


@contextmanager
def counting() -> Iterator[Callable[[], int]]:
    """Counts tensors made inside. Yields a function for the most bytes that were live since it was last called."""
    library = ctypes.CDLL(str(counter_library()))
    library.take_peak.restype = ctypes.c_size_t
    library.start()
    try:
        yield library.take_peak
    finally:
        library.stop()


@functools.cache
def counter_library() -> Path:
    """Built once for each PyTorch."""
    home = Path(torch.__file__).parent
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()[:16]
    path = _SOURCE.parent.parent / "build" / f"memory-{key}.so"
    if path.exists():
        return path
    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder) / path.name
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", f"-I{home / 'include'}", _SOURCE]
        command += [f"-L{home / 'lib'}", "-lc10", f"-Wl,-rpath,{home / 'lib'}", "-o", built]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchmarkError(f"counting memory needs a C++ compiler, which CXX may name: {error}") from None
        built.replace(path)
    return path

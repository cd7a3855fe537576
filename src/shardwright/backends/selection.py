"""Picks the back end for a device."""

import functools
import importlib.util
import warnings

import torch

from shardwright.backends.backend import Backend
from shardwright.backends.c.backend import CBackend
from shardwright.backends.c.toolchain import find_toolchain
from shardwright.errors import Error

BACKENDS = ("c", "triton", "reference")


def backend_for(device: torch.device, name: str | None = None) -> Backend | None:
    """The back end of that name, or else the best for the device. None means that every op runs through PyTorch."""
    has_triton = importlib.util.find_spec("triton") is not None
    if name == "triton" or (name is None and device.type == "cuda" and has_triton):
        if not has_triton:
            raise Error('backend="triton" needs Triton. Install it with `pip install triton`.')
        from shardwright.backends.triton import TritonBackend, obstacle  # Triton is optional, and slow to import.

        reason = obstacle(device) if device.type == "cuda" else None
        if reason is None:
            return TritonBackend(device)
        if name == "triton":
            raise Error(f'backend="triton" cannot be used: {reason}. Leave it out to run each op through PyTorch.')
        _warn_once(f"Shardwright runs ops one by one through PyTorch, which is slower, because {reason}.")
        return None
    if name == "c" and device.type != "cpu":
        raise Error(f'backend="c" runs on the CPU, but the function computes on {device}.')
    if name == "reference" or device.type != "cpu":
        return None
    toolchain = find_toolchain()
    if toolchain is not None:
        return CBackend(toolchain)
    if name == "c":
        raise Error('backend="c" needs a working C compiler. Install gcc or clang, or name one in CC.')
    _warn_once(
        "Shardwright found no working C compiler, so ops run one by one through PyTorch, which is slower. "
        "Install gcc or clang, or name one in CC."
    )
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)

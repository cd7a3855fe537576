"""What the Triton tests share: the devices, running a kernel on given tensors, and compiling one for a GPU."""

import types

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from shardwright.backends.triton import TritonBackend
from shardwright.backends.triton.backend import load
from shardwright.backends.triton.codegen import parameters_of, source_of
from shardwright.backends.triton.compilation import EXACT, through_our_cache
from shardwright.backends.triton.tiling import tile
from shardwright.ir.bindings import HINTS

H100 = GPUTarget("cuda", 90, 32)
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
"""The most that a block of threads can have, on each architecture that kernels have to compile for."""

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def run(kernel, tensors, device, settings=None):
    """Runs the kernel with `tensors` in some of its buffers. Returns the contents of those that it writes."""
    backend = TritonBackend(torch.device(device))
    tensors = {buffer: torch.zeros(buffer.size, dtype=buffer.dtype) for buffer in kernel.writes} | tensors
    moved = {buffer: tensor.to(device) for buffer, tensor in tensors.items()}
    [launcher] = backend.build([(kernel, settings or backend.candidates(kernel)[0])])
    launcher(types.SimpleNamespace(sizes=HINTS, flat=lambda buffer: lambda: moved[buffer]))()
    return {buffer: moved[buffer].cpu() for buffer in kernel.writes}


def compile_for(target, kernel, settings):
    """With what Triton's launcher would find out about the arguments: which are multiples of 16."""
    tiling = tile(kernel, settings)
    signature = {name: mangle_type(torch.empty(0, dtype=b.dtype)) for b, name in parameters_of(tiling).items()}
    aligned = range(len(signature) + (kernel.row.size % 16 == 0))
    source = ASTSource(
        load(source_of(tiling)),
        signature | {"rows": "i64" if kernel.row.size >= 2**31 else "i32"},
        attrs={(position,): [["tt.divisibility", 16]] for position in aligned},
    )
    with through_our_cache():
        options = EXACT | {"num_warps": settings["warps"]}
        return triton.compile(source, target=target, options=options)


def kernels_of(function, *arguments):
    """The kernels of a compiled function, each with its settings."""
    return function.lower(*arguments)._local.choices.settings

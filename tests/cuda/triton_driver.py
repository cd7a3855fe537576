"""A driver for Triton that launches kernels in its interpreter, on the stand-in's memory.

Triton's own code binds the arguments, decides when to compile and checks a kernel's needs against the card. Only the
compiler is left out, as it takes about a second for each kernel, unless a test asks for it with `really_compiling`.
"""

import contextlib
import functools
import re
import subprocess
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel, compiler

from shardwright.backends.triton.interpreter import interpreted
from tests.cuda import device

_DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "i1": torch.bool,
    "u1": torch.bool,
}
_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)
_settings = types.SimpleNamespace(compiles=False)


@contextlib.contextmanager
def really_compiling():
    """In this context kernels are compiled for the card, so that they need what they would on a real one."""
    _settings.compiles = True
    try:
        yield
    finally:
        _settings.compiles = False


class _Uncompiled(CompiledKernel):
    def __init__(self, source, target, options):
        self.src, self.name, self.hash, self.kernel = source, source.name, None, b""
        self.metadata = types.SimpleNamespace(
            **options | {"target": target, "warp_size": target.warp_size, "shared": 0}
        )
        self.packed_metadata = self.metadata_group = self.module = self.function = self._run = None


def _compile(source, target=None, options=None, **rest):
    if device.CUDAGraph.capturing:
        raise RuntimeError("a Triton kernel was compiled while a CUDA graph was being captured")
    device.count("compilations")
    return (
        compiler.compile(source, target, options, **rest)
        if _settings.compiles
        else _Uncompiled(source, target, options)
    )


class _Launcher:
    def __init__(self, source, metadata):
        self._run, self._types = interpreted(source.fn), list(source.signature.values())
        self._multiples = {path: dict(facts).get("tt.divisibility", 1) for path, facts in source.attrs.items()}
        self._constants = source.constants

    def __call__(self, x, y, z, stream, function, packed_metadata, launch_metadata, on_enter, on_exit, *arguments):
        if function != torch.cuda.current_device():
            raise RuntimeError("Triton Error [CUDA]: invalid resource handle: the kernel was loaded on another card")
        if any(size > most for size, most in zip((x, y, z), _MOST_PROGRAMS, strict=True)):
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        with device.on_the_card():
            bound = self._bind((), tuple(self._types), arguments)
        device.launch("triton", functools.partial(self._run, (x, y, z), *bound))

    def _bind(self, path, kind, argument):
        if isinstance(kind, tuple):
            parts = enumerate(zip(kind, argument, strict=True))
            return tuple(self._bind((*path, position), *part) for position, part in parts)
        if kind == "constexpr":
            assert argument == self._constants[path], f"argument {path} is not what the kernel was compiled for"
            return argument
        position = path[0]
        value = argument.data_ptr() if hasattr(argument, "data_ptr") else argument
        if path in self._multiples and value % self._multiples[path]:
            raise RuntimeError(f"CUDA error: misaligned address (argument {position})")
        if not kind.startswith("*"):
            return argument
        if not value:
            return torch.empty(0, dtype=_DTYPES[kind[1:]])
        index, memory = device.memory_at(value)
        if index not in (torch.cuda.current_device(), -1):
            raise ValueError(f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)")
        return memory.view(_DTYPES[kind[1:]])


def _registers(binary):
    """For each thread."""
    if not binary:
        return 32
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"REG:(\d+)", usage)[1])


class _Driver:
    launcher_cls = _Launcher

    def __init__(self):
        self.utils = self

    def get_current_device(self):
        return torch.cuda.current_device()

    def get_current_stream(self, index):
        return torch._C._cuda_getCurrentRawStream(index)

    def get_current_target(self):
        major, minor = torch.cuda.get_device_capability()
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_device_properties(self, index):
        return {"max_shared_mem": device.card(index).shared_memory}

    def load_binary(self, name, binary, shared, index):
        """The module, the function, its registers and spills, and the most threads that a block of it can have."""
        registers = _registers(binary)
        return name, index, registers, 0, min(1024, device.card(index).registers // registers)

    def unload_module(self, module):
        pass


def install():
    triton.runtime.driver.set_active(_Driver())
    triton.compiler.compile = _compile
    if hasattr(compiler, "max_shared_mem"):
        compiler.max_shared_mem = compiler.max_shared_mem.__wrapped__  # Tests change the cards.

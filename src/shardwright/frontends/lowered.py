"""What `lower` returns: each stage of the pipeline, for a person to read."""

import os
from functools import cached_property
from pathlib import Path

from shardwright.capture import Captured, Frame, capture
from shardwright.errors import Error
from shardwright.export import pack, write_folder
from shardwright.export.packing import STALE
from shardwright.export.values import require
from shardwright.frontends.binding import ArgumentBinder
from shardwright.frontends.faults import stage
from shardwright.frontends.options import KernelOptions
from shardwright.frontends.pipeline import build_local_program
from shardwright.fuse.printer import format_kernel
from shardwright.ir import Program
from shardwright.plan import Plan
from shardwright.profiling.profile import Profile, profile
from shardwright.runtime import Arena
from shardwright.runtime.runner import LocalProgram, Target
from shardwright.schedule.printer import buffer_names, format_schedule


class Kernels(tuple[str, ...]):
    """The source of each kernel that one rank launches, in order. As text, each follows its loop nest."""

    nests: tuple[str, ...] = ()

    def __str__(self) -> str:
        pairs = enumerate(zip(self.nests, self, strict=True))
        return "\n".join(f"==== kernel {number}\n{nest}\n\n{source}" for number, (nest, source) in pairs)


class Lowered:
    def __init__(self, name: str, first: Captured, frame: Frame, target: Target, options: KernelOptions) -> None:
        self._name, self._first, self._frame = name, first, frame
        self._captured, self._target, self._options = first.steady or first, target, options

    @property
    def program(self) -> Program:
        """The step as it was captured, for one device."""
        return self._captured.program

    @property
    def plan(self) -> Plan:
        if self._target.plan is None:
            raise Error("A function that is compiled with sw.jit has no plan. Use sw.parallelize.")
        return self._target.plan

    @cached_property
    def _local(self) -> LocalProgram:
        return build_local_program(self._name, self._captured, self._target, self._options, measures=False)

    @cached_property
    def kernels(self) -> Kernels:
        local = self._local
        names = buffer_names(local.schedule, [value.name for value in self.program.inputs])
        with stage("building", self._name):
            kernels = Kernels(local.backend.source(*each) for each in local.choices.settings.items() if local.backend)
        kernels.nests = tuple(format_kernel(kernel, names.__getitem__) for kernel in local.choices.settings)
        return kernels

    @cached_property
    def schedule(self) -> str:
        """This rank's launches, collectives, waits, allocations and frees in order, with the live bytes."""
        return format_schedule(
            self._local.schedule, self._local.choices.routes, [value.name for value in self.program.inputs]
        )

    def profile(self) -> Profile:
        """Builds this rank's share and times each kernel and library call, on synthetic data of the step's size."""
        local = build_local_program(self._name, self._captured, self._target, self._options)
        with stage("building", self._name):
            executable = local.bind(Arena(self._target.device), self._target.group)
        return profile(executable)

    def export(self, folder: str | os.PathLike[str], *, weights: bool = True) -> None:
        """Writes the function, for one device, as a folder that `sw.Exported.load` runs without the model's code.

        It replaces an earlier export there, and nothing else. Without `weights`, they are given to `load`.
        """
        frame, arguments = self._frame.again(), ArgumentBinder(self._frame.function)
        positional, keywords = arguments.spread(frame.arguments)
        try:
            require(frame.key == self._first.key, STALE)
            # The export takes all that the function was given, even what it never reads.
            captured = (
                capture(frame, arguments.invoke, all_arguments=True)
                if self._first.spec.skips or self._first.sizes
                else self._first
            )
            exported, tensors = pack(captured, frame, positional | keywords, weights)
            ending = "py" if self._options.backend == "triton" or self._target.device.type == "cuda" else "c"
            texts = {f"kernels/{number}.{ending}": source for number, source in enumerate(self.kernels)}
            write_folder(Path(folder), exported, tensors, texts | {"program.txt": f"{self.program}\n"})
        except Error as error:
            raise Error(f"Cannot export to {os.fspath(folder)}: {error}.") from None

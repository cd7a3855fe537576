"""What `lower` returns: each stage of the pipeline, for a person to read."""

from functools import cached_property

from shardwright.capture import Captured
from shardwright.compile.options import KernelOptions
from shardwright.compile.pipeline import Local, Target, localize
from shardwright.errors import Error
from shardwright.ir import Program
from shardwright.plan import Plan


class Kernels(tuple[str, ...]):
    """The source of each kernel that one rank launches, in order."""

    def __str__(self) -> str:
        return "\n".join(self)


class Lowered:
    def __init__(self, captured: Captured, target: Target, options: KernelOptions) -> None:
        self._captured, self._target, self._options = captured, target, options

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
    def _local(self) -> Local:
        return localize(self._captured, self._target, self._options)

    @cached_property
    def kernels(self) -> Kernels:
        backend = self._local.backend
        return Kernels(backend.source(*variant) for variant in self._local.settings.items() if backend)

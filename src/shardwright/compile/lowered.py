"""What `lower` returns: each stage of the pipeline, for a person to read."""

from functools import cached_property

from shardwright.capture import Captured
from shardwright.compile.pipeline import Local, Target, localize
from shardwright.errors import Error
from shardwright.fuse import Kernel
from shardwright.ir import Program
from shardwright.plan import Plan


class Kernels(tuple[str, ...]):
    """The source of each kernel that one rank launches, in order."""

    def __str__(self) -> str:
        return "\n".join(self)


class Lowered:
    def __init__(self, captured: Captured, target: Target) -> None:
        self._captured, self._target = captured, target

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
        return localize(self._captured, self._target)

    @cached_property
    def kernels(self) -> Kernels:
        backend = self._local.backend
        kernels = [action for action in self._local.schedule.actions if isinstance(action, Kernel)]
        return Kernels(backend.source(kernel) for kernel in kernels if backend)

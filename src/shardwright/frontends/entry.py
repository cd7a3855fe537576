"""One compiled program of a function, and how a call's tensors get into it and out of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import torch
import torch.distributed as dist

from shardwright.capture import Captured, Frame
from shardwright.capture.captured import FlatCall
from shardwright.capture.introspection import functorch
from shardwright.cluster.group import WORLD, as_bytes, describe_failure
from shardwright.errors import Error
from shardwright.frontends.batch.rows import RowScatter
from shardwright.frontends.pipeline import Local, Target, traced_program
from shardwright.ops.checks import AssumptionFailed
from shardwright.profiling.chrome_trace import TracedProgram
from shardwright.profiling.timer import StepTimer, segments
from shardwright.runtime import Arena, Executable
from shardwright.runtime.input_checks import InputChecks
from shardwright.runtime.state import distribute, writes
from shardwright.runtime.state.aliases import Alias, alias_of_sharded
from shardwright.runtime.state.tensor import Shard, ShardedTensor, guard_optimizer, make_sharded, placeholder


class Match(NamedTuple):
    """A call that has been checked, with the program that serves it and that program's tensors and host numbers."""

    entry: CacheEntry
    frame: Frame
    given: list[torch.Tensor]
    numbers: Sequence[Any]


class CacheEntry:
    def __init__(self, captured: Captured, target: Target, local: Local | None, arena: Arena) -> None:
        """A rank that the plan leaves idle has no `local` share."""
        self.captured, self.target, self.local = captured, target, local
        self.executable = Executable(local.schedule, local.backend, local.choices, arena, WORLD) if local else None
        self.number = -1
        """The same on all ranks, which compile together."""
        program, first = captured.program, len(captured.layouts)
        self._updated = [position for position in program.updates.values() if position not in captured.boundary.rows]
        self._dealer = RowScatter(captured, target)
        self._split = sorted(captured.boundary.state) if target.splits_state else []
        placements = target.plan.decisions.inputs if target.plan else ()
        self._seats = [
            distribute.StateSpec(program.inputs[position].name, placements[position]) for position in self._split
        ]
        self.trains = target.claim is not None and target.claim.trains
        self.admission = InputChecks(program, self._split, target.splits_state, captured)
        splits = self._split or (target.splits_state and captured.boundary.created)
        self.refusal = "splits its state over the ranks" if splits else captured.graph.refusal
        """Why no gradient can flow back through the results."""
        self.has_graph = self.refusal is None and any(captured.graph.reaches)
        self.stretches = segments(local.schedule) if local else {}
        devices = {*(device for _, device in captured.layouts), *(output.device for output in captured.outputs)}
        self._stays = not target.splits_state and devices <= {target.device}
        """Whether the program takes and gives the caller's tensors as they are."""
        changes = captured.host_updates, captured.assignments, captured.rebound, captured.effects, captured.views
        effects = any(changes) or captured.random or self._updated
        assumes = any(node.op.effectful for node in program.nodes)
        self.is_pure = self._stays and not (effects or assumes or target.plan or self.has_graph or self.refusal)
        """Whether a call only computes its results."""
        self._allocators = self._make_allocators()
        # Host numbers reach the kernels as elements of two small tensors.
        dtypes = [value.dtype for value in program.inputs[first:]]
        self._floats = [position for position, dtype in enumerate(dtypes) if dtype == torch.float64]
        self._integers = [position for position, dtype in enumerate(dtypes) if dtype == torch.int64]
        with torch.inference_mode(False):
            self._stores = [
                torch.zeros(len(dtypes), dtype=d, device=target.device) for d in (torch.float64, torch.int64)
            ]
            self._numbers = [self._stores[dtype == torch.int64][position] for position, dtype in enumerate(dtypes)]

    @functools.cached_property
    def traced(self) -> TracedProgram:
        return traced_program(self.captured, self.target, self.local)

    def _accepts(self, frame: Frame) -> bool:
        """Whether the state that has to stay as it lies is split as this program expects."""
        plan = self.target.plan
        for position in self._split:
            tensor = frame.tensors[self.captured.tensors[position]]
            binds = isinstance(tensor, ShardedTensor) and tensor.shard.binds(self.trains)
            if (
                plan
                and binds
                and not cast(ShardedTensor, tensor).shard.lies(plan.mesh, plan.decisions.inputs[position])
            ):
                return False
        return True

    def match(self, frame: Frame) -> Match | None:
        """For a frame with the program's key. It raises what has to be raised before anything is changed."""
        captured, tensors = self.captured, frame.tensors
        numbers = captured.tape.replay(frame.host_inputs())
        if numbers is None or (self._split and not self._accepts(frame)):
            return None
        if captured.rebound:
            captured.prepare(frame)
        given = [tensors[position] for position in captured.tensors]
        given += captured.constants
        if (own := self._dealer.own(given)) is None:
            return None
        self.admission.check(own)
        return Match(self, frame, given, numbers)

    def run(self, match: Match, seed: int, stopwatch: StepTimer | None, refusal: str | None) -> Any:
        """A call that leaves no graph. Results that have one in eager code refuse their gradient, for a `refusal`."""
        _, frame, given, numbers = match
        if self._split:
            self._split_state(frame, given)
        outputs = self.compute(given, numbers, seed, stopwatch)
        for output, tensor in zip(self.captured.outputs, outputs, strict=True) if refusal else ():
            if output.requires_grad and not isinstance(tensor, ShardedTensor):
                functorch.with_backward([tensor], [_ANCHOR], functools.partial(_refuse_gradient, refusal))
        return self.captured.finish(FlatCall(frame, numbers, outputs), alias_of_sharded)

    def evaluate(self, inputs: Inputs, numbers: Sequence[Any]) -> Any:
        """`run` for a program that `is_pure`, on tensors like those that it has been admitted to before."""
        captured, tensors = self.captured, inputs.tensors
        if self._numbers:
            self._set_numbers([numbers[position] for position in captured.numbers])
        outputs = [allocate() for allocate in self._allocators]
        given = map(tensors.__getitem__, captured.tensors)
        self.executable([*given, *captured.constants, *self._numbers, *outputs])  # type: ignore[misc]
        return captured.result(FlatCall(inputs, numbers, outputs))  # type: ignore[arg-type]

    def compute(
        self, given: list[torch.Tensor], numbers: Sequence[Any], seed: int, stopwatch: StepTimer | None = None
    ) -> list[torch.Tensor]:
        """Overwrites the tensors that the program updates, and gives its other outputs."""
        inputs, device = given, self.target.device
        if not self._stays:
            dealt = self._dealer.deal(given)
            inputs = [x.shard.local if isinstance(x, ShardedTensor) else _moved(x, device) for x in dealt]
        if self._numbers:
            self._set_numbers([*(numbers[position] for position in self.captured.numbers), seed])
        outputs = [allocate() for allocate in self._allocators]
        self._execute(given, [*inputs, *self._numbers, *outputs], stopwatch)
        if self.target.plan is not None:
            self._relay(given, inputs, outputs)
            self._dealer.give_back(given, inputs)
        if self._updated:
            self._note_updates(given, inputs)
        return outputs if self._stays else [self._deliver(*pair) for pair in enumerate(outputs)]

    def _note_updates(self, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        split = []
        with torch.no_grad():
            for position in self._updated:
                if isinstance(tensor := given[position], ShardedTensor):
                    split.append(tensor)
                    continue
                if inputs[position] is not tensor:
                    tensor.copy_(inputs[position])
                if not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)
        writes.note_writes(split)

    def _split_state(self, frame: Frame, given: Sequence[torch.Tensor]) -> None:
        plan, claim = self.target.plan, self.target.claim
        assert plan is not None and claim is not None
        distribute.shard_state(
            [given[position] for position in self._split], self._seats, plan.mesh, self.target.device, claim
        )
        for optimizer in frame.optimizers:
            guard_optimizer(optimizer)

    def _set_numbers(self, values: Sequence[Any]) -> None:
        for store, positions in zip(self._stores, (self._floats, self._integers), strict=True):
            if positions:
                host = store if store.is_cpu else store.cpu()
                host.numpy()[positions] = [values[position] for position in positions]
                if host is not store:
                    store.copy_(host)

    def _make_allocators(self) -> list[Callable[[], torch.Tensor]]:
        captured, device = self.captured, self.target.device
        if self.local is not None:
            windows = self.local.schedule.external[len(captured.program.inputs) :]
            likes = {dtype: torch.empty(0, dtype=dtype, device=device) for dtype in {w.buffer.dtype for w in windows}}
            return [functools.partial(likes[w.buffer.dtype].new_empty_strided, w.shape, w.strides) for w in windows]
        outputs = enumerate(captured.program.outputs[: len(captured.outputs)])
        shapes = [((0,) if n in captured.boundary.created else x.shape, x.dtype) for n, x in outputs]
        return [functools.partial(torch.empty, shape, dtype=dtype, device=device) for shape, dtype in shapes]

    def _execute(
        self, given: Sequence[torch.Tensor], external: Sequence[torch.Tensor], stopwatch: StepTimer | None
    ) -> None:
        """Whatever stops one rank stops all. The state stays valid unless some rank had begun to write it."""
        executable, failure, progress, written = self.executable, None, 0, True
        if not (self.target.splits_state and WORLD.size > 1):
            assert executable is not None
            return executable(external, stopwatch)
        try:
            try:
                if executable is not None:
                    executable(external, stopwatch)
            except Exception as error:
                assert executable is not None
                if executable.failed_in_transit:
                    raise WORLD.lost_contact("in the middle of a step", error) from error
                failure, progress = error, executable.drain()
            failure, written = conclude(failure, progress, executable is not None and executable.overwrote)
            if failure is not None:
                raise failure
        except BaseException:
            for tensor in (given[position] for position in self._updated if written):
                if isinstance(tensor, ShardedTensor):
                    tensor.shard.valid = False
            raise
        return None

    def _relay(self, given: Sequence[torch.Tensor], inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        plan = self.target.plan
        if plan is not None and len(plan.mesh.ranks) < len(plan.cluster):
            whole = [x for position, x in enumerate(outputs) if position not in self.captured.boundary.created]
            whole += [inputs[position] for position in self._updated if not isinstance(given[position], ShardedTensor)]
            relay(plan.mesh.ranks, whole)

    def _deliver(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        captured, plan = self.captured, self.target.plan
        output, name = captured.outputs[position], captured.boundary.created.get(position)
        if name is not None and self.target.splits_state and plan is not None:
            shard = Shard(tensor, plan.mesh, plan.decisions.outputs[position], name, settled=self.target.claim)
            shape = captured.program.outputs[position].shape
            return make_sharded(placeholder(shape, tensor.dtype, output.device).detach(), shard, output.strides)
        return tensor.to(output.device)


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(tensor, Alias):  # It is admitted only if the program leaves it alone.
        return torch.empty(0, device=device)
    return tensor if tensor.device == device else tensor.detach().to(device).contiguous()


def _refuse_gradient(refusal: str | None, *_: Any) -> NoReturn:
    raise Error(
        f"backward() cannot go through the result of a compiled function that {refusal}. Call it inside the function."
    )


_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def conclude(failure: Exception | None, progress: int, overwrote: bool) -> tuple[Exception | None, bool]:
    """The exchange that ends a step. Gives what this rank has to raise, and whether any rank has written state.

    A rank that fails goes on sending zeros, on which others may fail in turn. So the cause is the failure with the
    least `progress`. A `AssumptionFailed` starts the call again, so either all ranks get it or none does.
    """
    rows = WORLD.all_gather_ints([failure is not None, progress, overwrote], "at the end of a step")
    written = any(row[2] for row in rows)
    failures = [(row[1], rank) for rank, row in enumerate(rows) if row[0]]
    if not failures:
        return None, written
    surprised, (least, first) = isinstance(failure, AssumptionFailed), min(failures)
    cause = WORLD.all_gather(failure if surprised else describe_failure(failure))[first]
    if isinstance(cause, AssumptionFailed):
        return cause, written
    return failure if failure and progress == least and not surprised else Error(f"On rank {first}: {cause}"), written


def relay(working: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
    """Gives a step's results to the ranks that its plan leaves idle."""
    rank, size = (WORLD.rank, WORLD.size)
    idle = [peer for peer in range(size) if peer not in working]
    for tensor in tensors:
        if rank == working[0]:
            for peer in idle:
                dist.send(as_bytes(tensor.detach().to(WORLD.transport_device()).contiguous()), peer)
        elif rank in idle:
            arrived = torch.empty(tensor.shape, dtype=tensor.dtype, device=WORLD.transport_device())
            dist.recv(as_bytes(arrived), working[0])
            tensor.detach().copy_(arrived)

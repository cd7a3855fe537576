"""One compiled program of a function, and how a call's tensors get into it and out of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwright.capture import Captured, Frame
from shardwright.capture.captured import Call
from shardwright.compile.pipeline import Local, Target
from shardwright.errors import Error
from shardwright.runtime import Arena, Executable, ranks, state
from shardwright.runtime.hollow import ADVICE, Hollow, Shard, hollow_out, placeholder, watch


class Entry:
    def __init__(self, captured: Captured, target: Target, local: Local | None, arena: Arena) -> None:
        """A rank that the plan leaves idle has no `local` share."""
        self.captured, self.target, self.local = captured, target, local
        self.executable = Executable(local.schedule, local.backend, local.choices, arena) if local else None
        self.number = -1
        """The same on all ranks, which compile together."""
        program, first = captured.program, len(captured.layouts)
        self._updated = list(program.updates.values())
        self._split = sorted(captured.boundary.state) if target.splits_state else []
        # Host numbers reach the kernels as elements of two small tensors.
        dtypes = [value.dtype for value in program.inputs[first:]]
        self._floats = [position for position, dtype in enumerate(dtypes) if dtype == torch.float64]
        self._integers = [position for position, dtype in enumerate(dtypes) if dtype == torch.int64]
        with torch.inference_mode(False):
            self._stores = [
                torch.zeros(len(dtypes), dtype=d, device=target.device) for d in (torch.float64, torch.int64)
            ]
            self._numbers = [self._stores[dtype == torch.int64][position] for position, dtype in enumerate(dtypes)]

    def accepts(self, frame: Frame) -> bool:
        """Whether the state that is split already is split as this program expects."""
        plan = self.target.plan
        for position in self._split:
            tensor = frame.tensors[self.captured.tensors[position]]
            if (
                plan
                and isinstance(tensor, Hollow)
                and not tensor.shard.lies(plan._mesh, plan._decisions.inputs[position])
            ):
                return False
        return True

    def check(self, frame: Frame) -> None:
        """Raises what has to be raised before anything is changed."""
        tensors = self._given(frame)
        for tensor, value in zip(tensors, self.captured.program.inputs, strict=False):
            if isinstance(tensor, Hollow):
                state.require_valid(tensor.shard)
                if not self.target.splits_state:
                    raise Error(f"{tensor.shard.name} {ADVICE} Or compile with sw.parallelize, and not sw.jit.")
            elif tensor.is_meta:
                raise Error(f"{value.name} is on the meta device, so the step can be lowered but not run.")
            elif tensor.is_neg():
                raise Error(f"{value.name} has a negation pending, which kernels do not see. Pass its resolve_neg().")
        if self._updated:
            _refuse_overlap(tensors, self._updated, [value.name for value in self.captured.program.inputs])

    def _given(self, frame: Frame) -> list[torch.Tensor]:
        return [*(frame.tensors[position] for position in self.captured.tensors), *self.captured.constants]

    def run(self, frame: Frame, numbers: Sequence[Any], seed: int) -> Any:
        captured, device = self.captured, self.target.device
        given = self._given(frame)
        self._split_state(frame, given)
        inputs = [
            x.shard.local if isinstance(x, Hollow) else x if x.device == device else x.detach().to(device).contiguous()
            for x in given
        ]
        self._set_numbers([*(numbers[position] for position in captured.numbers), seed])
        outputs = self._allocate()
        self._execute(given, inputs, outputs)
        with torch.no_grad():
            for position in self._updated:
                if not isinstance(given[position], Hollow):
                    if inputs[position] is not given[position]:
                        given[position].copy_(inputs[position])
                    if not given[position].is_inference():
                        torch.autograd.graph.increment_version(given[position])
        return captured.finish(Call(frame, numbers, [self._deliver(*pair) for pair in enumerate(outputs)]))

    def _split_state(self, frame: Frame, given: Sequence[torch.Tensor]) -> None:
        plan = self.target.plan
        for position in self._split:
            if plan is not None and not isinstance(given[position], Hollow):
                name, placement = self.captured.program.inputs[position].name, plan._decisions.inputs[position]
                state.split(given[position], name, plan._mesh, placement, self.target.device)
        for optimizer in frame.optimizers if self._split else ():
            watch(optimizer)

    def _set_numbers(self, values: Sequence[Any]) -> None:
        for store, positions in zip(self._stores, (self._floats, self._integers), strict=True):
            if positions:
                host = store if store.is_cpu else store.cpu()
                host.numpy()[positions] = [values[position] for position in positions]
                if host is not store:
                    store.copy_(host)

    def _allocate(self) -> list[torch.Tensor]:
        captured, device = self.captured, self.target.device
        if self.local is not None:
            windows = self.local.schedule.external[len(captured.program.inputs) :]
            return [torch.empty_strided(w.shape, w.strides, dtype=w.buffer.dtype, device=device) for w in windows]
        outputs = enumerate(captured.program.outputs[: len(captured.outputs)])
        return [
            torch.empty(0 if n in captured.boundary.created else x.shape, dtype=x.dtype, device=device)
            for n, x in outputs
        ]

    def _execute(self, given: Sequence[torch.Tensor], inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        plan, failure = self.target.plan, None
        try:
            if self.executable is not None:
                self.executable([*inputs, *self._numbers, *outputs])
        except BaseException as error:
            if self.executable is not None and self.executable.overwriting:
                for tensor in (given[position] for position in self._updated):
                    if isinstance(tensor, Hollow):
                        tensor.shard.valid = False
            failure = error if isinstance(error, Exception) else Error("the step was interrupted")
            raise
        finally:
            if plan is not None and len(plan._mesh.ranks) < len(plan._cluster):
                whole = [x for position, x in enumerate(outputs) if position not in self.captured.boundary.created]
                whole += [inputs[position] for position in self._updated if not isinstance(given[position], Hollow)]
                ranks.relay(plan._mesh.ranks, whole, failure)

    def _deliver(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        captured, plan = self.captured, self.target.plan
        output, name = captured.outputs[position], captured.boundary.created.get(position)
        if name is not None and self.target.splits_state and plan is not None:
            shard = Shard(tensor, plan._mesh, plan._decisions.outputs[position], name)
            shape = captured.program.outputs[position].shape
            return hollow_out(placeholder(shape, tensor.dtype, output.device).detach(), shard, output.strides)
        tensor = tensor.to(output.device)
        return _with_refusing_graph([tensor], _ANCHOR) if output.requires_grad else tensor


class _Detached(torch.autograd.Function):
    """A result that would have a graph in eager code. Its gradient must not vanish silently."""

    @staticmethod
    def forward(ctx: Any, boxed: list[torch.Tensor], anchor: torch.Tensor) -> torch.Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise Error("backward() cannot go through the result of a compiled function. Call it inside the function.")


_with_refusing_graph: Callable[..., torch.Tensor] = _Detached.apply
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def _refuse_overlap(tensors: Sequence[torch.Tensor], updated: Sequence[int], names: Sequence[str]) -> None:
    """The program takes its inputs to be separate, so one that it overwrites must share no memory with another."""
    plain = [(x.data_ptr(), position) for position, x in enumerate(tensors) if not isinstance(x, Hollow) and x.numel()]
    open_spans: list[tuple[int, int]] = []
    for start, position in sorted(plain):
        open_spans = [(end, other) for end, other in open_spans if end > start]
        for _, other in open_spans:
            if position in updated or other in updated:
                raise Error(
                    f"{names[position]} and {names[other]} share memory, and the function overwrites one of them. "
                    "Pass one tensor and take the views inside, or clone one."
                )
        x = tensors[position]
        span = (
            x.numel()
            if x.is_contiguous()
            else 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        )
        open_spans.append((start + span * x.element_size(), position))

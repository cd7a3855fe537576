"""Defers a call of a module or an optimizer: checks its guards, repeats its Python effects and queues the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shardwright.capture import Captured, Frame, Role
from shardwright.capture.captured import FlatCall
from shardwright.capture.dynamic.dimensions import Dynamic
from shardwright.capture.guards.policies import GuardSpec
from shardwright.capture.introspection import functorch
from shardwright.capture.introspection.callers import user_line
from shardwright.capture.introspection.modes import Modes, without_modes
from shardwright.capture.introspection.sources import state_at
from shardwright.capture.output_aliasing import OutputAlias
from shardwright.capture.tracer import Invoke
from shardwright.errors import Error
from shardwright.frontends.captures import MOST_PROGRAMS, Captures
from shardwright.frontends.deferred.backward import (
    CallNode,
    Derivatives,
    future_of,
    require_backward,
    saved_positions,
    values_of,
)
from shardwright.frontends.deferred.engine import Engine, cell_of, house
from shardwright.frontends.deferred.operations import ViewStep
from shardwright.frontends.deferred.queue import QUEUE
from shardwright.frontends.deferred.tasks import CELL, Cell, Future, Home, SharedSeed, Task, TaskKind, facts_of
from shardwright.frontends.deferred.tensor import (
    DeferredTensor,
    deferred,
    output_cell,
    plain_of,
    require_writable,
    store_updates,
    strides_for,
)
from shardwright.frontends.progress import CallProgress
from shardwright.ir import Phase, State
from shardwright.ir.bindings import substitute
from shardwright.ir.counts import counts_in
from shardwright.ops.checks import AssumptionFailed
from shardwright.runtime.state.counters import keep_counters_on_host
from shardwright.runtime.state.tensor import Shard, ShardedTensor, make_sharded, placeholder
from shardwright.transform import draw_seed

_MOST_CALLS = 8
"""So many forward passes may wait for one backward pass."""


class _Prepared(NamedTuple):
    """What all calls with one capture have in common."""

    derivatives: Derivatives | None
    effects: Captured
    """The capture, for its Python effects. Aliasing among deferred results is set up here, and not there."""
    needs_values: bool
    """Whether the call has to run at once: it may start again on another branch, or it `needs_whole`."""
    needs_whole: bool
    """Whether its results have a class, or shapes that depend on values."""


class DeferredCalls:
    """The calls of one module's `forward`, or of one optimizer's `step`."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        kind: TaskKind,
        function: Callable[..., Any],
        invoke: Invoke,
        static: Sequence[str] = (),
        dynamic: Dynamic = False,
        is_piece: bool = False,
    ) -> None:
        """One that `is_piece` may be one of many layers in a forward pass, which should not be cut between them."""
        self._is_piece = is_piece
        self._engine, self._name, self._kind, self._static = engine, name, kind, static
        self._function, self._invoke = function, invoke
        self._captures = Captures(name, invoke, dynamic, has_symbolic_backward=True)
        self.note_break = self._captures.note_break
        self._prepared: MutableMapping[Captured, _Prepared] = {}
        self._spec: GuardSpec | None = None

    def __call__(self, arguments: dict[str, Any]) -> Any:
        if functorch.may_be_transformed():
            raise Error(
                f"{user_line()}: {self._name} is prepared, so it cannot be transformed from outside. Transform the "
                "plain function, and give the result to sw.parallelize."
            )
        modes, failed_assumptions = Modes.current(), tuple[int, ...]()
        with QUEUE.lock, without_modes(), CallProgress(self._name, self._engine.group):
            QUEUE.make_room(self._engine)
            if self._kind is TaskKind.CALL and not self._continues_forward():
                QUEUE.run()
            while True:
                try:
                    return self._defer(*self._guarded(arguments, failed_assumptions, modes))
                except AssumptionFailed as failed:
                    failed_assumptions += (failed.branch,)

    def _continues_forward(self) -> bool:
        """Whether a call joins the tasks that are waiting. A loop over one piece must not become one long program."""
        if not self._is_piece:
            return set(QUEUE.kinds) == {TaskKind.CALL} and len(QUEUE.kinds) < _MOST_CALLS
        own = sum(task.captured in self._prepared for task in QUEUE.tasks)
        return set(QUEUE.kinds) <= {TaskKind.CALL} and own < (_MOST_CALLS if torch.is_grad_enabled() else 1)

    @property
    def broken_by(self) -> str | None:
        return self._captures.broken_by

    def preview(self, arguments: dict[str, Any]) -> Task | None:
        """The task that a call would be, for the planner. Nothing is changed."""
        try:
            with torch.enable_grad():
                captured, call = self._guarded(arguments, (), Modes.current())
        except Error:
            return None  # The call itself will say why, if it comes.
        tensors = [x for x in call.tensors if not isinstance(x, DeferredTensor) or not x._shardwright_views]
        if len(tensors) < len(call.tensors) or self._whole_state(call.frame):
            return None
        task = self._task(captured, call, [*map(future_of, tensors)])
        return task.steady or _with_imagined_writes(task)

    def _guarded(self, arguments: dict[str, Any], failed: tuple[int, ...], modes: Modes) -> tuple[Captured, FlatCall]:
        compiler = self._engine.compiler
        frame = Frame(self._function, arguments, self._static, failed, self._spec, modes)
        captured = self._captures.of(frame, compiler.traced_device(), compiler.group.rank == 0)
        self._spec, call = captured.spec, captured.flatten(frame)
        assert call is not None
        return captured, call

    def _prepare(self, captured: Captured, call: FlatCall) -> _Prepared:
        frame, device = call.frame, self._engine.compiler.traced_device()
        self._captures.shapes.note(frame)
        if self._kind is TaskKind.CALL:
            require_backward(self._name, captured, call, self._invoke, device)
        derivatives = Derivatives(captured, frame, self._invoke, device) if any(captured.graph.reaches) else None
        has_classes = captured.has_subclasses and any(output.role is Role.DATA for output in captured.outputs)
        needs_whole = has_classes or any(counts_in(output.shape) for output in captured.program.outputs)
        if len(self._prepared) >= MOST_PROGRAMS:
            del self._prepared[next(iter(self._prepared))]
        self._prepared[captured] = _Prepared(
            derivatives,
            dataclasses.replace(captured, views=()),
            needs_whole or facts_of(captured).may_restart,
            needs_whole,
        )
        return self._prepared[captured]

    def _whole_state(self, frame: Frame) -> list[int]:
        pairs = enumerate(zip(frame.tensors, frame.roles, strict=True))
        return [n for n, (x, role) in pairs if role is Role.STATE and not isinstance(x, ShardedTensor | DeferredTensor)]

    def _adopt(self, frame: Frame, is_new: bool) -> None:
        engine, whole = self._engine, self._whole_state(frame)
        if not (whole or is_new):
            return
        engine.note_roots()
        for tensor, source, role in zip(frame.tensors, frame.tensor_sources, frame.roles, strict=True):
            if role is Role.STATE and tensor not in engine.known:
                engine.note(tensor, state_at(source, role, tensor))
        if whole:
            QUEUE.run()
            engine.adopt([frame.tensors[position] for position in whole])

    def _task(self, captured: Captured, call: FlatCall, inputs: Sequence[Future | None]) -> Task:
        phase = Phase.OPTIMIZER if self._kind is TaskKind.STEP else None
        task = Task(self._kind, self._engine, captured, call.sizes, inputs, call.numbers, None, user_line(), phase)
        if self._kind is TaskKind.STEP and captured.steady is not None:
            task.steady = _steady_task(task, captured.steady)
        return task.with_outputs()

    def _defer(self, captured: Captured, call: FlatCall) -> Any:
        frame, is_new = call.frame, captured not in self._prepared
        prepared = self._prepare(captured, call) if is_new else self._prepared[captured]
        derivatives, effects, needs_values, needs_whole = prepared
        self._adopt(frame, is_new)
        for optimizer in frame.optimizers if self._engine.compiler.traced_device() else ():
            keep_counters_on_host(optimizer)
        if needs_values:
            QUEUE.run()
        reads = facts_of(captured).reads
        positions = [position for position, is_read in zip(captured.tensors, reads, strict=False) if is_read]
        values = values_of(frame, sorted({*positions, *(saved_positions(frame) if derivatives else ())}))
        inputs = [values[position].future if position in values else None for position in captured.tensors]
        inputs = [x if is_read else None for x, is_read in zip(inputs, reads, strict=False)]
        task = self._task(captured, call, [*inputs, *map(future_of, captured.constants)])
        task.seed = SharedSeed(int(draw_seed())) if captured.random else None
        node = CallNode(self._engine, derivatives, call, values, task.seed) if derivatives else None
        targets = self._targets(captured, call, values)
        cells = [output_cell(task, position) for position in range(len(captured.outputs))]
        made = {n: self._new_state(task, cells[n], state) for n, state in captured.boundary.created.items()}
        # With no backward pass to wait for, small results are plain, and any rank can do as it likes with them.
        runs_now = needs_values or (self._kind is TaskKind.CALL and not (derivatives or QUEUE.tasks or self._is_piece))
        QUEUE.add(task)
        store_updates(task, [x if isinstance(x, Cell) else None for x in targets])
        plain = [
            (x, Cell(task.outputs[n], ()))
            for n, at in captured.program.updates.items()
            if isinstance(x := targets[at], Tensor)
        ]
        if runs_now or plain:
            QUEUE.run(
                whole=set(task.outputs) if needs_whole else [cell.future for _, cell in plain],
                is_undoable=len(QUEUE.tasks) == 1,
            )
        for tensor, cell in plain:
            with torch.no_grad():
                tensor.copy_(cast(Tensor, cell.future.tensor))
        sizes = captured.with_counts(call.sizes, [cell.future.shape for cell in cells]) if needs_whole else call.sizes
        for cell, output in zip(cells, captured.outputs, strict=True) if sizes is not call.sizes else ():
            cell.strides = strides_for(cell.future, sizes.of(output.strides))
        outputs: list[Tensor] = [made[n] if n in made else deferred(cell) for n, cell in enumerate(cells)]
        for view in substitute(captured.views, sizes):
            outputs[view.output] = _aliased(view, call.tensors, cells, outputs[view.output])
        if runs_now:
            outputs = [_plain_if_possible(x) for x in outputs]
        if node is not None:
            node.task = task
            node.attach(outputs, frame)
        return effects.unflatten(call, outputs)

    def _targets(self, captured: Captured, call: FlatCall, values: dict[int, Cell]) -> list[Cell | Tensor | None]:
        """For each input that the program overwrites, its cell, or else the plain tensor."""
        targets: list[Cell | Tensor | None] = [None] * len(call.tensors)
        rebound = dict(captured.rebound)
        for at in captured.program.updates.values():
            tensor, position = call.tensors[at], captured.tensors[at] if at < len(captured.tensors) else None
            if isinstance(tensor, DeferredTensor) and self._kind is TaskKind.CALL:
                _require_unshared(tensor, call.tensors)
            if isinstance(tensor, ShardedTensor):
                cell = cell_of(tensor)
                if position in rebound and cell.home is not None:  # Its aliases keep the old values.
                    home, cell.home = cell.home, None
                    cell = house(Cell(cell.future, cell.strides), home)
                targets[at] = cell
            elif isinstance(tensor, DeferredTensor) and not (tensor._shardwright_views or plain_of(tensor) is not None):
                require_writable(tensor._shardwright_cell)
                targets[at] = tensor._shardwright_cell
            else:
                targets[at] = tensor
        captured.unshare_rebound(call.frame)
        return targets

    def _new_state(self, task: Task, cell: Cell, state: State) -> Tensor:
        """It has no shards until its task has run."""
        future, engine = cell.future, self._engine
        shard = Shard(torch.empty(0), engine.unplanned_mesh(), (None,), state.name, engine.group, valid=False)
        with torch.inference_mode(False):
            tensor = make_sharded(placeholder(future.shape, future.dtype, future.device).detach(), shard, cell.strides)
        engine.note(tensor, state)
        task.write(house(cell, Home(tensor, state, None)), future)
        return tensor


def _require_unshared(target: DeferredTensor, inputs: Sequence[Tensor]) -> None:
    """A capture sees no memory behind deferred tensors, so it would miss that a write to one changes another."""
    if any(x is not target and getattr(x, CELL, None) is target._shardwright_cell for x in inputs):
        raise Error(
            f"{user_line()}: this call writes to an argument that shares memory with another. Pass its clone()."
        )


def _plain_if_possible(tensor: Tensor) -> Tensor:
    is_alone = isinstance(tensor, DeferredTensor) and not tensor._shardwright_cell.is_aliased
    return plain.detach() if is_alone and (plain := plain_of(tensor)) is not None else tensor


def _aliased(view: OutputAlias, inputs: Sequence[Tensor], cells: Sequence[Cell], copy: Tensor) -> Tensor:
    """An output that is a view of state or of a plain input follows it. Any other is a copy, so writes are refused."""
    base = inputs[view.base] if view.of_input else None
    offset, shared = view.offset // copy.itemsize, [cells[view.output]]
    if isinstance(base, ShardedTensor) and base.dtype == copy.dtype:
        steps = (
            ()
            if view.is_base
            else (ViewStep(torch.ops.aten.as_strided.default, (view.shape, view.strides, offset), ()),)
        )
        return deferred(cell_of(base), steps, (view.shape, view.strides, offset, copy.dtype))
    if isinstance(base, DeferredTensor):
        shared.append(base._shardwright_cell)
    elif base is not None and base.dtype == copy.dtype:
        return base.detach().as_strided(view.shape, view.strides, int(base.storage_offset()) + offset).data
    elif base is None and view.base >= 0:
        shared.append(cells[view.base])
    for cell in shared:
        cell.is_aliased = True
    return copy


def _steady_task(first: Task, steady: Captured) -> Task:
    """The step after the first, on the same gradients, and on the state that the first would have created."""
    known = {value.name: future for value, future in zip(first.captured.program.inputs, first.inputs, strict=False)}
    inputs: list[Future | None] = []
    for position, (value, is_read) in enumerate(zip(steady.program.inputs, facts_of(steady).reads, strict=False)):
        state, device = steady.boundary.state.get(position), steady.layouts[position][1]
        future = known.get(value.name) or Future(value.shape, value.dtype, device, state=state)
        inputs.append(future if is_read else None)
    task = Task(first.kind, first.engine, steady, first.sizes, inputs, (), None, first.line, first.phase)
    return _with_imagined_writes(task.with_outputs())


def _with_imagined_writes(task: Task) -> Task:
    for output, target in task.captured.program.updates.items():
        if (future := task.inputs[target]) is not None and future.state is not None:
            task.writes.append((Home(None, future.state, future), task.outputs[output]))
    return task

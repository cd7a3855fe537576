"""The autograd node of a call on sharded state. Its backward pass is a task too.

That task's program is the call captured again, together with its derivative. If the call is still waiting, the two run
as one, and the forward pass is computed once. Otherwise it is computed again, so no activations are kept in between.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.capture import Captured, Frame, Role
from shardwright.capture.captured import FlatCall
from shardwright.capture.introspection import functorch
from shardwright.capture.introspection.callers import user_line
from shardwright.capture.introspection.modes import settings
from shardwright.capture.introspection.sources import strides_of
from shardwright.capture.tracer import Invoke
from shardwright.errors import Error, GraphBreak
from shardwright.frontends.deferred.engine import Engine, cell_of
from shardwright.frontends.deferred.operations import BaseLayout
from shardwright.frontends.deferred.queue import QUEUE
from shardwright.frontends.deferred.state import DEFERRAL, defer_gradient
from shardwright.frontends.deferred.tasks import Cell, Future, SharedSeed, Task, TaskKind, facts_of
from shardwright.frontends.deferred.tensor import cell_for, deferred, read
from shardwright.ir.bindings import HINTS, Bindings
from shardwright.ir.index import dense_strides
from shardwright.ir.sizes import SizeSymbol
from shardwright.runtime.state.tensor import ShardedTensor
from shardwright.torch_internals import DisableTorchFunction, after_backward
from shardwright.transform.retracing import Retraced, Retracer, Snapshot, SymbolicOperands
from shardwright.transform.transforms import Results, Vjp


class Derivatives:
    """The backward programs of one capture."""

    def __init__(self, captured: Captured, frame: Frame, invoke: Invoke, device: torch.device | None) -> None:
        self.captured, self.retracer, self._device = captured, Retracer(captured, frame, invoke), device
        self._layouts = [*map(_layout_of, frame.tensors)]
        self.edges = sorted(frozenset[int]().union(*captured.graph.reaches))
        self.ends = [number for number, reached in enumerate(captured.graph.reaches) if reached]
        self._known: dict[Hashable, list[Retraced]] = {}
        self._shapes: dict[Captured, Sequence[BaseLayout]] = {}
        """The layouts that each was captured with."""
        for number in (number for number in self.ends if number >= len(captured.outputs)):
            name = captured.program.inputs[captured.program.updates[number]].name
            raise GraphBreak(
                f"{user_line()}: this call overwrites {name} with a value that has a gradient. Use a clone."
            )

    def joint(self, node: CallNode, step: Vjp, cotangents: Sequence[Tensor]) -> tuple[Retraced, Bindings, list[Any]]:
        """A program for the call and its derivative, with its sizes and every number on its tape."""
        given = [BaseLayout(tuple(x.shape), dense_strides(x.shape), x.dtype, ()) for x in cotangents]
        layouts = [node.layouts.get(position, layout) for position, layout in enumerate(self._layouts)] + given
        known = self._known.setdefault((step, *settings()), [])
        for retraced in known:
            if (found := self._bind(retraced, node, layouts)) and retraced.holds_for(node.snapshot):
                return retraced, *found
        operands, symbolic = [x.stand_in() for x in layouts], self._symbolic(node.sizes, step, cotangents)
        try:
            retraced = self.retracer.retrace(node.snapshot, [step], operands, node.numbers, self._device, symbolic)
        except Exception:
            if not symbolic.symbols:
                raise
            fixed = SymbolicOperands(node.sizes, {}, {})
            retraced = self.retracer.retrace(node.snapshot, [step], operands, node.numbers, self._device, fixed)
        self._shapes[retraced.captured] = layouts
        known.insert(0, retraced)
        found = self._bind(retraced, node, layouts)
        assert found is not None
        return retraced, *found

    def _bind(
        self, retraced: Retraced, node: CallNode, layouts: Sequence[BaseLayout]
    ) -> tuple[Bindings, list[Any]] | None:
        captured, traced = retraced.captured, self._shapes[retraced.captured]
        symbolic = captured.sizes.layouts if captured.sizes else {}
        if any(x != traced[position] for position, x in enumerate(layouts) if position not in symbolic):
            return None
        stand_ins: Any = {position: layouts[position].stand_in() for position in symbolic}
        sizes = captured.sizes.bind(stand_ins) if captured.sizes else HINTS
        numbers = None if sizes is None else captured.tape.replay(node.numbers, sizes)
        return None if sizes is None or numbers is None else (sizes, numbers)

    def _symbolic(self, sizes: Bindings, step: Vjp, cotangents: Sequence[Tensor]) -> SymbolicOperands:
        """The call's own symbols. Any other size of a cotangent, such as a count, gets one to be solved for."""
        guards = self.captured.sizes
        own = {x.size: dataclasses.replace(x, hint=value) for x, value in sizes.given.items()}
        layouts, bounds = (guards.layouts, guards.bounds) if guards else ({}, {})
        symbols = {at: {dim: own[x.size] for dim, x in layout.symbols.items()} for at, layout in layouts.items()}
        for at, (end, cotangent) in enumerate(zip(step.given, cotangents, strict=True), len(self._layouts)):
            shape = self.captured.program.outputs[end].shape
            symbols[at] = {
                dim: own.get(size) or SizeSymbol(f"t{at}d{dim}", value, 2)
                for dim, (size, value) in enumerate(zip(shape, cotangent.shape, strict=True))
                if type(size) is not int and value > 1
            }
        largest = {own[x.size]: most for x, most in bounds.items() if x.size in own}
        return SymbolicOperands(sizes, {at: dims for at, dims in symbols.items() if dims}, largest)


_obstacles: MutableMapping[Captured, str | None] = weakref.WeakKeyDictionary()


def require_backward(
    name: str, captured: Captured, call: FlatCall, invoke: Invoke, device: torch.device | None
) -> None:
    """Raises `GraphBreak` for a call whose backward pass could not be captured, while it can still run in Python."""
    if captured not in _obstacles:
        _obstacles[captured] = _obstacle(name, captured, call, invoke, device)
    if (obstacle := _obstacles[captured]) is not None:
        raise GraphBreak(obstacle)


def _obstacle(name: str, captured: Captured, call: FlatCall, invoke: Invoke, device: torch.device | None) -> str | None:
    """Only a backward pass that runs the user's Python is worth a trial."""
    graph, frame = captured.graph, call.frame
    refusal = "calls retain_grad()" if graph.retains_gradients else graph.refusal
    if refusal and any(output.requires_grad for output in captured.outputs):
        return f"{user_line()}: backward() could not go through {name}, which {refusal}."
    if not (graph.runs_python and any(graph.reaches)):
        return None
    ends = {n: captured.program.outputs[n] for n, reached in enumerate(graph.reaches) if reached}
    step = Vjp(tuple(sorted(frozenset[int]().union(*graph.reaches))), tuple(ends), False, True)
    operands = [_layout_of(x).stand_in() for x in frame.tensors]
    operands += [torch.empty(call.sizes.of(x.shape), dtype=x.dtype, device="meta") for x in ends.values()]
    retracer, fixed = Retracer(captured, frame, invoke), SymbolicOperands(call.sizes, {}, {})
    try:
        with torch.no_grad():
            retracer.retrace(retracer.snapshot(frame), [step], operands, frame.host_inputs(), device, fixed)
    except Error as error:
        return str(error)
    return None


def _layout_of(tensor: Tensor) -> BaseLayout:
    with DisableTorchFunction():
        return BaseLayout(tuple(tensor.shape), strides_of(tensor), tensor.dtype, ())


class CallNode:
    """Holds what one call was given. State is not copied, so it must not change before the backward pass."""

    def __init__(
        self,
        engine: Engine,
        derivatives: Derivatives,
        call: FlatCall,
        values: dict[int, Cell],
        seed: SharedSeed | None,
    ) -> None:
        """`values` has a cell for each of the frame's tensors, but for the gradients."""
        frame, guards = call.frame, derivatives.captured.sizes
        self.engine, self.derivatives, self.seed, self.sizes = engine, derivatives, seed, call.sizes
        self.snapshot: Snapshot = derivatives.retracer.snapshot(frame)
        self.numbers = frame.host_inputs()
        self.layouts = {
            position: _layout_of(frame.tensors[position]) for position in (guards.layouts if guards else ())
        }
        written = set(derivatives.retracer.written)
        self._values = {
            position: (cell if cell.home and position not in written else Cell(cell.future, cell.strides), cell.future)
            for position, cell in values.items()
        }
        self._state = {n: x for n in derivatives.edges if isinstance(x := frame.tensors[n], ShardedTensor)}
        self.task: Task | None = None

    def attach(self, outputs: Sequence[Tensor], frame: Frame) -> None:
        sources = [frame.tensors[edge] for edge in self.derivatives.edges]
        with DisableTorchFunction(), torch.enable_grad():
            functorch.with_backward([outputs[end] for end in self.derivatives.ends], sources, self)

    def __call__(self, gradients: Sequence[Tensor | None], needed: Sequence[bool]) -> Results:
        derivatives, reaches = self.derivatives, self.derivatives.captured.graph.reaches
        if torch.is_grad_enabled() or functorch.may_be_transformed():
            raise Error(
                f"{user_line()}: this differentiates the backward pass of {derivatives.retracer.title}, whose state is "
                "split. Put the whole step, with its create_graph=True or torch.func, under sw.parallelize."
            )
        given = {end: x for end, x in zip(derivatives.ends, gradients, strict=True) if x is not None}
        reached = set[int]().union(*(reaches[end] for end in given))
        wanted = tuple(edge for edge, need in zip(derivatives.edges, needed, strict=True) if need and edge in reached)
        with QUEUE.lock:
            found = self._record(Vjp(wanted, tuple(given), False, True), list(given.values())) if wanted else {}
        for edge in found.keys() & self._state.keys():
            defer_gradient(self._state[edge])
        if not self.engine.roots:  # Only a prepared loop sees deferred tensors.
            after_backward(DEFERRAL.settle)
            found = {edge: x if edge in self._state else read(x) for edge, x in found.items()}
        return [found.get(edge) for edge in derivatives.edges]

    def _record(self, step: Vjp, cotangents: Sequence[Tensor]) -> dict[int, Tensor]:
        QUEUE.make_room(self.engine)
        retraced, sizes, numbers = self.derivatives.joint(self, step, cotangents)
        self.derivatives.retracer.require_as_called(retraced, self.snapshot)
        captured, count = retraced.captured, len(self.derivatives.retracer.names)
        inputs = [
            None if not is_read else self._value(at) if at < count else future_of(cotangents[at - count])
            for at, is_read in zip(captured.tensors, facts_of(captured).reads, strict=False)
        ]
        inputs += map(future_of, captured.constants)
        present = [
            edge for edge, exists in zip(step.wanted, retraced.present[-len(step.wanted) :], strict=True) if exists
        ]
        first = len(captured.outputs) - len(present)
        task = Task(TaskKind.BACKWARD, self.engine, captured, sizes, inputs, numbers, self.seed, user_line())
        task.forward = self.task
        QUEUE.add(task.with_outputs(first))
        gradients: dict[int, Tensor] = {}
        for edge, future in zip(present, task.outputs, strict=True):
            future.device = self._values[edge][1].device
            gradients[edge] = deferred(Cell(future, dense_strides(future.shape)))
        return gradients

    def _value(self, position: int) -> Future:
        cell, future = self._values.get(position, (None, None))
        tensor = cell.home.tensor if cell and cell.home else None
        is_changed = tensor is not None and not (isinstance(tensor, ShardedTensor) and cell_of(tensor).future is future)
        if future is None or is_changed or future.failure:
            retracer = self.derivatives.retracer
            raise Error(
                f"{user_line()}: the backward pass of {retracer.title} needs {retracer.names[position]}, which has "
                "been overwritten or gathered since the call, or whose step has failed. Run the backward pass first."
            )
        return future


def future_of(tensor: Tensor) -> Future:
    """The tensor's present value."""
    cell = cell_for(tensor)
    return cell.future if cell else Future.of(functorch.materialize(read(tensor)))


def values_of(frame: Frame, positions: Sequence[int]) -> dict[int, Cell]:
    """A cell for each of these tensors. That of a plain tensor has a copy."""
    cells = {position: cell_for(frame.tensors[position]) for position in positions}
    return {
        position: cell or Cell(future := future_of(frame.tensors[position]), dense_strides(future.shape))
        for position, cell in cells.items()
    }


def saved_positions(frame: Frame) -> list[int]:
    """The tensors that a backward pass may read."""
    return [position for position, role in enumerate(frame.roles) if role is Role.DATA or role is Role.STATE]

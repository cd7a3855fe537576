"""Links the programs of several tasks into one, which the planner and the runtime take like any captured function."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.capture import Captured, Output, Role
from shardwright.capture.autograd_boundary import AutogradInfo
from shardwright.capture.dynamic.host_scalars import Tape
from shardwright.capture.guards.sizes import SizeGuards, SymbolicLayout
from shardwright.frontends.deferred.tasks import Task, TaskKind, facts_of
from shardwright.frontends.deferred.unification import Unifier
from shardwright.frontends.deferred.wiring import Kept, Wire, Wiring
from shardwright.ir import (
    Boundary,
    Node,
    Number,
    Origin,
    Phase,
    Program,
    Shape,
    State,
    StateRole,
    Type,
    Value,
    simplify,
)
from shardwright.ir.bindings import sizes_in, substitute
from shardwright.ir.counts import counts_of
from shardwright.ir.index import dense_strides
from shardwright.ir.sizes import SizeSymbol
from shardwright.ir.structure import NO_MODULE

_CPU = torch.device("cpu")
Source = tuple[int, SizeSymbol]
"""The position of a task, and one of its own symbols."""


@dataclass(frozen=True)
class Linked:
    """A linked program, and where any run with the same wiring finds its inputs."""

    captured: Captured
    inputs: Sequence[int]
    """The positions of the wiring's inputs that it takes."""
    carried: Sequence[Source]
    """Sizes that no input shows. Each enters as the length of a tensor that is never read."""
    fixed: Sequence[tuple[Source, int]]
    scalars: Sequence[int]
    """The positions of the tasks whose host scalars it takes."""
    outputs: Sequence[Wire]

    def serves(self, tasks: Sequence[Task]) -> bool:
        return all(tasks[number].sizes(symbol.size) == size for (number, symbol), size in self.fixed)

    def tensors(self, wiring: Wiring) -> list[Tensor]:
        lengths = [wiring.tasks[number].sizes(symbol.size) for number, symbol in self.carried]
        given = [x for position in self.inputs if (x := wiring.inputs[position].tensor) is not None]
        return given + [torch.zeros(length, dtype=torch.uint8, device=_CPU) for length in lengths]

    def numbers(self, tasks: Sequence[Task]) -> list[Number]:
        numbers: list[Number] = []
        for task in map(tasks.__getitem__, self.scalars):
            numbers += map(task.numbers.__getitem__, task.captured.numbers)
            numbers += [task.seed.value] if task.seed and task.captured.random else []
        return numbers


def link(wiring: Wiring, kept: Kept, is_static: bool) -> Linked:
    """With `is_static`, all sizes are those of this run."""
    return _Linker(wiring, kept, is_static).linked()


class _Linker:
    def __init__(self, wiring: Wiring, kept: Kept, is_static: bool) -> None:
        self.wiring, self.kept, self.tasks, self.unifier = wiring, kept, wiring.tasks, Unifier()
        self.renamings = [self.unifier.renaming(number, task.sizes) for number, task in enumerate(self.tasks)]
        self.firsts = [wiring.wires[task.outputs[0]] if task.outputs else 0 for task in self.tasks]
        self.backwards = {at: n for n, at in reversed(list(enumerate(wiring.forwards))) if at is not None}
        """For each call that has a backward pass among the tasks, the position of the first."""
        self.live = [number for number in range(len(self.tasks)) if number not in self.backwards]
        shapes = self._unify(is_static)
        self.states = _with_distinct_names([future.state for future in wiring.inputs])
        self.values: dict[Wire, Value] = {}
        for position, (future, state) in enumerate(zip(wiring.inputs, self.states, strict=True)):
            type_ = Type(substitute(shapes.get(~position, future.shape), self.unifier.solved), future.dtype)
            self.values[~position] = Value(type_, name=state.name if state else f"input {position}")
        self.scalars: dict[int, list[Value]] = {}
        self.copies: dict[int, dict[Value, Value]] = {number: {} for number in self.live}
        self.effects: list[Node] = []
        self.task_of: dict[Node, Task] = {}
        self._inline_all()

    def _results(self, number: int) -> list[tuple[Wire, Value]]:
        """What a task's program gives to each wire. A backward pass may give those of its call too."""
        task, forward = self.tasks[number], self.wiring.forwards[number]
        outputs = task.captured.program.outputs
        own = list(enumerate(outputs[len(outputs) - len(task.outputs) :], self.firsts[number]))
        if forward is None or self.backwards[forward] != number:
            return own
        return [*enumerate(outputs[: len(outputs) - len(own)], self.firsts[forward]), *own]

    def _operands(self, number: int) -> list[tuple[Wire, Value]]:
        pairs = zip(self.wiring.operands[number], self.tasks[number].captured.program.inputs, strict=False)
        return [(wire, value) for wire, value in pairs if wire is not None]

    def _unify(self, is_static: bool) -> dict[Wire, Shape]:
        shapes = {~position: x.shape for position, x in enumerate(self.wiring.inputs) if x.state and not x.varying}
        equations: list[tuple[int, int]] = []
        for number in self.live:
            substitute(tuple(x.type for x in self.tasks[number].captured.program.inputs), self.renamings[number])
            for wire, value in (*self._operands(number), *self._results(number)):
                shape = substitute(value.shape, self.renamings[number])
                equations += zip(shapes.setdefault(wire, shape), shape, strict=True)
        for position, x in enumerate(self.wiring.inputs):
            pairs = zip(shapes.get(~position, ()), x.shape, strict=False) if x.state and x.varying else ()
            equations += [pair for dim, pair in enumerate(pairs) if dim not in x.varying]
        gradients = [wire for wire, state in self.kept.items() if state and state.role is StateRole.GRADIENT]
        for wire in (*self.wiring.created, *self.wiring.updates, *gradients):  # State has one shape.
            equations += zip(shapes[wire], self.wiring.future_at(wire).shape, strict=True)
        self.unifier.fix(list(self.unifier.sources) if is_static else ())
        self.unifier.solve(equations)
        return shapes

    def _inline_all(self) -> None:
        for number, task in enumerate(self.tasks):
            if (backward := self.backwards.get(number)) is not None:
                self._inline(backward, self._forward_part(backward, len(task.outputs)))
            else:
                self._inline(number, set(task.captured.program.nodes))

    def _forward_part(self, number: int, results: int) -> set[Node]:
        """The nodes of a backward task that run before the cotangents are known."""
        program = self.tasks[number].captured.program
        late = {value for wire, value in self._operands(number) if wire not in self.values}
        for node in program.nodes:
            late.update(node.results if late.intersection(node.operands) else ())
        early = [x for x in program.nodes if x.origin.phase is Phase.FORWARD and late.isdisjoint(x.operands)]
        return set(Program.of(program.inputs, program.outputs[:results], effects=early).nodes)

    def _inline(self, number: int, nodes: Collection[Node]) -> None:
        task, new, rename = self.tasks[number], self.copies[number], self.renamings[number]
        program, sized = task.captured.program, functools.cache(lambda size: self.unifier.solved(rename(size)))
        if number not in self.scalars:
            scalars = program.inputs[len(task.captured.layouts) :]
            self.scalars[number] = [dataclasses.replace(value) for value in scalars]
            new.update(zip(scalars, self.scalars[number], strict=True))
        new.update((value, self.values[wire]) for wire, value in self._operands(number) if wire in self.values)
        origin_of, has_symbols = self._origins(number), facts_of(task.captured).has_symbols
        for node in (x for x in program.nodes if x in nodes and not (x.results and x.results[0] in new)):
            op, types = substitute((node.op, node.types), sized) if has_symbols else (node.op, node.types)
            copy = Node(op, [new.get(x, x) for x in node.operands], types, origin_of(node.origin))
            new.update(zip(node.results, copy.results, strict=True))
            self.effects += [copy] if op.effectful else []
            self.task_of[copy] = task
        for wire, value in self._results(number):
            if value in new or value.number is not None:
                self.values[wire] = new.get(value, value)

    def _origins(self, number: int) -> Callable[[Origin], Origin]:
        """A lone op was captured with no module around it. One on a gradient or on state belongs to that module."""
        task = self.tasks[number]
        if task.kind is not TaskKind.OP:
            return lambda origin: dataclasses.replace(origin, phase=task.phase) if task.phase else origin
        path = NO_MODULE
        for wire, _ in self._operands(number)[:1] if task.phase is Phase.OPTIMIZER or task.writes else ():
            state, node = self.wiring.future_at(wire).state, self.values[wire].node
            path = state.module if state else node.origin.path if node else NO_MODULE
        own = Origin(path, task.line.rpartition("/")[2], task.phase or Phase.FORWARD)
        return lambda _: own

    def linked(self) -> Linked:
        wiring, values = self.wiring, self.values
        results = {**dict(sorted(self.kept.items())), **wiring.created}
        outputs = [values[wire] for wire in (*results, *wiring.updates)]
        scalars = [value for number in self.live for value in self.scalars[number]]
        everything = [values[~position] for position in range(len(wiring.inputs))]
        whole = simplify(self._accumulating_early(Program.of([*everything, *scalars], outputs, effects=self.effects)))
        positions = [n for n, x in enumerate(everything) if self.states[n] or whole.users[x] or x in whole.outputs]
        tensors = [everything[position] for position in positions]
        carried = self._hidden_symbols(whole, tensors)
        tensors += [Value(Type((symbol.size,), torch.uint8), name=f"size {symbol}") for symbol in carried]
        devices = [wiring.inputs[position].device for position in positions] + [_CPU] * len(carried)
        updates = {n: positions.index(target) for n, target in enumerate(wiring.updates.values(), len(results))}
        state = {n: x for n, position in enumerate(positions) if (x := self.states[position])}
        captured = dataclasses.replace(
            self.tasks[0].captured,
            program=Program((*tensors, *scalars), whole.nodes, whole.outputs, updates),
            boundary=Boundary(state, {n: x for n, x in enumerate(results.values()) if x}),
            tape=Tape([]),
            tensors=tuple(range(len(tensors))),
            layouts=tuple((dense_strides(x.shape), device) for x, device in zip(tensors, devices, strict=True)),
            numbers=tuple(range(len(scalars))),
            outputs=tuple(
                Output(Role.STATE if x else Role.DATA, dense_strides(y.shape), wiring.future_at(wire).device, False)
                for (wire, x), y in zip(results.items(), outputs, strict=False)
            ),
            sizes=self._size_guards(tensors),
            **_NO_PYTHON,
        )
        sources, fixed = self.unifier.sources, self.unifier.fixed
        return Linked(
            captured,
            positions,
            [sources[symbol] for symbol in carried],
            [(sources[symbol], symbol.hint) for symbol in fixed],
            self.live,
            list(results),
        )

    def _accumulating_early(self, program: Program) -> Program:
        """Autograd gets all of a call's gradients at once, and only then adds them up. This moves each such op to just
        after its operands, so that a second set of gradients never exists.
        """
        places: dict[Node, int] = {}
        gradients: set[Node] = set()
        for position, node in enumerate(program.nodes):
            task, sources = self.task_of[node], [x.node for x in node.operands if x.node]
            is_free = not (node.op.effectful or node.op.may_raise or counts_of(node))
            moves = is_free and task.phase is Phase.BACKWARD and not gradients.isdisjoint(sources)
            places[node] = max(map(places.__getitem__, sources)) if moves else position
            gradients.update(
                [node] * (moves or (task.kind is TaskKind.BACKWARD and node.origin.phase is Phase.BACKWARD))
            )
        return dataclasses.replace(program, nodes=tuple(sorted(program.nodes, key=places.__getitem__)))

    def _hidden_symbols(self, program: Program, tensors: Sequence[Value]) -> list[SizeSymbol]:
        if not self.unifier.sources:
            return []
        described = (*((node.op, node.types) for node in program.nodes), *(value.type for value in tensors))
        used = {symbol for size in sizes_in(described) for symbol in size.symbols}
        shown = {size for value in tensors for size in value.shape}
        return [symbol for symbol in self.unifier.sources if symbol in used and symbol.size not in shown]

    def _size_guards(self, tensors: Sequence[Value]) -> SizeGuards | None:
        """They only read the sizes. Each task has checked its own guards."""
        symbols = {symbol.size: symbol for symbol in self.unifier.sources}
        layouts = {
            position: SymbolicLayout(
                x.shape, dense_strides(x.shape), {n: symbols[s] for n, s in enumerate(x.shape) if s in symbols}, {}
            )
            for position, x in enumerate(tensors)
            if any(sizes_in(x.shape))
        }
        bounds = {
            symbols[size]: most
            for number in self.live
            if (guards := self.tasks[number].captured.sizes)
            for symbol, most in guards.bounds.items()
            if (size := self.unifier.solved(self.renamings[number](symbol.size))) in symbols
        }
        return SizeGuards(((), ()), layouts, (), (), bounds) if layouts else None


_NO_PYTHON: dict[str, Any] = {
    **dict.fromkeys(("constants", "views", "host_updates", "assignments", "appends", "effects", "rebound"), ()),
    **dict.fromkeys(("random", "has_subclasses"), False),
    "result": lambda call: call.outputs,
    "graph": AutogradInfo(),
    "steady": None,
}
"""The tasks have done the Python work around their programs. Their constants and seeds are ordinary inputs."""


def _with_distinct_names(states: Sequence[State | None]) -> list[State | None]:
    """Two engines may each have a "model.weight"."""
    counts: Counter[str] = Counter()
    renamed = []
    for state in states:
        if state is not None:
            counts[state.name] += 1
            repeats = counts[state.name]
            state = dataclasses.replace(state, name=f"{state.name} ({repeats})") if repeats > 1 else state
        renamed.append(state)
    return renamed

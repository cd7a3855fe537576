"""Captures a function again, under transformations, as a program that changes nothing.

Its operands are the tensors of the function's frame. Its results are the outputs of the function's own program: the
new tensors, and then the new contents of those that it overwrites.
"""

import contextlib
import inspect
from collections import Counter
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.capture import levels, steps
from shardwright.capture.arguments import type_of
from shardwright.capture.captured import Captured
from shardwright.capture.frame import Frame
from shardwright.capture.guards.journal import Token, token_of
from shardwright.capture.keys import class_of, spell
from shardwright.capture.modes import Modes, without_modes
from shardwright.capture.recipes import follow
from shardwright.capture.scopes import MISSING, attributes_of
from shardwright.capture.snapshots import Snapshot
from shardwright.capture.stand_ins import Inherited
from shardwright.capture.steps import Results, Step
from shardwright.capture.tensors import with_class
from shardwright.capture.trace import Invoke, capture, title_of
from shardwright.errors import Error
from shardwright.ir import Number


class Derived(NamedTuple):
    captured: Captured
    present: list[bool]
    """Which results exist. Those are the program's outputs."""
    bound: list[tuple[int, Any]]
    """The call's objects, by position, of which the backward pass reads more than the forward pass did."""
    reread: list[tuple[int, Hashable]]
    """The keys of the call's scopes that the backward pass reads too."""

    def holds_for(self, snapshot: Snapshot) -> bool:
        """Whether what only the backward pass reads is as it was when that was captured."""
        captured = self.captured
        same = all(snapshot.objects[position] is thing for position, thing in self.bound)
        return same and Frame(len, {}, reads=captured.script, modes=_NO_MODES).key[1] == captured.key[1]


_NO_MODES = Modes(())


class Original:
    """What all calls with one key have in common."""

    def __init__(self, captured: Captured, frame: Frame, invoke: Invoke) -> None:
        self.captured, self._invoke, self.title = captured, invoke, title_of(frame)
        self.names = [spell(path) for path in frame.tensor_paths]
        self.written = [captured.tensors[position] for position in captured.program.updates.values()]
        tensors, reached = frame.tensors, frozenset[int]().union(*captured.graph.reaches)
        self._tracked = [position for position, x in enumerate(tensors) if x.requires_grad or position in reached]
        self._leaves = {position for position in self.written if is_variable(tensors[position])}
        self._classes = [class_of(x) for x in tensors]
        held = ((position, frame.position(x.grad)) for position, x in enumerate(tensors) if x.is_leaf)
        self._gradients = {position: gradient for position, gradient in held if gradient is not None}
        owners = {id(vars(x)): position for position, x in enumerate(tensors)}
        scopes = ((number, id(scope.container)) for number, (scope, _, _) in enumerate(frame.scopes))
        self._attributes = {owners[container]: number for number, container in scopes if container in owners}
        self._paths = [path for _, path, _ in frame.scopes]
        self._twins: dict[int, Any] = {}
        with levels.untransformed():
            self._stand_ins = [torch.empty(0, device="meta") for _ in tensors]

    def snapshot(self, frame: Frame) -> Snapshot:
        return Snapshot(frame, self._stand_ins)

    def derive(
        self, snapshot: Snapshot, transformation: Sequence[Step], operands: Sequence[Tensor], numbers: Sequence[Number]
    ) -> Derived:
        present: list[bool] = []
        counts = Counter(self.names)
        names = [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(self.names)]
        names += [f"derivative {number}" for number in range(len(operands) - len(names))]
        positions = {token_of(scope): position for position, scope in enumerate(snapshot.scopes)}
        reread: dict[tuple[int, Hashable], None] = {}
        outer = torch._C._current_autograd_node()

        def covers(token: Token, key: Hashable) -> bool:
            position = positions.get(token)
            if position is None or not ((keys := snapshot.scopes[position].names) is None or key in keys):
                return False
            if torch._C._current_autograd_node() is not outer:
                reread[position, key] = None
            return True

        def invoke(arguments: dict[str, Any]) -> list[Tensor]:
            # A backward pass may run the function's modules again, so they stay restored until it is over.
            with contextlib.ExitStack() as stack, steps.allowing(transformation):
                results = steps.apply(
                    transformation,
                    lambda tensors: self._run(snapshot, tensors, arguments["host numbers"], stack),
                    [arguments[name] for name in names],
                )
            present.extend(result is not None for result in results)
            return [result.clone() for result in results if result is not None]

        if not snapshot.is_restorable():
            raise self._changed("an array or a setting that it reads")
        differentiating = torch.is_grad_enabled()
        with levels.untransformed(), without_modes(), torch.inference_mode(False), torch.enable_grad():
            leaves = [_like(x).requires_grad_(differentiating and x.requires_grad) for x in operands]
            label: Any = SimpleNamespace(__code__=getattr(inspect.unwrap(snapshot.function), "__code__", None))
            arguments = dict(zip(names, leaves, strict=True)) | {"host numbers": list(numbers)}
            frame = Frame(label, arguments, surprises=snapshot.surprises)
            known = [*snapshot.objects, *(scope.container for scope in snapshot.scopes)]
            try:
                captured = capture(frame, invoke, all_arguments=True, inherited=Inherited(known, covers, self._twins))
            finally:
                self._twins.clear()
        for position in captured.program.updates.values():
            raise self._writing(captured.program.inputs[position].name)
        if captured.assignments:
            raise self._writing("a tensor's .grad")
        if len(captured.effects) > len(self.captured.effects):
            raise self._writing("what is printed or logged")
        pinned = {id(root.container) for roots in captured.script.roots for root in roots}
        owns = ((n, x, [x, *(scope.container for scope in attributes_of(x))]) for n, x in enumerate(snapshot.objects))
        bound = [(position, thing) for position, thing, own in owns if not pinned.isdisjoint(map(id, own))]
        return Derived(captured, present, bound, list(reread))

    def require_as_called(self, derived: Derived, snapshot: Snapshot) -> None:
        """Eager's two passes would each see another value, and one trace cannot."""
        for position, key in derived.reread:
            if position and snapshot.has_changed(position, key):
                raise self._changed(spell(self._paths[position] if key is MISSING else (self._paths[position], key)))

    def _changed(self, what: str) -> Error:
        return Error(
            f"The backward pass of {self.title} needs {what}, which has changed since the call. "
            "Run the backward pass before changing it."
        )

    def _run(self, snapshot: Snapshot, tensors: list[Tensor], numbers: Any, stack: contextlib.ExitStack) -> Results:
        """The function's tensors require gradients as they did in the call, whatever is being differentiated now."""
        missing = [position for position in self._tracked if not tensors[position].requires_grad]
        if not missing or (levels.in_torch_func() and not self.captured.graph.differentiates):
            return self._call(snapshot, list(tensors), numbers, stack)
        with levels.reverse_mode() as (level, variable):
            tracked = [variable(x) if position in missing else x for position, x in enumerate(tensors)]
            return [None if y is None else level.unwrap(y) for y in self._call(snapshot, tracked, numbers, stack)]

    def _call(self, snapshot: Snapshot, tensors: list[Tensor], numbers: Any, stack: contextlib.ExitStack) -> Results:
        for position in sorted({*self.written, *self._gradients}):
            tensors[position] = tensors[position].clone()
        for position, gradient in self._gradients.items():
            tensors[position].grad = tensors[gradient]
        for tensor, kind in zip(tensors, self._classes, strict=True):
            with_class(tensor, kind)
        stack.enter_context(snapshot.restored(tensors, numbers, self._twins))
        for position, scope in self._attributes.items():
            vars(tensors[position]).update(snapshot.scopes[scope].read())
        with snapshot.modes.applied(), snapshot.modes.intercepting():
            returned = self._invoke(snapshot.arguments)
        contents, versions = snapshot.read(), [*map(levels.version_of, tensors)]

        def require_unchanged(failure: object, *_: object) -> None:
            for position in self.written if failure is None else ():
                if levels.version_of(tensors[position]) != versions[position]:
                    raise self._writing(self.names[position])
            for old, new in zip(contents, snapshot.read(), strict=True) if failure is None else ():
                if old.keys() != new.keys() or any(old[key] is not new[key] for key in old):
                    raise self._writing("Python state")

        stack.push(require_unchanged)
        results: Results = [follow(output.address, returned, contents) for output in self.captured.outputs]
        for result, value in zip(results, self.captured.program.outputs, strict=False):
            if not isinstance(result, Tensor) or type_of(result) != value.type:
                raise Error(f"{self.title} gives other results under a transformation than without one.")
        return results + [tensors[p].detach() if p in self._leaves else tensors[p] for p in self.written]

    def _writing(self, what: str) -> Error:
        return Error(
            f"The backward pass of {self.title} changes {what}, which a compiled backward pass cannot repeat. "
            "Call backward() inside the compiled function."
        )


def is_variable(tensor: Tensor) -> bool:
    """Autograd allows no write to such a tensor, so any write to it is made out of its sight."""
    return tensor.is_leaf and tensor.requires_grad


def _like(tensor: Tensor) -> Tensor:
    """With none of its hooks, its gradient or its tangent."""
    return tensor.detach() if not tensor.is_inference() else tensor.new_empty_strided(tensor.shape, tensor.stride())

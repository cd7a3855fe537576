"""Pieces on split state. They are deferred, as are the ops between them, until Python needs a value."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from shardwright.capture.dynamic.dimensions import Dynamic
from shardwright.capture.introspection.modes import without_modes
from shardwright.capture.introspection.tensors import unsupported_kind
from shardwright.frontends.breaks.generators import first_ranks_draws
from shardwright.frontends.breaks.pieces import PieceCall, Pieces, state_in, step_arguments
from shardwright.frontends.breaks.reach import Reach
from shardwright.frontends.deferred.calls import DeferredCalls
from shardwright.frontends.deferred.engine import Engine
from shardwright.frontends.deferred.queue import QUEUE
from shardwright.frontends.deferred.state import DEFERRAL
from shardwright.frontends.deferred.tasks import Task, TaskKind
from shardwright.frontends.deferred.tensor import DeferredTensor
from shardwright.runtime.state.tensor import DatalessTensor, guard_optimizer


class SplitPieces(Pieces):
    def __init__(self, engine: Engine, dynamic: Dynamic, fullgraph: bool = False) -> None:
        super().__init__(engine.history.breaks, self._deferred_calls, self.adopt, fullgraph)
        self.engine, self._dynamic = engine, dynamic if isinstance(dynamic, bool) else None

    def _deferred_calls(self, call: PieceCall) -> DeferredCalls:
        dynamic = self._dynamic if call.kind is TaskKind.CALL else False
        name = call.__qualname__
        return DeferredCalls(self.engine, name, call.kind, call, lambda named: call(**named), (), dynamic, True)

    def adopt(self, name: str, thing: Module | Optimizer) -> None:
        """Collective, if any of its state is whole. That is split, unless its class has to do the arithmetic."""
        engine = self.engine
        if isinstance(thing, Optimizer) and not isinstance(thing, LBFGS):  # Its state is no parameter's own.
            engine.stepped_in_python[name] = thing
        plain = (x for x in state_in(thing) if not isinstance(x, DatalessTensor | DeferredTensor))
        whole = {id(x): x for x in plain if not (is_lazy(x) or unsupported_kind(x)) and x.is_leaf}.values()
        if not whole:
            return
        with QUEUE.lock, without_modes():
            engine.note_roots()
            engine.note_roots({name: thing})
            QUEUE.run()
            engine.adopt(list(whole))

    @contextlib.contextmanager
    def for_one_call(self, reach: Reach, named: dict[str, Module | Optimizer]) -> Iterator[None]:
        """Collective. Within the block, what a decorated function can reach is as if it had been prepared."""
        engine, state = self.engine, reach.state()
        optimizers = {name: x for name, x in named.items() if isinstance(x, Optimizer)}
        children = {id(child) for x in named.values() if isinstance(x, Module) for child in x.children()}
        roots: dict[str, Any] = {name: x for name, x in named.items() if id(x) not in children}
        for tensor, description in state:
            if tensor not in engine.known:
                engine.note(tensor, description)
        previews: list[Callable[[], Task | None]] = [
            functools.partial(piece.preview, step_arguments(name, x, x.step))
            for name, x in optimizers.items()
            if isinstance(piece := self.piece(name, TaskKind.STEP), DeferredCalls)
        ]
        loose: dict[str, Tensor] = {description.name: x for x, description in state[:1]}
        with (
            engine.lent(roots or loose, previews),
            first_ranks_draws(engine.group, engine.compiler.name, reach.objects),
        ):
            given = {id(x) for x in (reach.function, *reach.arguments.values(), *optimizers.values())}
            for name, thing in roots.items():
                if id(thing) in given:  # Any other is split when it is first called.
                    self.adopt(name, thing)
            try:
                yield
                DEFERRAL.settle()
            finally:
                for optimizer in optimizers.values():
                    guard_optimizer(optimizer)

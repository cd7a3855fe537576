"""A compiled function that goes on in Python where it cannot be captured."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, ParamSpec, TypeVar

from torch.optim import Optimizer

from shardwright.capture import Role
from shardwright.capture.captured import FlatCall
from shardwright.capture.introspection.modes import without_modes
from shardwright.errors import Error
from shardwright.frontends.binding import Args, Kwargs
from shardwright.frontends.breaks.history import BreakHistory
from shardwright.frontends.breaks.pieces import PieceCall, Pieces
from shardwright.frontends.breaks.reach import Reach
from shardwright.frontends.breaks.split import SplitPieces
from shardwright.frontends.deferred.backward import require_backward
from shardwright.frontends.deferred.engine import Engine
from shardwright.frontends.deferred.state import whole_results
from shardwright.frontends.function import CompiledFunction
from shardwright.frontends.options import KernelOptions
from shardwright.runtime.runner import Runner
from shardwright.runtime.state.tensor import ShardedTensor

P = ParamSpec("P")
R = TypeVar("R")


class BreakableFunction(CompiledFunction[P, R]):
    def explain(self) -> str:
        """Each graph break so far with its cost, and then the plans. It runs nothing, so one rank alone may ask."""
        kinds = [vars(self)[name] for name in ("_local_pieces", "_split_pieces") if name in vars(self)]
        parts = [str(pieces.history) for pieces in kinds or [self._local_pieces]]
        latest = self._latest or self._previous
        plan = latest and latest.target.plan
        for history in (x.engine.history for x in kinds if isinstance(x, SplitPieces) and x.engine.history.programs):
            parts.append(str(history))
            plan = plan or history.main_plan
        return "\n\n".join([*parts, plan.explain()] if plan else parts)

    @functools.cached_property
    def _local_pieces(self) -> Pieces:
        return Pieces(BreakHistory(), functools.partial(_LocalPiece, self._compiler.options.for_pieces()))

    @functools.cached_property
    def _split_pieces(self) -> SplitPieces:
        return SplitPieces(Engine(self._compiler, {}), self._compiler.options.dynamic)

    def _may_break(self) -> bool:
        return not self._compiler.options.fullgraph

    def _call_in_python(self, reason: str, args: Args, kwargs: Kwargs) -> object:
        compiler = self._compiler
        if self._batch_mode != "same" and self._is_distributed():
            raise Error(
                f"{reason} With batch='same', {compiler.name} would run in Python, but with "
                f"batch={self._batch_mode!r} it has to be captured as a whole."
            )
        compiler.captures.note_break(reason)
        with without_modes():
            reach = Reach(self._function, self._binder.by_name(args, kwargs), policy=compiler.captures.heuristic)
        named, pieces = reach.named(), self._split_pieces if self._splits_state(reach) else self._local_pieces
        with contextlib.ExitStack() as stack:
            stack.enter_context(pieces.history.measuring(compiler.name, reason))
            if isinstance(pieces, SplitPieces):
                stack.enter_context(pieces.for_one_call(reach, named))
            del reach  # It holds the gradients that the step may drop.
            for name, thing in named.items():
                if isinstance(thing, Optimizer):
                    stack.enter_context(pieces.compiling_step(name, thing))
            with pieces.compiling_modules(named.items(), self._function):
                result = self._function(*args, **kwargs)  # type: ignore[arg-type]
            return whole_results(result) if isinstance(pieces, SplitPieces) else result

    def _splits_state(self, reach: Reach) -> bool:
        """A job of one process does so too, to keep a model that is left on the host on its GPU."""
        if self._compiler.planning is None:
            return False
        device = self._compiler.device_for(reach)
        state = (x for x, role in zip(reach.tensors, reach.roles, strict=True) if role is Role.STATE)
        return self._is_distributed() or any(isinstance(x, ShardedTensor) or x.device != device for x in state)


class _LocalPiece:
    """A piece on one device. It runs at once, and a backward pass goes through it from outside."""

    def __init__(self, options: KernelOptions, call: PieceCall) -> None:
        self._function: CompiledFunction[..., Any] = _Differentiable(call, (), None, None, options)
        self.note_break = self._function._compiler.captures.note_break

    def __call__(self, arguments: dict[str, Any]) -> Any:
        return self._function(**arguments)


class _Differentiable(CompiledFunction[..., Any]):
    def _run(self, runner: Runner, call: FlatCall, *others: Any) -> object:
        device = runner.target.device
        traced_on = None if device.type == "cpu" else device
        require_backward(self._compiler.name, runner.captured, call, self._binder.invoke, traced_on)
        return super()._run(runner, call, *others)

"""Runs plain PyTorch so that it can be compared with a compiled call: on copies, and with our random numbers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

import torch

from shardwright.capture.dispatch.dispatch_mode import DispatchTracer
from shardwright.capture.dispatch.origins import Origins
from shardwright.capture.dispatch.schemas import schema_of, tensors_in
from shardwright.capture.dynamic.host_scalars import Tape
from shardwright.capture.guards.bytecode import BytecodeTracer
from shardwright.capture.guards.frame import Frame
from shardwright.capture.introspection.objects import Category, category_of
from shardwright.capture.introspection.scopes import Substitution, swapped
from shardwright.capture.introspection.tensors import copy_autograd, own_attributes
from shardwright.capture.log_text import LogText
from shardwright.capture.side_effects import EffectRecorder, FileProxy, muting
from shardwright.errors import Error
from shardwright.ir import Program, interpret
from shardwright.torch_internals import OpOverload, TorchDispatchMode


@contextlib.contextmanager
def on_copies(frame: Frame, copy_of: Callable[[int], torch.Tensor]) -> Iterator[None]:
    """Within the block, each of the frame's tensors has a copy in its place. All that it can see is put back after."""
    proxies, accumulators = {}, []
    for position, real in enumerate(frame.tensors):
        proxies[id(real)] = copy = copy_of(position)
        if real.is_leaf:
            accumulators.append(copy_autograd(real, copy))
        else:
            with torch.enable_grad():
                proxies[id(real)] = copy.requires_grad_().view_as(copy)
    for real in frame.tensors:
        vars(proxies[id(real)]).update(swapped(own_attributes(real), proxies))
        if real.is_leaf:
            proxies[id(real)].grad = proxies.get(id(real.grad))
    saved = [(scope, scope.read()) for scope, _, _ in frame.scopes]
    lists = [(thing, len(thing)) for thing in frame.objects if type(thing) is list]  # One that only grows is no scope.
    try:
        for scope, contents in saved:
            scope.write(swapped(contents, proxies))
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for grown, length in lists:
            del grown[length:]
        for scope, contents in saved:
            scope.write(contents)


@contextlib.contextmanager
def silently(frame: Frame, compiled: bool) -> Iterator[None]:
    """Drops what a call prints, logs and writes to files."""

    def refuse(error: Error) -> NoReturn:
        raise error

    effects = EffectRecorder(BytecodeTracer(cast(Any, None)), refuse, LogText(torch.clone, set()))
    files = {id(thing): FileProxy(thing, effects) for thing in frame.objects if category_of(thing) is Category.FILE}
    with contextlib.ExitStack() as stack:
        if compiled:
            muting.is_on = True
            stack.callback(setattr, muting, "is_on", False)
        else:
            scopes = [scope for scope, _, _ in frame.walked]
            stack.enter_context(Substitution(scopes, lambda saved: [swapped(held, files) for held in saved]))
            stack.enter_context(effects.recording(may_read_files=True))
        yield


class SameDraws(TorchDispatchMode):
    """For one eager step. Its random ops give what they give in a compiled step, which starts by drawing a seed."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self._seed, self._recorder = (
            int(torch.randint(1 << 62, (), device="cpu")),
            DispatchTracer(Tape([]), Origins({})),
        )
        self.dtypes: set[torch.dtype] = set()
        """The floating types in which the step has computed, apart from those of single numbers."""

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._draw(op, args, kwargs or {}) if _draws(op) else op(*args, **(kwargs or {}))
        self.dtypes |= {x.dtype for x in tensors_in(result) if x.is_floating_point() and x.numel() > 1}
        return result

    def _draw(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Captures the one op, and interprets it."""
        recorder = self._recorder
        plain = {id(x): x.detach().requires_grad_(False) for x in tensors_in([args, kwargs])}
        with recorder.fake_mode, recorder:
            fakes = op(*(plain.get(id(x), x) for x in args), **{key: plain.get(id(x), x) for key, x in kwargs.items()})
        reals, _, inputs = zip(*recorder.constants, strict=True) if recorder.constants else ((), (), ())
        results = tensors_in(fakes)
        program = Program.of([recorder.draws.seed, *inputs], [recorder.memory.read(fake) for fake in results])
        values = interpret(program, [torch.tensor(self._seed, device=results[0].device), *reals])
        recorder.constants.clear()
        targets = [args[at] if at < len(args) else kwargs[name] for at, name in schema_of(op).targets]
        targets = targets or [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in results]
        filled = [target.copy_(value) for target, value in zip(targets, values, strict=True)]
        return filled[0] if isinstance(fakes, torch.Tensor) else tuple(filled)


def _draws(op: OpOverload) -> bool:
    """A library's fused attention or recurrence counts as random even without dropout. With it, it keeps its own."""
    names = [argument.name for argument in op._schema.arguments] if schema_of(op).random else None
    return names is not None and not {"dropout_p", "dropout"} & set(names)

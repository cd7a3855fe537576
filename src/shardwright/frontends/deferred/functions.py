"""Lets `backward()` through the results of a parallelized function, whose forward pass has run as it always does."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwright.capture import Captured, Role
from shardwright.capture.captured import FlatCall
from shardwright.capture.introspection.sources import state_at
from shardwright.capture.tracer import Invoke
from shardwright.frontends.captures import MOST_PROGRAMS
from shardwright.frontends.compiler import Compiler
from shardwright.frontends.deferred.backward import CallNode, Derivatives, saved_positions, values_of
from shardwright.frontends.deferred.engine import Engine
from shardwright.frontends.deferred.tasks import Cell, Future, SharedSeed
from shardwright.ir import QualifiedName, State, StateRole
from shardwright.runtime.state.tensor import ShardedTensor, make_sharded, placeholder


class ShardedGraphs:
    def __init__(self, compiler: Compiler, invoke: Invoke) -> None:
        self._engine, self._invoke = Engine(compiler, {}), invoke
        self._derivatives: dict[Captured, Derivatives] = {}

    def call(
        self, captured: Captured, call: FlatCall, seed: int | None, run: Callable[[], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        """Gives the outputs of `run`, with a node in the graph."""
        engine, frame = self._engine, call.frame
        if (derivatives := self._derivatives.get(captured)) is None:
            derivatives = Derivatives(captured, frame, self._invoke, engine.compiler.traced_device())
            self._derivatives = dict([*self._derivatives.items(), (captured, derivatives)][-MOST_PROGRAMS:])
        values = {position: self._copy(frame.tensors[position]) for position in derivatives.retracer.written}
        outputs = run()
        for tensor, source, role in zip(frame.tensors, frame.tensor_sources, frame.roles, strict=True):
            if role is not Role.DATA and tensor not in engine.known:
                engine.note(tensor, state_at(source, role, tensor))
        values |= values_of(frame, [position for position in saved_positions(frame) if position not in values])
        CallNode(engine, derivatives, call, values, None if seed is None else SharedSeed(seed)).attach(outputs, frame)
        return outputs

    def _copy(self, tensor: Tensor) -> Cell:
        """The value of a tensor that the call is about to overwrite."""
        if not isinstance(tensor, ShardedTensor):
            return Cell(Future.of(tensor), tensor.stride())
        name, shard = f"the former {tensor.shard.name}", tensor.shard
        local = torch.zeros_like(shard.local) if shard.zeroed else shard.local.clone()
        shard = dataclasses.replace(shard, local=local, name=name, is_result=True, zeroed=False)
        copy = make_sharded(
            placeholder(tensor.shape, tensor.dtype, tensor.device).detach(), shard, tensor.whole_strides
        )
        state = State(name, StateRole.RESULT, QualifiedName([name]))
        return Cell(
            Future(tuple(copy.shape), copy.dtype, copy.device, (), copy, state, self._engine), copy.whole_strides
        )

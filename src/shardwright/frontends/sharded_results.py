"""Results that stay sharded after their call, and that a later call takes where they lie.

To the planner and the runtime they are state with a role of their own, so they are pinned, resharded, gathered and
saved like any other. They are what saved activations and lazy outputs need.
"""

import dataclasses
from collections.abc import Collection

from shardwright.capture import Captured, Frame
from shardwright.ir import QualifiedName, State, StateRole
from shardwright.ir.counts import counts_in
from shardwright.runtime.state.tensor import is_sharded_result


def with_sharded_results(captured: Captured, frame: Frame, keeps_results: bool) -> Captured:
    """Marks the inputs that are sharded results. With `keeps_results`, the function's own stay sharded too."""
    inputs = zip(captured.program.inputs, captured.tensors, strict=False)
    names = {value.name for value, position in inputs if is_sharded_result(frame.tensors[position])}
    return _marked(captured, names, keeps_results) if names or keeps_results else captured


def _marked(captured: Captured, names: Collection[str], keeps_results: bool) -> Captured:
    program, boundary = captured.program, captured.boundary
    taken = {n: _result(value.name) for n, value in enumerate(program.inputs) if value.name in names}
    # A tensor that shares memory with another has to be whole, and a single number has nothing to shard.
    aliased = {view.output for view in captured.views} | {view.base for view in captured.views if not view.of_input}
    kept = {
        n: _result(f"result {n}")
        for n, output in enumerate(captured.outputs)
        if keeps_results
        and output.address[0] is None
        and n not in aliased
        and not counts_in(program.outputs[n].shape)
        and program.outputs[n].type.numel > 1
    }
    return dataclasses.replace(
        captured,
        boundary=dataclasses.replace(boundary, state={**taken, **boundary.state}, created={**kept, **boundary.created}),
        steady=captured.steady and _marked(captured.steady, names, keeps_results),
    )


def _result(name: str) -> State:
    return State(name, StateRole.RESULT, QualifiedName([name]))

"""Where autograd's graph crosses the boundary of a captured function: into its inputs, and out through its results."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from shardwright.capture.introspection.callers import callers
from shardwright.capture.patches.table import Patch
from shardwright.errors import Error, GraphBreak
from shardwright.torch_internals import bindings

LOGS = "reads a tensor's value or appends to a list"
"""A reason why a function cannot be captured again under a transformation, though it can run in Python under one."""
_NEW_LEAF = -1
"""In place of a position: a leaf that the function made and handed out."""


@dataclass(frozen=True)
class AutogradInfo:
    reaches: tuple[frozenset[int], ...] = ()
    """For each output of the program, the tensors of the frame that its gradient flows to."""
    differentiates: bool = False
    """Whether the function runs a backward pass of its own."""
    refusal: str | None = None
    """Why the function cannot be captured again under a transformation. Nothing is then reached."""
    runs_python: bool = False
    """Whether a backward pass through it may run hooks or custom functions."""
    retains_gradients: bool = False
    interior: tuple[int, ...] = ()
    """The outputs that others are computed from. From outside, the gradient that passes through them cannot be seen."""


def attach_external_graph(fake: Tensor, name: str, leaves: Sequence[Tensor]) -> None:
    """Gives `fake` the graph of a tensor that was computed before the call, perhaps from any of the `leaves`."""
    with torch.enable_grad():
        cast(Any, _ExternalGraph).apply([fake], name, GRADIENT_SOURCE, *leaves)


class _ExternalGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxed: list[Tensor], name: str, *_: Tensor) -> Tensor:
        ctx.source = name
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise GraphBreak(
            f"A backward pass reaches {ctx.source}, which was computed outside the compiled function, and cannot go "
            "on from there. Compute it inside, detach it, or differentiate with torch.func."
        )


GRADIENT_SOURCE = torch.zeros((), device="cpu", requires_grad=True)
"""An operand that makes an autograd node's results require a gradient."""


def refuse_hidden_gradient(result: Any) -> None:
    """For an `interior` result. A backward pass raises if the caller looks at its gradient, which is only a part."""
    if result.grad_fn is None or result._backward_hooks is not None:
        return
    reference, hooks = weakref.ref(result), OrderedDict[int, Any]()

    def check(_: object) -> None:
        tensor = reference()
        if hooks or (tensor is not None and (tensor.retains_grad or _is_asked_for(tensor))):
            raise Error(
                "A compiled call has computed other results from this tensor, so a part of its gradient stays within "
                "that call, where no hook, retain_grad() or autograd.grad() sees it. Do that and the backward pass "
                "inside one compiled function with no graph break, or call the modules before and after it one by one."
            )

    # The node keeps both tables. Only the second is the tensor's, to which the caller's hooks go.
    for table in (OrderedDict({0: check}), hooks):
        result._backward_hooks = table
        result.grad_fn._register_hook_dict(result)


def _is_asked_for(tensor: Tensor) -> bool:
    """Whether it is among the `inputs` of a backward pass that is running. A GPU's runs on another thread."""
    frames = (frame for innermost in sys._current_frames().values() for frame in callers(innermost))
    calls = (frame.f_locals for frame in frames if frame.f_code.co_name == Patch.RUN_BACKWARD.names[0])
    inputs = (call["args"][3] if len(call["args"]) > 3 else call["kwargs"].get("inputs", ()) for call in calls)
    return any(x is tensor for each in inputs for x in each)


def inspect_graph(results: Sequence[Tensor], boundary: Collection[Any]) -> tuple[bool, tuple[int, ...]]:
    """Whether a custom function lies between the results and the `boundary`'s nodes, and which results are interior."""
    pending: list[Any] = [result.grad_fn for result in results]
    nodes, edges = set[Any](), set[Any]()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes and node not in boundary:
            nodes.add(node)
            edges.update(node.next_functions)
            pending += [child for child, _ in node.next_functions]
    interior = tuple(n for n, x in enumerate(results) if x.grad_fn is not None and (x.grad_fn, x.output_nr) in edges)
    return any(isinstance(node, bindings._FunctionBase) for node in nodes), interior


def gradient_targets(
    results: Sequence[Tensor], inputs: Mapping[int, tuple[Tensor, Any]], read: Collection[int]
) -> list[frozenset[int]] | None:
    """For each result, the inputs that its gradient flows to. None if it flows to a new leaf among the results.

    `inputs` has each input with the `grad_fn` that it began with. A custom function may differentiate by tensors that
    are not in its graph, as reentrant checkpointing does, so it counts as reaching every leaf that the program `read`.
    """
    leaves = {id(x): position for position, (x, node) in inputs.items() if node is None}
    hidden = frozenset(p for p, (x, node) in inputs.items() if node is None and x.requires_grad and p in read)
    leaves = {id(x): _NEW_LEAF for x in results if x.requires_grad and x.is_leaf} | leaves
    known: dict[Any, frozenset[int]] = {node: frozenset([p]) for p, (_, node) in inputs.items() if node is not None}
    known[None] = frozenset()

    def of_leaf(leaf: Tensor) -> frozenset[int]:
        return frozenset([leaves[id(leaf)]] if leaf.requires_grad and id(leaf) in leaves else [])

    pending = [result.grad_fn for result in results]
    while pending:
        node: Any = pending.pop()
        if node in known:
            continue
        below = [child for child, _ in node.next_functions]
        if missing := [child for child in below if child not in known]:
            pending += [node, *missing]
        elif isinstance(node, bindings._functions.AccumulateGrad):
            known[node] = of_leaf(node.variable)
        else:
            parts = [known[child] for child in below] + [hidden] * isinstance(node, bindings._FunctionBase)
            largest = max(parts, key=len, default=known[None])
            known[node] = (
                largest if all(part is largest or part <= largest for part in parts) else largest.union(*parts)
            )
    reaches = [of_leaf(result) if result.is_leaf else known[result.grad_fn] for result in results]
    return None if any(_NEW_LEAF in reached for reached in reaches) else reaches

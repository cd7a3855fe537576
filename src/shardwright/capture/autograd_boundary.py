"""Where autograd's graph crosses the boundary of a captured function: into its inputs, and out through its results."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from shardwright.errors import Error
from shardwright.torch_internals import bindings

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
        raise Error(
            f"A backward pass reaches {ctx.source}, which was computed outside the compiled function, and cannot go "
            "on from there. Compute it inside, detach it, or differentiate with torch.func."
        )


GRADIENT_SOURCE = torch.zeros((), device="cpu", requires_grad=True)
"""An operand that makes an autograd node's results require a gradient."""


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

"""The three transformations that all others are made of: vmap, jvp and vjp, each on a function of a list of tensors.

They run during capture, on fake tensors. A result is None where eager code would have no tensor.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from shardwright.capture.introspection import functorch

Results = list[Tensor | None]
Flat = Callable[[list[Tensor]], Results]


@dataclass(frozen=True)
class Vmap:
    """Returns two lists in one: the results that vary over the batch, which is their first dimension,
    and the others.
    """

    dims: tuple[int | None, ...]
    size: int
    randomness: str

    def __call__(self, function: Flat, operands: list[Tensor]) -> Results:
        try:
            return self._batched(function, operands)
        except RuntimeError as error:
            if not functorch.has_mask_per_sample(error):
                raise
        each: list[Any] = [*map(function, functorch.samples(operands, self.dims, self.size, self.randomness))]
        varying = [None if parts[0] is None else torch.stack(parts) for parts in zip(*each, strict=True)]
        return varying + [None] * len(varying)

    def _batched(self, function: Flat, operands: list[Tensor]) -> Results:
        with functorch.batching(self.size, self.randomness) as level:
            batched = [x if dim is None else level.wrap(x, dim) for x, dim in zip(operands, self.dims, strict=True)]
            results = [(None, None) if y is None else level.unwrap(y) for y in function(batched)]
        varying = [None if y is None or dim is None else y.movedim(dim, 0) for y, dim in results]
        return varying + [y if dim is None else None for y, dim in results]


@dataclass(frozen=True)
class Jvp:
    """Takes the operands, and then the tangents of those `with_tangent`. Returns the results, and their tangents."""

    with_tangent: tuple[int, ...]

    def __call__(self, function: Flat, operands: list[Tensor]) -> Results:
        duals, tangents = _split_last(operands, len(self.with_tangent))
        with functorch.forward_mode() as level:
            # PyTorch lays a tangent out like its primal, which it cannot do for an expanded one.
            for position, tangent in zip(self.with_tangent, tangents, strict=True):
                duals[position] = forward_ad.make_dual(duals[position].clone(), tangent.clone())
            pairs = [(None, None) if y is None else forward_ad.unpack_dual(y) for y in function(duals)]
            return [None if y is None else level.unwrap(y) for part in (0, 1) for y in (pair[part] for pair in pairs)]


@dataclass(frozen=True)
class Vjp:
    """Takes the operands, and then the cotangents of the results that are `given`. Returns the gradients that are
    `wanted`.
    """

    wanted: tuple[int, ...]
    given: tuple[int, ...]
    creates_graph: bool
    keeps_results: bool = False
    """Whether the function's own results come first."""

    def __call__(self, function: Flat, operands: list[Tensor]) -> Results:
        tracked, cotangents = _split_last(operands, len(self.given))
        with functorch.reverse_mode() as (level, variable):
            # Where it can, this accumulates into leaves: reentrant checkpointing serves `backward` but not `grad`.
            accumulates = not (level.number or self.creates_graph)
            for position in self.wanted:
                tracked[position] = variable(tracked[position].detach() if accumulates else tracked[position])
            variables, results = [tracked[position] for position in self.wanted], function(tracked)
            ends = [(results[position], x) for position, x in zip(self.given, cotangents, strict=True)]
            roots = [y for y, _ in ends if y is not None and y.requires_grad]
            seeds = [x.clone() for y, x in ends if y is not None and y.requires_grad]  # A hook may overwrite them.
            gradients: Sequence[Tensor | None] = [None] * len(variables)
            if roots and accumulates:
                torch.autograd.backward(roots, seeds)
                gradients = [x.grad for x in variables]
            elif roots:
                gradients = torch.autograd.grad(roots, variables, seeds, True, self.creates_graph, allow_unused=True)
            return [None if y is None else level.unwrap(y) for y in [*(results * self.keeps_results), *gradients]]


Transform = Vmap | Jvp | Vjp


def apply_transforms(steps: Sequence[Transform], function: Flat, operands: list[Tensor]) -> Results:
    """Applies the transformations in order, so the last is the outermost."""
    if not steps:
        return function(operands)
    return steps[-1](lambda inner: apply_transforms(steps[:-1], function, inner), operands)


def allow_higher_order(steps: Sequence[Transform]) -> contextlib.AbstractContextManager[object]:
    """Makes capture decompose the ops that have only a first derivative, if the steps need a second."""
    second = sum(isinstance(step, Vjp) for step in steps) > 1
    return functorch.higher_order() if second else contextlib.nullcontext()


def _split_last(tensors: list[Tensor], count: int) -> tuple[list[Tensor], list[Tensor]]:
    return tensors[: len(tensors) - count], tensors[len(tensors) - count :]

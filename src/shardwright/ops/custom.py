"""Users' own ops, with the signatures that they have declared and that have been tested on an example."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from shardwright.errors import Error
from shardwright.ir import Node, Op, Signature, Type
from shardwright.ir.op import Results
from shardwright.ir.signature import Dims
from shardwright.ops.elementwise import COMBINE
from shardwright.ops.library import Aten


@dataclass(frozen=True)
class Declaration:
    text: str
    whole: str
    reduction: str
    flops: float
    """The operations for each point of the loop nest."""

    def signature(self, operands: Sequence[Type], results: Sequence[Type]) -> Signature:
        parsed = Signature.parse(self.text, operands, results, whole=self.whole)
        return dataclasses.replace(parsed, reduction=self.reduction)


@dataclass(frozen=True)
class Custom(Op):
    """A user's op. Its text includes the declaration, so a plan that was made under another one is not reused."""

    any_precision = False
    call: Aten
    declaration: Declaration
    numbers: tuple[int, ...]
    """The operands that stand for Python numbers, which the declaration does not name."""

    @property
    def name(self) -> str:
        return self.call.name

    def __str__(self) -> str:
        text, whole, reduction, flops = dataclasses.astuple(self.declaration)
        return f"{self.call}[{text!r}, whole={whole!r}, reduction={reduction}, flops={flops}]"

    @property
    def may_raise(self) -> bool:
        return True

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        signature = self.declaration.signature([x for at, x in enumerate(operands) if at not in self.numbers], results)
        named = iter(signature.operands)
        dims = tuple(() if position in self.numbers else next(named) for position in range(len(operands)))
        return dataclasses.replace(signature, operands=dims)

    def flops(self, node: Node) -> float:
        return self.declaration.flops * math.prod(node.signature.sizes)

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> Results:
        return self.call.evaluate(operands, types, device)


_declarations: dict[Hashable, Declaration] = {}


def declare(node: Node, options: Hashable, declaration: Declaration, example: Sequence[torch.Tensor]) -> None:
    """Checks the declaration on the node's `example` operands. It then holds for calls with the same `options`."""
    assert isinstance(node.op, Aten)
    signature = declaration.signature([operand.type for operand in node.operands], node.types)
    expected = node.op.evaluate(example, node.types, example[0].device)
    for factor in signature.splittable:
        positions = torch.arange(signature.sizes[factor], device=example[0].device)
        for parts in (positions.tensor_split([1]), positions.tensor_split(2), (positions[1::2], positions[::2])):
            mismatch = _split_mismatch(node, signature, factor, parts, example, expected)
            if mismatch is not None:
                name = signature.names[factor]
                raise Error(
                    f"The signature {declaration.text!r} is wrong for {node.op.name}: split along {name!r} into "
                    f"{len(parts[0])} and {len(parts[1])}, {mismatch}. Correct it, or pass whole={name!r}."
                )
    _declarations[node.op.overload, options] = declaration


def declared(node: Node, options: Hashable) -> Node:
    """The call with its declaration, if it has one that fits its shapes. Otherwise it runs whole."""
    assert isinstance(node.op, Aten)
    declaration = _declarations.get((node.op.overload, options))
    if declaration is None:
        return node
    op = Custom(node.op, declaration, tuple(at for at, operand in enumerate(node.operands) if operand.weak))
    try:
        op.signature(tuple(operand.type for operand in node.operands), node.types)
    except ValueError:
        return node
    return Node(op, node.operands, node.types)


def _split_mismatch(
    node: Node,
    signature: Signature,
    factor: int,
    parts: Sequence[torch.Tensor],
    example: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
) -> str | None:
    """What goes wrong if each of `parts` of the factor is computed on its own."""
    take = functools.partial(_take, signature, factor)
    shards = []
    for part in parts:
        operands = [take(x, dims, part) for x, dims in zip(example, signature.operands, strict=True)]
        try:
            shards.append(node.op.evaluate(operands, node.types, example[0].device))
        except Exception as error:
            return f"it raises {error!r}"
    for position, (whole, dims) in enumerate(zip(expected, signature.results, strict=True)):
        pairs = [(shard[position], take(whole, dims, part)) for shard, part in zip(shards, parts, strict=True)]
        if any(actual.shape != wanted.shape for actual, wanted in pairs):
            return f"result {position} has the wrong shape"
        if not any(factor in dim for dim in dims):
            if not _close(COMBINE[signature.reduction].function(*(actual for actual, _ in pairs)), whole):
                return f"result {position} is not the {signature.reduction} of the parts' results"
        elif not all(_close(*pair) for pair in pairs):
            return f"result {position} has other values"
    return None


def _take(signature: Signature, factor: int, x: torch.Tensor, dims: Dims, part: torch.Tensor) -> torch.Tensor:
    for dim, factors in enumerate(dims):
        if factor in factors:
            factored: torch.Tensor = x.unflatten(dim, [signature.sizes[other] for other in factors])
            return factored.index_select(dim + factors.index(factor), part).flatten(dim, dim + len(factors) - 1)
    return x


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether they agree in half of the dtype's digits."""
    if not (expected.is_floating_point() or expected.is_complex()) or expected.numel() == 0:
        return torch.equal(actual, expected)
    tolerance = torch.finfo(expected.dtype).eps ** 0.5
    typical = expected.abs().nan_to_num(0, 0).double().mean().item()
    return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)

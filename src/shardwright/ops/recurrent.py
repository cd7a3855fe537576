"""One layer of an LSTM, a GRU or a plain recurrent network. Samples can be split; time and features stay whole.

The library runs the loop over time, so a program does not grow with the length of its sequences. The gradient runs the
layer again, since what a library saves for its backward pass has a size and a meaning that only it knows.
"""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.ir import Node, Op, Signature, Type, Value
from shardwright.ir.op import Results
from shardwright.ops.lowering import define_differentiable_op, lowers


@dataclass(frozen=True)
class Recurrence(Op):
    """Takes the sequence, the initial states and the weights. Gives the outputs and the final states."""

    ordered = True
    cell: str
    """The name of PyTorch's function: `lstm`, `gru`, `rnn_tanh` or `rnn_relu`."""
    biased: bool
    bidirectional: bool

    def describe(self, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Signature:
        """Sequences and states have three dimensions, with the samples in the middle. Weights have fewer."""
        named: list[tuple[Type, list[Hashable]]] = [
            (type_, ["b" if (len(type_.shape), dim) == (3, 1) else (tensor, dim) for dim in range(len(type_.shape))])
            for tensor, type_ in enumerate(operands + results)
        ]
        whole = {name for _, names in named for name in names} - {"b"}
        return Signature.of(named[: len(operands)], named[len(operands) :], whole=whole)

    def flops(self, node: Node) -> float:
        steps, samples, _ = node.operands[0].shape
        return 2 * steps * samples * sum(x.type.numel for x in node.operands if x.rank == 2)

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> Results:
        return self._run([x.contiguous() for x in operands], training=False)

    def _run(self, inputs: Sequence[torch.Tensor], training: bool) -> Results:
        states, weights = (inputs[1:3], inputs[3:]) if self.cell == "lstm" else (inputs[1], inputs[2:])
        # The libraries warn of weights that do not lie in one block, and of routes that they cannot take.
        with warnings.catch_warnings(action="ignore"):
            run = getattr(torch, self.cell)
            return tuple(run(inputs[0], states, weights, self.biased, 1, 0.0, training, self.bidirectional, False))


@dataclass(frozen=True)
class RecurrenceGradient(Recurrence):
    """Takes the operands of `Recurrence` and the gradients of its results. Gives the gradients of those operands."""

    def flops(self, node: Node) -> float:
        return 3 * super().flops(node)

    def evaluate(self, operands: Sequence[torch.Tensor], types: Sequence[Type], device: torch.device) -> Results:
        with torch.inference_mode(False), torch.enable_grad():
            copies = [x.clone(memory_format=torch.contiguous_format) for x in operands]
            inputs = [x.requires_grad_() for x in copies[: len(types)]]
            return torch.autograd.grad(self._run(inputs, training=True), inputs, copies[len(types) :])


# Capture turns each recurrent layer into a PyTorch op with these schemas, forward and backward.
_OPTIONS = "str cell, bool biased, bool bidirectional"
_SCHEMAS = (
    f"(Tensor[] inputs, {_OPTIONS}) -> Tensor[]",
    f"(Tensor[] inputs, Tensor[] gradients, {_OPTIONS}) -> Tensor[]",
)


def _fake_forward(inputs: Sequence[torch.Tensor], *_: object) -> list[torch.Tensor]:
    x, *states = (tensor for tensor in inputs if tensor.dim() == 3)
    directions, _samples, features = states[0].shape
    return [x.new_empty(*x.shape[:2], directions * features), *(state.new_empty(state.shape) for state in states)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.options = inputs[1:]


def _differentiate(ctx: Any, gradients: Sequence[torch.Tensor]) -> tuple[object, ...]:
    return torch.ops.shardwright.recurrence_backward(ctx.saved_tensors, gradients, *ctx.options), None, None, None


_FAKES = _fake_forward, lambda inputs, *_: [x.new_empty(x.shape) for x in inputs]
define_differentiable_op("recurrence", _SCHEMAS, _FAKES, _save, _differentiate, "a recurrent layer")


@lowers(torch.ops.shardwright.recurrence)
def _recurrence(out: Sequence[Type], inputs: Sequence[Value], *options: Any) -> Sequence[Value]:
    return Node(Recurrence(*options), inputs, out).results


@lowers(torch.ops.shardwright.recurrence_backward)
def _recurrence_backward(
    out: Sequence[Type], inputs: Sequence[Value], gradients: Sequence[Value], *options: Any
) -> Sequence[Value]:
    return Node(RecurrenceGradient(*options), [*inputs, *gradients], out).results

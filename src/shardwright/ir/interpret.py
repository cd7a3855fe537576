"""The reference interpreter: runs a program one op at a time, through PyTorch."""

from collections.abc import Sequence

import torch

from shardwright.ir.op import Node, Value
from shardwright.ir.program import Program


def evaluate(node: Node, operands: Sequence[torch.Tensor], device: torch.device) -> Sequence[torch.Tensor]:
    results = node.op.evaluate(operands, node.types, device)
    return (results,) if isinstance(results, torch.Tensor) else results


@torch.no_grad()
def interpret(program: Program, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns every output, updates included. The inputs are left as they are."""
    device = inputs[0].device if inputs else torch.device("cpu")
    tensors = dict(zip(program.inputs, inputs, strict=True))

    def read(value: Value) -> torch.Tensor:
        return tensors[value] if value.number is None else torch.tensor(value.number, dtype=value.dtype, device=device)

    for node in program.nodes:
        results = evaluate(node, [read(operand) for operand in node.operands], device)
        for value, tensor in zip(node.results, results, strict=True):
            if tensor.shape != value.shape or tensor.dtype != value.dtype:
                raise TypeError(f"{node.op} gave {tensor.dtype}{list(tensor.shape)} in place of {value.type}")
            tensors[value] = tensor
    return [read(output) for output in program.outputs]

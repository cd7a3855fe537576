"""Calls of attention and its gradient on given tensors, with what they should give."""

import dataclasses
import math

import torch

from shardwright.fuse import Buffer, LibraryCall, StridedView
from shardwright.ir import Node, Program, Type, Value, interpret
from shardwright.ops.attention import Attention, AttentionGradient
from shardwright.ops.elementwise import opmath_dtype

_TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclasses.dataclass(frozen=True)
class Case:
    dtype: torch.dtype = torch.float32
    samples: int = 2
    heads: int = 2
    key_heads: int = 2
    queries: int = 19
    keys: int = 19
    size: int = 16
    value_size: int | None = None
    causal: bool = False
    scale: float = 0.3
    dropout: float = 0.0
    mask: str = ""
    """The dimensions that the mask is not broadcast along, of "bhqk"."""
    hidden: float | None = None
    """What the mask has for some scores of each row, and for all of the first row."""
    learned: bool = False
    layout: str = "packed"

    def __str__(self):
        changed = [name for name, value in vars(self).items() if value != getattr(Case, name)]
        return " ".join(f"{name}={getattr(self, name)}".replace("torch.", "") for name in changed) or "plain"

    @property
    def ops(self):
        options = self.causal, self.scale, self.dropout, bool(self.mask)
        return Attention(*options), AttentionGradient(*options, self.learned)

    def tensors(self, device):
        """Query, key, value and the output's gradient; and the operands that come last."""
        torch.manual_seed(0)
        rows, keys = (self.samples, self.heads, self.queries), (self.samples, self.key_heads, self.keys)
        width = self.value_size or self.size
        shapes = (*rows, self.size), (*keys, self.size), (*keys, width), (*rows, width)
        extras = []
        if self.mask:
            mask = torch.randn(
                [n if dim in self.mask else 1 for dim, n in zip("bhqk", (*rows, self.keys), strict=True)]
            )
            if self.hidden is not None:
                mask[mask < -0.5] = mask[0, 0, 0] = self.hidden
            extras.append(self._laid_out(mask, device))
        if self.dropout:  # The rows are numbered as in a shard of something large.
            numbers = torch.arange(math.prod(rows)).view(rows) * 3 + (1 << 33)
            extras += [torch.tensor(0x123456789ABCDEF, device=device), numbers.to(device)]
        return [self._laid_out(torch.randn(shape), device) for shape in shapes], extras

    def _laid_out(self, x, device):
        x = x.to(device, self.dtype)
        if self.layout == "offset":
            return x.new_zeros(*x.shape[:3], x.shape[3] + 1)[..., 1:].copy_(x)
        if self.layout == "broadcast":
            return x[:1, :, :1].expand(x.shape)
        order = {"packed": (1, 2), "contiguous": (0, 0), "transposed": (2, 3)}[self.layout]
        return x.transpose(*order).contiguous().transpose(*order)

    def run(self, evaluate, device="cpu"):
        """Both ops' results. `evaluate(op, operands, results)` fills those of one."""
        return self._run(evaluate, *self.tensors(device))

    def _run(self, evaluate, tensors, extras):
        *inputs, gradient = tensors
        sums = gradient.new_full(gradient.shape[:3], math.nan, dtype=opmath_dtype(gradient.dtype))
        saved = [gradient.new_full(gradient.shape, math.nan), sums.mT.contiguous().mT]
        gradients = [x.new_full(x.shape, math.nan) for x in (*inputs, *extras[: self.learned])]
        evaluate(self.ops[0], [*inputs, *extras], saved)
        evaluate(self.ops[1], [*inputs, *saved, gradient, *extras], gradients)
        return saved + gradients

    def assert_right(self, results):
        """Against the ops' expansion into products and a softmax, in float64."""

        def expanded(op, operands, results):
            values = [Value(Type(tuple(x.shape), x.dtype)) for x in operands]
            types = [Type(tuple(x.shape), x.dtype) for x in results]
            program = Program.of(values, op.expand(values, types, torch.device("meta")))
            for result, made in zip(results, interpret(program, operands), strict=True):
                result.copy_(made)

        wide = [[x.double() if x.is_floating_point() else x for x in part] for part in self.tensors("cpu")]
        for actual, expected in zip(results, self._run(expanded, *wide), strict=True):
            tolerance = _TOLERANCES[self.dtype]
            torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance)


def by_the_op(op, operands, results):
    op.evaluate_into(operands, results)


def call_of(op, operands, results):
    """The library call that has the tensors' layouts."""

    def window(x):
        buffer = Buffer(x.untyped_storage().nbytes() // x.element_size(), x.dtype)
        return StridedView(buffer, tuple(x.shape), x.stride(), x.storage_offset())

    inputs, outputs = ([Type(tuple(x.shape), x.dtype) for x in side] for side in (operands, results))
    return LibraryCall(Node(op, map(Value, inputs), outputs), tuple(map(window, operands)), tuple(map(window, results)))

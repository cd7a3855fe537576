"""Memory-bound programs for the kernel benchmark, each written once for PyTorch and once for JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, randn

SIZES = {"round": (4096, 1024), "odd": (3999, 1003)}
"""Rows and columns. A float32 matrix of either size takes about 16 MB."""


@dataclass(frozen=True)
class Program:
    """The first `differentiated` inputs get gradients. `in_jax` takes the `jax` module before the inputs."""

    inputs: Callable[[int, int], Sequence[Tensor]]
    differentiated: int
    in_torch: Callable[..., Tensor]
    in_jax: Callable[..., Any]


def _standardize(jax: Any, x: Any, axes: Any) -> Any:
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def _rotate(concatenate: Callable[..., Any], x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cos + concatenate([-x[..., half:], x[..., :half]], -1) * sin


def _heads(rows: int, columns: int) -> Sequence[Tensor]:
    width = columns // 16 * 2
    return randn(rows, 8, width), randn(rows, 1, width), randn(rows, 1, width)


def _images(rows: int, columns: int, layout: torch.memory_format) -> Sequence[Tensor]:
    channels = columns // 32 * 4
    x = randn(32, channels, rows // 128, 32 - columns % 2).contiguous(memory_format=layout)
    return x, randn(channels), randn(channels)


def _group_norm(jax: Any, x: Any, weight: Any, bias: Any) -> Any:
    normal = _standardize(jax, x.reshape(len(x), 4, -1), -1).reshape(x.shape)
    return jax.nn.silu(normal * weight[:, None, None] + bias[:, None, None])


def _cross_entropy(jax: Any, x: Any, labels: Any) -> Any:
    return -jax.numpy.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean()


PROGRAMS = {
    "bias-gelu": Program(
        lambda rows, columns: (randn(rows, columns), randn(columns)),
        2,
        lambda x, bias: F.gelu(x + bias),
        lambda jax, x, bias: jax.nn.gelu(x + bias, approximate=False),
    ),
    "swiglu": Program(
        lambda rows, columns: (randn(rows, columns), randn(rows, columns)),
        2,
        lambda gate, up: F.silu(gate) * up,
        lambda jax, gate, up: jax.nn.silu(gate) * up,
    ),
    "residual-layer-norm": Program(
        lambda rows, columns: (randn(rows, columns), randn(columns), randn(columns), randn(rows, columns)),
        3,
        lambda x, weight, bias, residual: F.layer_norm(x + residual, weight.shape, weight, bias),
        lambda jax, x, weight, bias, residual: _standardize(jax, x + residual, -1) * weight + bias,
    ),
    "rms-norm": Program(
        lambda rows, columns: (randn(rows, columns), randn(columns)),
        2,
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5),
        lambda jax, x, weight: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight,
    ),
    "masked-softmax": Program(
        lambda rows, columns: (randn(rows, columns), randn(rows, columns) > 1),
        1,
        lambda x, mask: (x * 0.125).masked_fill(mask, -torch.inf).softmax(-1),
        lambda jax, x, mask: jax.nn.softmax(jax.numpy.where(mask, -torch.inf, x * 0.125)),
    ),
    "cross-entropy": Program(
        lambda rows, columns: (randn(rows // 8, columns * 8), torch.randint(columns * 8, (rows // 8,))),
        1,
        F.cross_entropy,
        _cross_entropy,
    ),
    "rotary": Program(
        _heads,
        1,
        lambda *inputs: _rotate(torch.cat, *inputs),
        lambda jax, *inputs: _rotate(jax.numpy.concatenate, *inputs),
    ),
    "batch-norm-channels-last": Program(
        lambda rows, columns: _images(rows, columns, torch.channels_last),
        3,
        lambda x, weight, bias: F.silu(F.batch_norm(x, None, None, weight, bias, training=True)),
        lambda jax, x, weight, bias: jax.nn.silu(_standardize(jax, x, (0, 1, 2)) * weight + bias),
    ),
    "group-norm": Program(
        lambda rows, columns: _images(rows, columns, torch.contiguous_format),
        3,
        lambda x, weight, bias: F.silu(F.group_norm(x, 4, weight, bias)),
        _group_norm,
    ),
    "transpose-add": Program(
        lambda rows, columns: (randn(rows, columns), randn(columns, rows)),
        2,
        lambda x, y: torch.tanh(x + y.T),
        lambda jax, x, y: jax.numpy.tanh(x + y.T),
    ),
}

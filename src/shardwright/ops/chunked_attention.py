"""Attention a few queries at a time, in plain PyTorch, for a GPU on which no fused kernel serves.

Only one chunk's scores exist at once, so the memory grows with the query, and not with the square of its length.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from shardwright.ops.elementwise import opmath_dtype
from shardwright.ops.random import bernoulli_threshold, dropout_scale, threefry

QUERY_ELEMENTS_PER_SCORE = 4
"""A chunk has one score for so many elements of the whole query."""
_FEWEST_SCORES = 1 << 16


@dataclass(frozen=True)
class ChunkedAttention:
    causal: bool
    scale: float
    dropout: float
    draw: Sequence[torch.Tensor]
    """With dropout, the generator's key and the global number of each row of scores."""

    def forward(self, tensors: Sequence[torch.Tensor], mask: torch.Tensor | None) -> list[torch.Tensor]:
        """From query, key and value to the output and the sums."""
        query, key, value = tensors[0], _widened(tensors[1]), _widened(tensors[2])
        output, sums = query.new_empty((*query.shape[:3], value.shape[3])), key.new_empty(query.shape[:3])
        for rows in _chunks(query, key):
            weights, sums[:, :, rows] = self._softmax(query, key, mask, rows)
            output[:, :, rows] = _per_query(self._drop(weights, rows), value)
        return [output, sums]

    def backward(self, tensors: Sequence[torch.Tensor], mask: torch.Tensor | None, learned: bool) -> list[torch.Tensor]:
        """From query, key, value and the output's gradient to the gradients of the three, and of a `learned` mask."""
        query, key, value = tensors[0], _widened(tensors[1]), _widened(tensors[2])
        of_query, of_key, of_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        of_mask = [key.new_zeros(mask.shape)] if learned and mask is not None else []
        for rows in _chunks(query, key):
            gradient, weights = _widened(tensors[3][:, :, rows]), self._softmax(query, key, mask, rows)[0]
            dropped = self._drop(weights, rows)
            of_scores = _per_query(gradient, value.mT).mul_(dropped)
            of_scores -= weights * of_scores.sum(3, keepdim=True)
            for part in (_rows_of(total, rows) for total in of_mask):
                part += of_scores.sum_to_size(part.shape)
            of_scores *= self.scale
            of_query[:, :, rows] = _per_query(of_scores, key)
            of_key += _per_key(of_scores, _widened(query[:, :, rows]), key.shape[1])
            of_value += _per_key(dropped, gradient, key.shape[1])
        return [x.to(query.dtype) for x in (of_query, of_key, of_value, *of_mask)]

    def _softmax(
        self, query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, rows: slice
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights, and the logarithm of each row's sum. Both are zero in a row that is fully masked."""
        scores = _per_query(_widened(query[:, :, rows]), key.mT).mul_(self.scale)
        if mask is not None:
            scores += _rows_of(mask, rows)
        if self.causal:
            later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(rows.start + 1)
            scores.masked_fill_(later, -math.inf)
        row_max = scores.amax(3, keepdim=True)
        empty = row_max == -math.inf
        row_sum = scores.sub_(row_max.masked_fill_(empty, 0)).exp_().sum(3, keepdim=True).masked_fill_(empty, 1)
        return scores.div_(row_sum), (row_max + row_sum.log()).squeeze(3)

    def _drop(self, weights: torch.Tensor, rows: slice) -> torch.Tensor:
        if not self.dropout:
            return weights
        (key, numbers), keys = self.draw, weights.shape[3]
        bits = threefry(key, numbers[:, :, rows, None] * keys + torch.arange(keys, device=weights.device))
        return (weights * dropout_scale(self.dropout)).masked_fill_(bits >= bernoulli_threshold(1 - self.dropout), 0)


def _chunks(query: torch.Tensor, key: torch.Tensor) -> Iterator[slice]:
    samples, heads, queries, _ = query.shape
    scores = max(_FEWEST_SCORES, query.numel() // QUERY_ELEMENTS_PER_SCORE)
    step = max(1, scores // (samples * heads * key.shape[2]))
    return (slice(start, start + step) for start in range(0, queries, step))


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(opmath_dtype(x.dtype)).contiguous()


def _rows_of(mask: torch.Tensor, rows: slice) -> torch.Tensor:
    return mask if mask.shape[2] == 1 else mask[:, :, rows]


def _stack_groups(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x.reshape(len(x), heads, -1, x.shape[3])


def _per_query(x: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    return (_stack_groups(x, shared.shape[1]) @ shared).view(*x.shape[:3], -1)


def _per_key(x: torch.Tensor, y: torch.Tensor, heads: int) -> torch.Tensor:
    return _stack_groups(x, heads).mT @ _stack_groups(y, heads)

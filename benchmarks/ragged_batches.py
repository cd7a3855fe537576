"""Batches of token sequences whose number and lengths vary, and how they are padded."""

import math
import random
from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workloads import Batch

Rows = Sequence[Sequence[int]]

ROWS = 8
SHORTEST, MEDIAN, LONGEST = 4, 60, 400
_SIGMA = 0.7
_SHORT_EVERY = 10
_IGNORED = -100


def ragged_batches(steps: int, vocabulary: int) -> list[Rows]:
    """Every tenth batch has fewer rows, as at the end of an epoch. A longer run begins with a shorter one's batches."""
    draw = random.Random(0)
    counts = (ROWS if step % _SHORT_EVERY else draw.randrange(1, ROWS) for step in range(1, steps + 1))
    return [[_tokens(draw, _length(draw), vocabulary) for _ in range(count)] for count in counts]


def batches_of_one_size(steps: int, vocabulary: int, length: int) -> list[Rows]:
    """Full batches whose longest row has `length` tokens. The others are shorter, so there is always padding."""
    draw = random.Random(0)
    lengths = [length, *(min(_length(draw), length - 1) for _ in range(ROWS - 1))]
    return [[_tokens(draw, each, vocabulary) for each in lengths] for _ in range(steps)]


def padded(rows: Rows) -> Batch:
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=_IGNORED)
    return {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens != _IGNORED).long(), "labels": tokens}


def predicted_tokens(rows: Rows) -> int:
    """The terms of the loss's mean. Nothing predicts a row's first token."""
    return sum(len(row) - 1 for row in rows)


def _length(draw: random.Random) -> int:
    return min(max(round(draw.lognormvariate(math.log(MEDIAN), _SIGMA)), SHORTEST), LONGEST)


def _tokens(draw: random.Random, length: int, vocabulary: int) -> list[int]:
    """Log-uniform, which is close to Zipf's law. So the loss falls, although no batch comes twice."""
    return [int(vocabulary ** draw.random()) for _ in range(length)]

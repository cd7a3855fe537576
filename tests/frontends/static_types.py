"""What a type checker sees of compiled functions. mypy checks this file, and nothing runs it."""

from typing import assert_type

import torch
from torch import nn

import shardwright as sw


@sw.jit
def scaled(x: torch.Tensor, *, scale: float = 2.0) -> tuple[torch.Tensor, float]:
    return x * scale, scale


class Trainer:
    @sw.parallelize(memory="1 GiB")
    def step(self, x: torch.Tensor) -> torch.Tensor:
        return x


def use(x: torch.Tensor) -> None:
    assert_type(scaled(x, scale=3.0), tuple[torch.Tensor, float])
    assert_type(Trainer().step(x), torch.Tensor)
    assert_type(Trainer.step(Trainer(), x), torch.Tensor)
    assert_type(Trainer().step.lower(x).plan, sw.Plan)
    assert_type(sw.jit(nn.Linear(2, 2)), nn.Linear)
    # An unused `ignore` is an error, so each of these has to be one.
    scaled(x, 3.0)  # type: ignore[call-arg]
    scaled.lower("x")  # type: ignore[arg-type]
    Trainer().step("x")  # type: ignore[arg-type]
    sw.jit(scaled, tunes=1)  # type: ignore[call-overload]

"""The systems that train on ragged batches, each at its best settings, behind one interface.

Each lives in processes of its own, and imports its compiler only when it is set up, so that it pays for that itself.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.data_parallel import deal_rows, replicated
from benchmarks.ragged_batches import Rows, padded, predicted_tokens
from benchmarks.workloads import Batch, train_step

Step = Callable[[Batch, float], Tensor]
"""Takes this rank's batch and the weight of its loss. The mean of the ranks' results is the whole batch's loss."""

_NO_ROWS = [[0, 0, 0], [0, 0]]
"""Next to no work, in sizes for which `torch.compile` does not specialise."""


@dataclass(frozen=True)
class Trainer:
    """A system that has been set up. `compilations` is a count that grows whenever it compiles anything."""

    step: Step
    compilations: Callable[[], int]


def whole_batch(rows: Rows, speeds: Sequence[float], rank: int) -> tuple[Rows, float]:
    return rows, 1.0


def rows_by_speed(rows: Rows, speeds: Sequence[float], rank: int) -> tuple[Rows, float]:
    """Gradients are averaged over ranks, so a rank's loss counts as its tokens do.

    A rank without rows still has to join the exchange of gradients, and does so with a weight of 0.
    """
    counts = deal_rows(len(rows), speeds, least=0)
    own = rows[sum(counts[:rank]) :][: counts[rank]]
    return own or _NO_ROWS, len(speeds) * predicted_tokens(own) / predicted_tokens(rows)


def equal_rows(rows: Rows, speeds: Sequence[float], rank: int) -> tuple[Rows, float]:
    return rows_by_speed(rows, [1.0] * len(speeds), rank)


def pytorch(model: nn.Module, optimizer: torch.optim.Optimizer, compiles: bool = False) -> Trainer:
    """DDP if there are several ranks. Fused AdamW is faster than a compiled one, so only the model is compiled."""
    model = replicated(model) if dist.is_initialized() else model
    model = torch.compile(model, dynamic=True) if compiles else model

    def step(batch: Batch, weight: float) -> Tensor:
        loss = model(**batch)["loss"] * weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Trainer(step, _dynamo_compilations)


def _dynamo_compilations() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["frames"]["total"] + dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


def shardwright(model: nn.Module, optimizer: torch.optim.Optimizer, **options: Any) -> Trainer:
    """It is not told the speeds, and measures them itself."""
    import shardwright as sw
    from shardwright.frontends import captures, compiler

    count = 0

    def counted(stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal count
        count += 1
        return stage(*args, **kwargs)

    for module, name in ((captures, "capture"), (compiler, "build_local_program")):
        setattr(module, name, partial(counted, getattr(module, name)))
    step = sw.parallelize(train_step, **options)
    return Trainer(lambda batch, weight: step(model, optimizer, batch), lambda: count)


@dataclass(frozen=True)
class System:
    """One that is `alone` runs on the fastest rank only. `share` gives a rank's rows, and the weight of its loss."""

    set_up: Callable[[nn.Module, torch.optim.Optimizer], Trainer]
    share: Callable[[Rows, Sequence[float], int], tuple[Rows, float]] = whole_batch
    alone: bool = False
    fused: bool = True
    avoids_one_row: bool = False
    """`torch.compile` would compile again for a lone row. A second one of one token adds nothing to the loss."""

    def batch_for(self, rows: Rows, speeds: Sequence[float], rank: int) -> tuple[Batch, float]:
        """A rank pads only to its own longest row."""
        own, weight = self.share(rows, speeds, rank)
        return padded([*own, [0]] if self.avoids_one_row and len(own) == 1 else own), weight


_compiled = partial(System, partial(pytorch, compiles=True), avoids_one_row=True)

SYSTEMS = {
    "eager": System(pytorch, alone=True),
    "compile": _compiled(alone=True),
    "ddp": System(pytorch, equal_rows),
    "ddp-compile": _compiled(equal_rows),
    "weighted": System(pytorch, rows_by_speed),
    "weighted-compile": _compiled(rows_by_speed),
    "shardwright": System(shardwright, fused=False),
    "shardwright-static": System(partial(shardwright, dynamic=False), fused=False),
    "shardwright-symbolic": System(partial(shardwright, dynamic=True), fused=False),
}

"""The systems that are compared, each at its best settings, behind one interface.

A system is set up on every rank from a workload and the ranks' true relative speeds. It returns a function that runs
one step and gives a loss, or `None` on a rank that sits out. The mean of those is the loss of the whole batch.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from benchmarks.workloads import Workload, train_step

Step = Callable[[], Tensor | None]
System = Callable[[Workload, Sequence[float]], Step]

# With the default of 25, little of the exchange overlaps the backward pass of models this small.
BUCKET_MEBIBYTES = 2

_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"


def eager(workload: Workload, speeds: Sequence[float]) -> Step:
    """The whole batch on the fastest rank, while the others wait."""
    if dist.get_rank() != speeds.index(max(speeds)):
        return lambda: None
    model = workload.model()
    return partial(train_step, model, workload.optimizer(model, fused=True), workload.batch())


def compiled(workload: Workload, speeds: Sequence[float]) -> Step:
    """As `eager`, with the model under `torch.compile`. Fused AdamW is faster than a compiled one."""
    if dist.get_rank() != speeds.index(max(speeds)):
        return lambda: None
    model = workload.model()
    return partial(train_step, torch.compile(model), workload.optimizer(model, fused=True), workload.batch())


def ddp(workload: Workload, speeds: Sequence[float]) -> Step:
    """Stock data parallelism: equal rows for every rank."""
    return weighted_ddp(workload, [1.0] * len(speeds))


def weighted_ddp(workload: Workload, speeds: Sequence[float]) -> Step:
    """Data parallelism with rows dealt by speed."""
    model = DistributedDataParallel(
        workload.model(),
        gradient_as_bucket_view=True,
        static_graph=True,
        bucket_cap_mb=BUCKET_MEBIBYTES,
        **{_SYNC_BUFFERS: False},
    )
    return _on_own_rows(workload, model, speeds)


def fsdp2(workload: Workload, speeds: Sequence[float]) -> Step:
    """One group per layer, so transfers overlap compute. Weights are kept for backward instead of gathered twice."""
    mesh = init_device_mesh("cpu", (len(speeds),))
    model = workload.model()
    layers = [layer for module in model.modules() if isinstance(module, nn.ModuleList) for layer in module]
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return _on_own_rows(workload, model, [1.0] * len(speeds))


def shardwright(workload: Workload, speeds: Sequence[float]) -> Step:
    """Default options. It is not told the speeds, and measures them itself."""
    model = workload.model()
    return partial(sw.parallelize(train_step), model, workload.optimizer(model), workload.batch())


SYSTEMS: dict[str, System] = {
    "eager": eager,
    "compile": compiled,
    "ddp": ddp,
    "weighted": weighted_ddp,
    "fsdp2": fsdp2,
    "shardwright": shardwright,
}


def deal_rows(rows: int, speeds: Sequence[float]) -> list[int]:
    """One row each, then every further row to the rank that would finish it soonest."""
    counts = [1] * len(speeds)
    for _ in range(rows - len(speeds)):
        counts[min(range(len(speeds)), key=lambda rank: (counts[rank] + 1) / speeds[rank])] += 1
    return counts


def _on_own_rows(workload: Workload, model: nn.Module, speeds: Sequence[float]) -> Step:
    optimizer = workload.optimizer(model, fused=True)
    whole, rank = workload.batch(), dist.get_rank()
    counts = deal_rows(len(whole["labels"]), speeds)
    batch = {name: tensor.split(counts)[rank] for name, tensor in whole.items()}
    # Gradients are averaged over ranks, so a rank's mean loss has to count in proportion to its rows.
    weight = counts[rank] * len(counts) / sum(counts)

    def step() -> Tensor:
        loss = model(**batch)["loss"] * weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step

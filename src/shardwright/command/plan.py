"""`shardwright plan`: plans a model's training step for a cluster, without weights or devices."""

import logging
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from shardwright.cluster import Cluster
from shardwright.command.models import one_line, workload
from shardwright.errors import Error
from shardwright.files import replace_file
from shardwright.frontends.decorators import parallelize


def train_step(model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    loss: torch.Tensor = model(**batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def run(options: Namespace) -> None:
    for path in filter(None, [options.html, options.save]):
        _check_target(path)
    given = {name: value for name in ("memory", "mesh", "time_limit") if (value := getattr(options, name)) is not None}
    step = parallelize(train_step, cluster=Cluster.load(options.cluster), **given)
    model, batch = workload(options.model, options.batch, options.seq, getattr(torch, options.dtype))
    size = sum(parameter.numel() for parameter in model.parameters())
    shape = " x ".join(map(str, next(iter(batch.values())).shape))
    print(f"Planning {type(model).__name__}: {size:,} parameters, {options.dtype}, batch {shape}", file=sys.stderr)
    # PyTorch logs a traceback before it raises over an op that it cannot trace. The error below says it once.
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
    try:
        plan = step.lower(model, torch.optim.AdamW(model.parameters()), batch).plan
    except Error:
        raise
    except Exception as error:  # The model's own code runs here, and may raise anything.
        raise Error(f"cannot plan {options.model}: {type(error).__name__}: {one_line(error)}") from error
    if options.save:
        plan.save(options.save)
    if options.html:
        replace_file(options.html, plan.explain("html"), "page of a plan", _is_page)
    print(f"The step is predicted to fit.\n{plan.explain() if options.explain else plan}")


def _check_target(path: Path) -> None:
    """Planning can take a minute, which a slip in a file name should not waste."""
    if path.is_dir():
        raise Error(f"cannot write {path}: it is a folder.")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}.")


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>Shardwright plan" in file.read(4096)

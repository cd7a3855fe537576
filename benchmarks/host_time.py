"""Count what a steady step of examples/train.py costs the host, on the stand-in for a CUDA card.

python -m benchmarks.host_time

The stand-in interprets a step's kernels on the host, which takes seconds and leaves none of our code or data in the
processor's caches. A card does not, so the steps are timed a second time with their graphs launched but not run.
"""

import argparse
import runpy
from collections.abc import Sequence
from statistics import quantiles
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from shardwright.ops.checks import PASSED, CheckStatus
from tests.cuda import rig, run
from tests.cuda.device import Counts, counting
from tests.cuda.test_steady_steps import EXAMPLE, STEADY, example_step

_STEPS = 9


def report(title: str, steps: Sequence[Counts]) -> None:
    low, middle, high = quantiles([1e3 * counts.host_seconds for counts in steps])
    waits, allocations = max(x.synchronizations.total() for x in steps), max(x.allocations for x in steps)
    print(f"{title}: {middle:.2f} ms ({low:.2f} to {high:.2f}); synchronizations: {waits}; allocations: {allocations}")


def main() -> None:
    run.install()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # The host's work does not depend on the batch's size, but the interpreter's does.
    example, options = runpy.run_path(str(EXAMPLE)), argparse.Namespace(layers=4, batch=1, seq=4)
    model, step = example["small_llama"](options), rig.decorator("triton")(example_step)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

    def counted() -> Counts:
        batch = example["draw_batch"](torch.arange(256), options, None)
        with counting() as counts:
            step(model, optimizer, batch).item()
        scheduler.step()
        return counts

    report("With the kernels interpreted", [counted() for _ in range(STEADY + _STEPS)][STEADY:])
    evaluate = CheckStatus.evaluate

    def passing(op: CheckStatus, operands: Sequence[torch.Tensor], *rest: Any) -> Any:
        """No kernel has written the status words."""
        return evaluate(op, [operands[0].fill_(PASSED)], *rest)

    with mock.patch.object(torch.cuda.CUDAGraph, "runs", False), mock.patch.object(CheckStatus, "evaluate", passing):
        report("With the kernels left out", [counted() for _ in range(_STEPS)])


if __name__ == "__main__":
    main()

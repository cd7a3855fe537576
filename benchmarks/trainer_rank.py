"""One rank of one system of the Trainer benchmark: takes a step for each line that it reads, and answers with one."""

import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
import transformers

from benchmarks.ragged_rank import Reading
from benchmarks.results import OURS, REFERENCE
from benchmarks.workloads import Workload

SYSTEMS = (REFERENCE, "ddp", "ddp-compile", OURS)


@dataclass(frozen=True)
class TrainerRun:
    system: str
    workload: Workload
    steps: int
    ranks: int


class Turns(transformers.TrainerCallback):
    """A step lasts from one log to the next, so loading and logging count. `report` returns at this system's turn."""

    def __init__(self, report: Callable[[object], None]) -> None:
        self._report, self._start = report, 0.0

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._pause("ready")

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:
            self._pause(Reading(time.perf_counter() - self._start, logs["loss"], False))

    def _pause(self, answer: object) -> None:
        self._report(answer)
        self._start = time.perf_counter()


def train(run: TrainerRun, folder: Path, report: Callable[[object], None]) -> None:
    """Every step has the workload's one batch. All systems clip, and use fused AdamW: the Trainer's defaults."""
    batch = run.workload.batch()
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=len(rows) // run.ranks,
        max_steps=run.steps,
        learning_rate=run.workload.learning_rate,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        torch_compile=run.system == "ddp-compile",
    )
    kind = transformers.Trainer
    if run.system == OURS:
        from shardwright.transformers import Trainer as kind
    trainer = kind(run.workload.model(), arguments, train_dataset=rows * run.steps, callbacks=[Turns(report)])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def main(folder: Path, rank: int) -> None:
    """Standard input is a pipe from the launcher, so a rank ends with it."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print there too.
    run: TrainerRun = pickle.loads((folder / "training").read_bytes())
    if run.ranks > 1:
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=run.ranks)
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(run.ranks)))

    def report(answer: object) -> None:
        print(json.dumps(answer), file=answers)
        if not sys.stdin.readline():
            sys.exit()

    train(run, folder / "output", report)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

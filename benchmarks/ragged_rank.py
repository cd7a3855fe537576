"""One rank of one system of the ragged benchmark: takes a step for each line that it reads, and answers with a line."""

import json
import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from benchmarks.ragged_batches import Rows
from benchmarks.ragged_systems import SYSTEMS
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Training:
    """What one system has to do, on ranks of these true relative `speeds`."""

    system: str
    workload: Workload
    batches: Sequence[Rows]
    speeds: Sequence[float]


class Reading(NamedTuple):
    seconds: float
    loss: float
    stalled: bool


def prepare(training: Training, rank: int) -> Iterator[Reading]:
    """Does what any script does before its loop. Each reading then takes a step, and the first sets the system up."""
    system, model = SYSTEMS[training.system], training.workload.model()
    optimizer = training.workload.optimizer(model, fused=system.fused or None)

    def steps() -> Iterator[Reading]:
        trainer, compilations = None, 0
        for rows in training.batches:
            batch, weight = system.batch_for(rows, training.speeds, rank)
            start = time.perf_counter()
            trainer = trainer or system.set_up(model, optimizer)
            loss = float(trainer.step(batch, weight))
            seconds = time.perf_counter() - start
            before, compilations = compilations, trainer.compilations()
            yield Reading(seconds, loss, compilations != before)

    return steps()


def main(folder: Path, rank: int) -> None:
    """Standard input is a pipe from the launcher, so a rank ends with it."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print there too.
    training: Training = pickle.loads((folder / "training").read_bytes())
    if (size := len(training.speeds)) > 1:
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
    readings = prepare(training, rank)
    print(json.dumps("ready"), file=answers)
    for _ in sys.stdin:
        print(json.dumps(next(readings)), file=answers)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

"""One rank of the step benchmark: trains all the systems in turn, a step at a time, and records times and losses."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import torch.distributed as dist

from benchmarks.clusters import CLUSTERS
from benchmarks.results import Job, Record
from benchmarks.systems import SYSTEMS, Step, System
from benchmarks.workloads import WORKLOADS, Workload


def interleave(
    workload: Workload, systems: Mapping[str, System], speeds: Sequence[float], rounds: int
) -> dict[str, Record]:
    """Collective. Every round runs one step of each system, so drift in the machine's speed falls on all alike."""
    steps = {name: system(workload, speeds) for name, system in systems.items()}
    readings: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    order = list(steps)
    for _ in range(rounds):
        for name in order:
            readings[name].append(_timed(steps[name]))
        order.append(order.pop(0))
    return {name: Record(*zip(*pairs, strict=True)) for name, pairs in readings.items()}


def _timed(step: Step) -> tuple[float, float]:
    """The time that the slowest rank took, and the whole batch's loss."""
    dist.barrier()
    start = time.perf_counter()
    loss = step()
    reading = (time.perf_counter() - start, None if loss is None else float(loss))
    readings = [reading] * dist.get_world_size()
    dist.all_gather_object(readings, reading)
    return max(seconds for seconds, _ in readings), fmean(loss for _, loss in readings if loss is not None)


def _exit_with_launcher() -> None:
    """Standard input is a pipe from the launcher, which never writes to it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(folder: Path, rank: int) -> None:
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    job: Job = pickle.loads((folder / "job").read_bytes())
    speeds = CLUSTERS[job.cluster].speeds
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=len(speeds))
    systems = {name: SYSTEMS[name] for name in job.systems}
    records = interleave(WORKLOADS[job.workload], systems, speeds, job.warmup + job.steps)
    if rank == 0:
        (folder / "records").write_bytes(pickle.dumps(records))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

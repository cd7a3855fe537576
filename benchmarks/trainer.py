"""Time a step of Hugging Face's Trainer, with Shardwright and under DDP.

python -m benchmarks.trainer
python -m benchmarks.trainer --cluster even --systems ddp ddp-compile shardwright
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.clusters import CLUSTERS, BenchmarkError, emulate
from benchmarks.ragged import Readings, launched, new_table, spread
from benchmarks.results import OURS, REFERENCE, training_faults
from benchmarks.trainer_rank import SYSTEMS, TrainerRun
from benchmarks.workloads import WORKLOADS, Workload

_WARMUP = 3


def race(cluster: str, systems: Sequence[str], workload: Workload, steps: int) -> Readings:
    """Every round runs one step of each system. The reference has the fastest rank alone."""
    speeds = CLUSTERS[cluster].speeds
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trainer-benchmark-")))
        prefixes, launches = stack.enter_context(emulate(CLUSTERS[cluster])), {}
        for name in systems:
            used = [prefixes[speeds.index(max(speeds))]] if name == REFERENCE else prefixes
            run = TrainerRun(name, workload, steps, len(used))
            launches[name] = stack.enter_context(launched(run, used, folder / name, "benchmarks.trainer_rank"))
        readings = {name: [] for name in systems}
        for round_ in range(steps):
            first = round_ % len(systems)
            for name in (*systems[first:], *systems[:first]):
                readings[name].append(launches[name].step())
    losses = {name: [reading.loss for reading in own] for name, own in readings.items()}
    for name, fault in training_faults(losses, workload.tolerance).items():
        raise BenchmarkError(f"{name}: {fault}")
    return readings


def table_of(title: str, readings: Readings) -> Table:
    """Ratios are taken within each round, where all systems saw the machine in the same state."""
    caption = f"median (quartiles) after {_WARMUP} steps; ratio: time / {OURS}"
    table = new_table(title, caption, ("seconds a step", "ratio", "first step"))
    seconds = {name: [reading.seconds for reading in own[_WARMUP:]] for name, own in readings.items()}
    for name in sorted(readings, key=lambda name: median(seconds[name])):
        ratios = [theirs / ours for theirs, ours in zip(seconds[name], seconds[OURS], strict=True)]
        table.add_row(name, spread(seconds[name]), spread(ratios), f"{readings[name][0].seconds:.1f} s")
    return table


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trainer", description=__doc__.splitlines()[0])
    parser.add_argument("--cluster", choices=CLUSTERS, default="skewed")
    parser.add_argument("--workload", choices=["llama", "gpt2"], default="llama")
    parser.add_argument(
        "--systems", choices=SYSTEMS, nargs="+", default=["ddp"], help=f"besides {REFERENCE} and {OURS}"
    )
    parser.add_argument("--steps", type=int, default=20, help=f"timed ones, after {_WARMUP} others")
    options = parser.parse_args(argv)
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    systems = list(dict.fromkeys([REFERENCE, *options.systems, OURS]))
    try:
        readings = race(options.cluster, systems, WORKLOADS[options.workload], _WARMUP + options.steps)
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    Console(highlight=False).print(table_of(f"Trainer: {options.workload} on {options.cluster}", readings))
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that its folder is removed too
    sys.exit(main())

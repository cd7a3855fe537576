"""Time one training step under several systems, on an emulated cluster.

python -m benchmarks.step --workload llama --cluster skewed
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from benchmarks.clusters import CLUSTERS, BenchmarkError, emulate, running
from benchmarks.results import REFERENCE, Job, Record, report, training_faults
from benchmarks.systems import SYSTEMS, applies
from benchmarks.workloads import WORKLOADS

_ROOT = Path(__file__).resolve().parent.parent
_CACHES = ("SHARDWRIGHT_CACHE", "TORCHINDUCTOR_CACHE_DIR")


def run(job: Job, cold: bool = False) -> dict[str, Record]:
    """Launch the ranks and wait for them. They meet through a file, so no port is opened to the outside."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="step-benchmark-")))
        (folder / "job").write_bytes(pickle.dumps(job))
        prefixes = stack.enter_context(emulate(CLUSTERS[job.cluster]))
        command = [sys.executable, "-m", "benchmarks.rank", str(folder)]
        if cold:
            command = ["env", *(f"{name}={folder / name}" for name in _CACHES), *command]
        _wait([stack.enter_context(running([*words, *command, str(n)], cwd=_ROOT)) for n, words in enumerate(prefixes)])
        return pickle.loads((folder / "records").read_bytes())


def _wait(ranks: Sequence[subprocess.Popen]) -> None:
    while True:
        statuses = [rank.poll() for rank in ranks]
        for rank, status in enumerate(statuses):
            if status:
                raise BenchmarkError(f"rank {rank} ended with status {status}")
        if None not in statuses:
            return
        time.sleep(0.2)


def _default_systems(cluster: str) -> list[str]:
    """Leaves out those that would only repeat another: weighting on equal ranks, and any splitting on one."""
    speeds = CLUSTERS[cluster].speeds
    if len(speeds) == 1:
        return [REFERENCE, "compile", "shardwright"]
    weighted = ["weighted"] if len(set(speeds)) > 1 else []
    return [REFERENCE, "ddp", "ddp-compile", *weighted, "fsdp2", "tensor", "hybrid", "shardwright"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=WORKLOADS, required=True)
    parser.add_argument("--cluster", choices=CLUSTERS, required=True)
    parser.add_argument("--systems", choices=SYSTEMS, nargs="+", help=f"{REFERENCE} always runs, as the reference")
    parser.add_argument("--steps", type=int, default=10, help="timed steps of each system (default: %(default)s)")
    parser.add_argument("--warmup", type=int, default=3, help="untimed steps before those (default: %(default)s)")
    parser.add_argument("--cold", action="store_true", help="start with empty caches, so that warm-up times compiling")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every step's time and loss here")
    options = parser.parse_args(argv)
    if options.steps < 2 or options.warmup < 0:
        parser.error("--steps must be at least 2, and --warmup at least 0")

    systems = dict.fromkeys([REFERENCE, *(options.systems or _default_systems(options.cluster))])
    systems = [name for name in systems if applies(name, options.workload)]
    job = Job(options.workload, options.cluster, tuple(systems), options.warmup, options.steps)
    console = Console()
    console.print(f"Running {job.warmup + job.steps} steps each of {', '.join(job.systems)}", highlight=False)
    try:
        records = run(job, options.cold)
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    console.print(report(job, records))
    faults = training_faults(records, WORKLOADS[job.workload].tolerance)
    if options.json:
        recorded = {name: asdict(record) for name, record in records.items()}
        options.json.write_text(json.dumps({"job": asdict(job), "records": recorded, "faults": faults}, indent=2))
    for fault in faults:
        print(f"error: {fault}; its time means nothing", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

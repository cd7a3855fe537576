"""Time the first steps of a script with an empty cache, and then those of the same script run again.

python -m benchmarks.startup
python -m benchmarks.startup --cluster even --runs 5
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.clusters import CLUSTERS, BenchmarkError, emulate
from benchmarks.ragged import launched
from benchmarks.ragged_rank import Training
from benchmarks.results import OURS
from benchmarks.workloads import WORKLOADS

_STEPS = 3


def runs_on(cluster: str, warm_runs: int) -> Iterator[list[float]]:
    """The seconds of each run's steps. Every run has new processes, and all share one cache."""
    workload = WORKLOADS["llama"]
    training = Training(OURS, workload, [workload.batch()["input_ids"].tolist()] * _STEPS, CLUSTERS[cluster].speeds)
    with tempfile.TemporaryDirectory(prefix="startup-benchmark-") as caches, emulate(CLUSTERS[cluster]) as prefixes:
        for _ in range(1 + warm_runs):
            with launched(training, prefixes, Path(caches)) as ranks:
                seconds = [ranks.step().seconds for _ in range(_STEPS)]
            yield seconds


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__.splitlines()[0])
    parser.add_argument("--cluster", choices=CLUSTERS, nargs="+", default=["one", "even", "skewed"])
    parser.add_argument("--runs", type=int, default=3, help="warm runs after the cold one (default: %(default)s)")
    options = parser.parse_args(argv)
    try:
        for cluster in dict.fromkeys(options.cluster):
            cold = None
            for seconds in runs_on(cluster, options.runs):
                steps = ", ".join(f"{each:.2f} s" for each in seconds)
                ratio = f"; the first is {seconds[0] / cold:.2f} of the cold one" if cold else ""
                print(f"{cluster}, {'warm' if cold else 'cold'}: steps of {steps}{ratio}", flush=True)
                cold = cold or seconds[0]
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that its folder is removed too
    sys.exit(main())

"""Time a whole run on batches of changing size and length, compiling included.

python -m benchmarks.ragged
python -m benchmarks.ragged --cluster skewed --systems weighted shardwright --steps 50
python -m benchmarks.ragged --study symbolic --cluster one
"""

import argparse
import json
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.clusters import CLUSTERS, BenchmarkError, emulate, running
from benchmarks.ragged_batches import ROWS, SHORTEST, Rows, batches_of_one_size, ragged_batches
from benchmarks.ragged_rank import Reading, Training
from benchmarks.ragged_systems import SYSTEMS
from benchmarks.results import OURS, REFERENCE, training_faults
from benchmarks.workloads import WORKLOADS, Workload

Readings = Mapping[str, Sequence[Reading]]

_ROOT = Path(__file__).resolve().parent.parent
_CACHES = ("SHARDWRIGHT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")  # Inductor keeps precompiled headers in the last.
_VOCABULARY = 8192
_STATIC, _SYMBOLIC = f"{OURS}-static", f"{OURS}-symbolic"
_STEPS = {"peers": 300, "symbolic": 40}
_WARMUP = 3


class RankFailed(BenchmarkError):
    """A system has lost a rank. The others can go on."""


class Ranks:
    """The processes of one system. Between its turns they wait on a pipe, and take no time from the others."""

    def __init__(self, processes: Sequence[subprocess.Popen]) -> None:
        self._processes = processes

    def step(self) -> Reading:
        """The time that the slowest rank took, the whole batch's loss, and whether any rank compiled."""
        for rank, process in enumerate(self._processes):
            try:
                process.stdin.write(b"\n")
            except BrokenPipeError:
                raise self._failure(rank) from None
        seconds, losses, stalls = zip(*self.answers(), strict=True)
        return Reading(max(seconds), fmean(losses), any(stalls))

    def answers(self) -> Iterator[Any]:
        """One from each rank as they come, since the others may wait for ever for one that has died."""
        awaited = {process.stdout: rank for rank, process in enumerate(self._processes)}
        while awaited:
            pipe = select.select(list(awaited), [], [])[0][0]
            rank, line = awaited.pop(pipe), pipe.readline()
            if not line:
                raise self._failure(rank)
            yield json.loads(line)

    def _failure(self, rank: int) -> RankFailed:
        status = self._processes[rank].wait()
        for process in self._processes:
            process.kill()
        return RankFailed(f"rank {rank} ended with status {status}")


@contextmanager
def launched(
    training: object, prefixes: Sequence[Sequence[str]], caches: Path, module: str = "benchmarks.ragged_rank"
) -> Iterator[Ranks]:
    """Starts a rank behind each of the `prefixes`. They meet through a file, so no port is opened to the outside."""
    for name in _CACHES:
        (caches / name).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=caches)))
        (folder / "training").write_bytes(pickle.dumps(training))
        command = ["env", *(f"{name}={caches / name}" for name in _CACHES)]
        command += [sys.executable, "-m", module, str(folder)]
        options = {"cwd": _ROOT, "stdout": subprocess.PIPE, "bufsize": 0}
        ranks = Ranks(
            [stack.enter_context(running([*words, *command, str(n)], **options)) for n, words in enumerate(prefixes)]
        )
        list(ranks.answers())
        yield ranks


def race(
    cluster: str, systems: Sequence[str], workload: Workload, batches: Sequence[Rows]
) -> tuple[Readings, dict[str, str]]:
    """Every round runs one step of each system. Also returns what is wrong with each system that did not train."""
    speeds, faults = CLUSTERS[cluster].speeds, {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ragged-benchmark-")))
        prefixes, launches = stack.enter_context(emulate(CLUSTERS[cluster])), {}
        for name in systems:
            used = [speeds.index(max(speeds))] if SYSTEMS[name].alone else range(len(speeds))
            training = Training(name, workload, batches, [speeds[rank] for rank in used])
            launches[name] = stack.enter_context(launched(training, [prefixes[rank] for rank in used], folder / name))
        readings: dict[str, list[Reading]] = {name: [] for name in systems}
        for round_ in range(len(batches)):
            first = round_ % len(systems)
            for name in (name for name in (*systems[first:], *systems[:first]) if name in readings):
                try:
                    readings[name].append(launches[name].step())
                except RankFailed as error:
                    faults[name] = f"at step {round_ + 1}, {error}"
                    del readings[name]
            if REFERENCE in faults:
                raise BenchmarkError(f"{REFERENCE}: {faults[REFERENCE]}")
    losses = {name: [reading.loss for reading in own] for name, own in readings.items()}
    faults |= training_faults(losses, workload.tolerance)
    return {name: own for name, own in readings.items() if name not in faults}, faults


def peers_table(cluster: str, readings: Readings) -> Table:
    totals = {name: sum(reading.seconds for reading in own) for name, own in readings.items()}
    best = min((name for name in totals if not name.startswith(OURS)), key=totals.__getitem__, default=None)
    columns = ("total", "ratio", "first step", "stalls", "in stalls", "last loss")
    table = new_table(f"ragged on {cluster}", f"ratio: total / {best}, the best peer", columns)
    for name, own in readings.items():
        stalls = [reading.seconds for reading in own if reading.stalled]
        ratio = f"{totals[name] / totals[best]:.2f}" if best else ""
        cells = f"{own[0].seconds:.1f} s", str(len(stalls)), f"{sum(stalls):.1f} s", f"{own[-1].loss:.4f}"
        table.add_row(name, f"{totals[name]:.1f} s", ratio, *cells)
    return table


def symbolic_table(cluster: str, readings: Readings) -> Table:
    """Ratios are taken within each round, where both systems saw the machine in the same state."""
    caption = f"median (quartiles) after {_WARMUP} steps; ratio: time / {_STATIC}"
    table = new_table(f"one size on {cluster}", caption, ("seconds a step", "ratio", "first step", "stalls"))
    seconds = {name: [reading.seconds for reading in own[_WARMUP:]] for name, own in readings.items()}
    for name, own in readings.items():
        ratios = [a / b for a, b in zip(seconds[name], seconds.get(_STATIC, ()), strict=False)]
        stalls = str(sum(reading.stalled for reading in own))
        ratio = spread(ratios) if ratios else ""
        table.add_row(name, spread(seconds[name]), ratio, f"{own[0].seconds:.1f} s", stalls)
    return table


def new_table(title: str, caption: str, columns: Sequence[str]) -> Table:
    return Table("system", *columns, title=title, caption=caption, box=box.SIMPLE, collapse_padding=True)


def spread(values: Sequence[float]) -> str:
    low, _, high = quantiles(values, method="inclusive")
    return f"{median(values):.3f} ({low:.3f} to {high:.3f})"


def default_systems(cluster: str, study: str) -> list[str]:
    """Leaves out those that would only repeat another: weighting on equal ranks, and any splitting on one."""
    speeds = CLUSTERS[cluster].speeds
    if study == "symbolic":
        return [_STATIC, _SYMBOLIC]
    if len(speeds) == 1:
        return ["compile", OURS]
    return ["ddp", "ddp-compile", *(["weighted", "weighted-compile"] if len(set(speeds)) > 1 else []), OURS]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ragged", description=__doc__.splitlines()[0])
    studies = "peers: a whole run (the default); symbolic: a symbolic step against a static one, at one size"
    parser.add_argument("--cluster", choices=CLUSTERS, nargs="+", default=["one", "even", "skewed"])
    parser.add_argument("--study", choices=_STEPS, default="peers", help=studies)
    parser.add_argument("--systems", choices=SYSTEMS, nargs="+", help=f"{REFERENCE} always runs, as the reference")
    parser.add_argument("--steps", type=int, help="default: {peers}, or {symbolic} for symbolic".format(**_STEPS))
    parser.add_argument("--length", type=int, default=128, help=f"of symbolic's {ROWS} rows (default: %(default)s)")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="keep every step's time and loss there")
    options = parser.parse_args(argv)
    options.steps = _STEPS[options.study] if options.steps is None else options.steps
    if options.steps < _WARMUP + 2 or options.length < SHORTEST:
        parser.error(f"--steps must be at least {_WARMUP + 2}, and --length at least {SHORTEST}")
    return options


def _run_cluster(cluster: str, options: argparse.Namespace) -> bool:
    """Whether every system trained."""
    systems = list(dict.fromkeys([REFERENCE, *(options.systems or default_systems(cluster, options.study))]))
    if options.study == "peers":
        batches, table = ragged_batches(options.steps, _VOCABULARY), peers_table
    else:
        batches, table = batches_of_one_size(options.steps, _VOCABULARY, options.length), symbolic_table
    console = Console(highlight=False)
    console.print(f"Running {options.steps} steps of {', '.join(systems)} on {cluster}")
    try:
        if options.results:
            options.results.mkdir(parents=True, exist_ok=True)
        readings, faults = race(cluster, systems, WORKLOADS["llama"], batches)
        console.print(table(cluster, readings))
        if options.results:
            steps = {name: [reading._asdict() for reading in own] for name, own in readings.items()}
            path = options.results / f"ragged-{options.study}-{cluster}.json"
            path.write_text(json.dumps({"steps": steps, "faults": faults}) + "\n")
    except (BenchmarkError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return False
    for name, fault in faults.items():
        print(f"error: {name}: {fault}; it gets no time", file=sys.stderr)
    return not faults


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    succeeded = [_run_cluster(cluster, options) for cluster in dict.fromkeys(options.cluster)]
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that its folder is removed too
    sys.exit(main())

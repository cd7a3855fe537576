"""What a step benchmark records, the check that every system really trained, and the table that reports it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import quantiles

from rich import box
from rich.table import Table

REFERENCE = "eager"


@dataclass(frozen=True)
class Job:
    """The first `warmup` steps of each system are checked but not timed."""

    workload: str
    cluster: str
    systems: tuple[str, ...]
    warmup: int
    steps: int


@dataclass(frozen=True)
class Record:
    """One system's steps, warm-up included."""

    seconds: tuple[float, ...]
    losses: tuple[float, ...]


def training_faults(records: Mapping[str, Record], tolerance: float) -> list[str]:
    """A system that skips work looks fast. Each must lower the loss, and stay with the reference at every step."""
    expected = records[REFERENCE].losses
    allowed = tolerance * abs(expected[0] - expected[-1])
    faults = []
    for name, record in records.items():
        first, last = record.losses[0], record.losses[-1]
        astray = [step for step, loss in enumerate(record.losses) if not abs(loss - expected[step]) <= allowed]
        if not last < first:
            faults.append(f"{name}: the loss went from {first:.4f} to {last:.4f}, and did not fall")
        elif astray:
            step = astray[0]
            found = record.losses[step]
            faults.append(
                f"{name}: the loss at step {step + 1} is {found:.4f}, but {REFERENCE} has {expected[step]:.4f}"
            )
    return faults


def report(job: Job, records: Mapping[str, Record]) -> Table:
    """Ratios are taken within each round, where both systems saw the machine in the same state."""
    base = "shardwright" if "shardwright" in records else REFERENCE
    table = Table(
        "system",
        "seconds a step",
        f"time / {base}",
        "warm-up",
        "loss",
        title=f"{job.workload} on {job.cluster}",
        caption=f"median (quartiles) of {job.steps} interleaved steps",
        box=box.SIMPLE,
        collapse_padding=True,
        pad_edge=False,
    )
    for name, record in records.items():
        ratios = [own / other for own, other in zip(record.seconds, records[base].seconds, strict=True)]
        table.add_row(
            name,
            _spread(record.seconds[job.warmup :], digits=3),
            "" if name == base else _spread(ratios[job.warmup :], digits=2),
            f"{sum(record.seconds[: job.warmup]):.1f} s",
            f"{record.losses[0]:.3f} to {record.losses[-1]:.3f}",
        )
    return table


def _spread(values: Sequence[float], digits: int) -> str:
    low, median, high = quantiles(values, n=4, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"

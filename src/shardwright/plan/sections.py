"""What a plan's explanation says, as sentences and tables. The text and the page only lay these out."""

from collections import defaultdict
from dataclasses import dataclass

from shardwright.cluster import format_bytes, format_seconds
from shardwright.plan.folding import counted, spans
from shardwright.plan.report import Report

BASELINES = {"data": "data parallelism", "zero": "ZeRO"}


@dataclass(frozen=True)
class Table:
    """The first `words` columns hold words, and the others figures."""

    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    words: int


def headline(report: Report) -> str:
    mesh = f" on a {' x '.join(map(str, report.mesh))} mesh" if len(report.mesh) > 1 else ""
    ranks = counted(len(report.devices), "rank")
    return f"Plan for {ranks}{mesh}: a step is predicted to take {format_seconds(report.step_time)}"


def devices(report: Report) -> Table:
    """Ranks with the same figures share a row."""
    total = sum(device.flops for device in report.devices) or 1.0
    alike = defaultdict(list)
    for rank, device in enumerate(report.devices):
        memory = f"{format_bytes(device.peak_memory)} of {format_bytes(device.limit)}"
        figures = f"{100 * device.flops / total:.3g}%", format_seconds(device.busy), memory
        alike[(device.name, *(("idle", "", "") if device.track is None else figures))].append(rank)
    header = "Rank", "Device", "Share of work", "Computing", "Predicted peak memory"
    return Table(header, tuple((spans(ranks), *row) for row, ranks in alike.items()), words=2)


def traffic(report: Report) -> str:
    if not report.collectives:
        return "No collectives"
    count = counted(sum(each.count for each in report.collectives), "collective")
    size = format_bytes(sum(each.size for each in report.collectives))
    seconds = format_seconds(sum(each.seconds for each in report.collectives))
    return f"{count} in {counted(report.rounds, 'round')}, on {size} of tensors: a predicted {seconds}"


def comparisons(report: Report) -> list[str]:
    lines = []
    for baseline in report.baselines:
        ratio = f" ({baseline.step_time / report.step_time:.2f}x this plan)" if report.step_time else ""
        memory = format_bytes(baseline.peak_memory) + ("" if baseline.fits else ", which does not fit")
        name = BASELINES.get(baseline.strategy, baseline.strategy)
        lines.append(f"Predicted with {name}: {format_seconds(baseline.step_time)}{ratio}, peak memory {memory}")
    return lines

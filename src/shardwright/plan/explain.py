"""A plan's report as text."""

from shardwright.plan import sections
from shardwright.plan.report import Report
from shardwright.plan.sections import Table


def summary(report: Report) -> str:
    body = [*_aligned(sections.devices(report)), sections.traffic(report), *sections.comparisons(report)]
    return "\n  ".join([sections.headline(report), *body])


def _aligned(table: Table) -> list[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if column < table.words else str.rjust for column in range(len(widths))]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip() for row in rows
    ]


def explain(report: Report, format: str) -> str:
    return "\n".join(map(str, [summary(report), *report.layers, *report.collectives, *report.whole]))

"""A plan's report as text."""

from shardwright.plan.report import sections
from shardwright.plan.report.sections import Section, Table, printable
from shardwright.plan.report.summary import Report


def summary(report: Report) -> str:
    body = [*_aligned(sections.devices(report)), sections.traffic(report), *sections.comparisons(report)]
    return _indented(sections.headline(report), body)


def explanation(report: Report) -> str:
    return "\n\n".join([summary(report), *map(_section, sections.details(report))])


def _section(section: Section) -> str:
    return _indented(section.title, [*section.notes, *(_aligned(section.table) if section.table else ())])


def _indented(title: str, lines: list[str]) -> str:
    return "\n  ".join(map(printable, [title, *lines]))


def _aligned(table: Table) -> list[str]:
    rows = [[*map(printable, row)] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if column < table.words else str.rjust for column in range(len(widths))]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip() for row in rows
    ]

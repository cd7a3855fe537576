"""A plan's report as text."""

from shardwright.plan.report import Report


def summary(report: Report) -> str:
    return f"{report.mesh} {report.step_time:.4f} rounds {report.rounds} {report.devices} {report.baselines}"


def explain(report: Report, format: str) -> str:
    return "\n".join(map(str, [summary(report), *report.layers, *report.collectives, *report.whole]))

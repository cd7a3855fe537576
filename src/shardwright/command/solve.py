"""`shardwright solve`: runs the planner's solver on an IOPDDL file."""

import json
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable

from shardwright.errors import Error
from shardwright.solve import Progress, iopddl, solve

_SECONDS_BETWEEN_REPORTS, _LONGEST_SILENCE = 1.0, 10.0


def run(options: Namespace) -> None:
    started = time.monotonic()
    instance = iopddl.read(options.file)
    remaining = max(options.time_limit - (time.monotonic() - started), 0.0)
    solution = solve(instance.problem, time_limit=remaining, gap=0.0, progress=_reporter(started))
    if solution.feasible:
        print(f"Cost {instance.total(solution.choices)}, lower bound {_figure(solution.lower_bound)}")
    print(json.dumps(solution.choices if solution.feasible else []), flush=True)
    if solution.interrupted:
        raise KeyboardInterrupt
    if solution.lower_bound == math.inf:
        raise Error("no choices are both allowed and within the usage limit.")
    if not solution.feasible:
        raise Error("no choices that fit were found in time. Give a longer --time-limit.")


def _reporter(started: float) -> Callable[[Progress], None]:
    """Prints a line when the figures move, but not too often, and now and then when they do not."""
    last_time, last_figures = -math.inf, ""

    def report(progress: Progress) -> None:
        nonlocal last_time, last_figures
        seconds = time.monotonic() - started
        figures = f"best {_figure(progress.cost)}, lower bound {_figure(progress.lower_bound)}"
        if seconds - last_time >= (_LONGEST_SILENCE if figures == last_figures else _SECONDS_BETWEEN_REPORTS):
            last_time, last_figures = seconds, figures
            print(f"{seconds:6.1f} s  {figures}", file=sys.stderr, flush=True)

    return report


def _figure(cost: float) -> str:
    return f"{cost:.0f}" if math.isfinite(cost) else "none"

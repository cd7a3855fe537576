"""Running HiGHS so that progress, the time limit and Ctrl-C keep working."""

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import highspy
import numpy as np

from shardwright.solve.problem import Floats
from shardwright.solve.state import Clock

POLL_SECONDS = 0.05
GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class HighsResult:
    """The best values found, if any, a lower bound on the objective, and whether HiGHS ran to the end."""

    values: Floats | None
    bound: float
    finished: bool


def new_model() -> highspy.Highs:
    model = highspy.Highs()
    model.setOptionValue("output_flag", False)
    model.setOptionValue("threads", 1)
    return model


def run(model: highspy.Highs, clock: Clock, on_result: Callable[[HighsResult], None], *, integer: bool) -> HighsResult:
    """Solve `model`, passing every improvement and the final outcome to `on_result` on the calling thread.

    HiGHS works on another thread, because Python handles signals only between its own instructions.
    """
    clock.check()
    results: deque[HighsResult] = deque()
    cancelled, done = threading.Event(), threading.Event()
    bound = -math.inf

    def poll(event: highspy.HighsCallbackEvent) -> None:
        nonlocal bound
        if integer:
            bound = event.data_out.mip_dual_bound
        if cancelled.is_set():
            event.interrupt()

    def work() -> None:
        try:
            model.run()
        finally:
            done.set()

    model.clearCallbacks()
    (model.cbMipInterrupt if integer else model.cbSimplexInterrupt).subscribe(poll)
    model.cbMipImprovingSolution.subscribe(
        lambda event: results.append(HighsResult(np.array(event.data_out.mip_solution), -math.inf, False))
    )
    # An integer program's limit counts from the start of this run, a linear one's from the model's first run.
    model.setOptionValue("time_limit", max(clock.remaining(), 0.0) + (0.0 if integer else model.getRunTime()))
    threading.Thread(target=work, name="highs").start()
    try:
        while not done.wait(POLL_SECONDS):
            while results:
                on_result(results.popleft())
            on_result(HighsResult(None, bound, False))
            clock.check()
    finally:
        cancelled.set()
        done.wait(GRACE_SECONDS)
        while results:
            on_result(results.popleft())
    outcome = _outcome(model, integer)
    on_result(outcome)
    return outcome


def _outcome(model: highspy.Highs, integer: bool) -> HighsResult:
    status, info = model.getModelStatus(), model.getInfo()
    if status == highspy.HighsModelStatus.kInfeasible:
        return HighsResult(None, math.inf, True)
    optimal = status == highspy.HighsModelStatus.kOptimal
    found = info.primal_solution_status == int(highspy.kSolutionStatusFeasible)
    values = np.array(model.getSolution().col_value) if optimal or found else None
    if not integer:
        return HighsResult(values, info.objective_function_value if optimal else -math.inf, optimal)
    stopped = status in (highspy.HighsModelStatus.kTimeLimit, highspy.HighsModelStatus.kSolutionLimit)
    return HighsResult(values, info.mip_dual_bound if optimal or stopped else -math.inf, optimal)

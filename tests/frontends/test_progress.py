"""A slow call shows its stages and then its plan, on rank 0. A quick one says nothing."""

import contextlib
import io
import math
import os
import re
import threading
from unittest import mock

import pytest
import torch

import shardwright as sw
from shardwright.capture.dispatch import dispatch_mode
from shardwright.cluster.group import WORLD
from shardwright.frontends import progress
from shardwright.solve import Progress

HOSTS = [{"flops": flops, "memory": "1 GiB", "memory_bandwidth": "10 GB/s"} for flops in ("3 GFLOP/s", "1 GFLOP/s")]
CLUSTER = {"hosts": HOSTS, "network": {"bandwidth": "1 GB/s", "latency": "10 us"}}
BUILDING = ["partitioning", "fusing", "scheduling", "building"]


@contextlib.contextmanager
def showing(quiet_seconds=0.0, stream=None, **variables):
    with (
        mock.patch.dict(os.environ, {"SHARDWRIGHT_PROGRESS": "1", **variables}),
        mock.patch.object(progress, "_QUIET_SECONDS", quiet_seconds),
        contextlib.redirect_stderr(stream or io.StringIO()) as stream,
    ):
        yield stream


def stages(stream):
    return [re.fullmatch(r"\[shardwright +\d+\.\d s\] \S+: (.*)", line)[1] for line in stream.getvalue().splitlines()]


def double(x):
    return 2 * x


def test_a_slow_call_shows_each_stage_once_and_a_steady_one_nothing():
    step = sw.jit(double)
    with showing() as stream:
        for _ in range(3):
            step(torch.ones(3))
    assert stages(stream) == ["capturing", *BUILDING, "ready"]


@pytest.mark.parametrize("settings", [{"quiet_seconds": 3600}, {"SHARDWRIGHT_PROGRESS": "0"}, {"RANK": "1"}], ids=str)
def test_nothing_is_shown_and_no_thread_is_left(settings):
    before = set(threading.enumerate())
    with showing(**settings) as stream:
        sw.jit(double)(torch.ones(3))
    assert stream.getvalue() == ""
    assert set(threading.enumerate()) <= before


def test_held_lines_come_out_in_the_midst_of_a_long_stage():
    written, stream = threading.Event(), io.StringIO()
    stream.flush = written.set
    with showing(0.05, stream), progress.CallProgress("step", WORLD):
        progress.announce("capturing")
        assert written.wait(timeout=600)
    assert stages(stream) == ["capturing"]


def test_lines_that_come_out_during_a_capture_are_not_repeated_as_its_effects():
    stream = io.StringIO()

    def release_from_another_thread(*args):
        thread = threading.Thread(target=progress._current.get().log()._release)
        thread.start()
        thread.join()
        return run_fake(*args)

    step, run_fake = sw.jit(double), dispatch_mode.run_fake
    with showing(3600, stream), mock.patch.object(dispatch_mode, "run_fake", release_from_another_thread):
        for _ in range(3):
            step(torch.ones(3))
    assert stages(stream) == ["capturing", *BUILDING, "ready"]


def test_a_long_search_shows_its_bounds_now_and_then():
    with showing() as stream, progress.CallProgress("step", WORLD):
        for seconds, cost in [(0, math.inf), (3600, 0.5), (0, 0.25)]:
            with mock.patch.object(progress, "_SECONDS_BETWEEN_BOUNDS", seconds):
                progress.announce_bounds("mesh (2,)", Progress("search", 1.0, cost, 0.125))
    assert stages(stream) == [f"planning mesh (2,): best {best}, at least 125 ms" for best in ("none yet", "250 ms")]


def test_a_closed_stderr_fails_no_call():
    with showing() as stream:
        stream.close()
        assert sw.jit(double)(torch.ones(3)).tolist() == [2, 2, 2]


def gradient_step(layer, x):
    (gradient,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    layer.weight.data -= 0.5 * gradient


def shown_by_a_parallel_step():
    torch.manual_seed(0)
    step = sw.parallelize(gradient_step, cluster=sw.Cluster.from_dict(CLUSTER), strategy="data", tune=0)
    with showing() as stream, mock.patch.object(progress, "_SECONDS_BETWEEN_BOUNDS", math.inf):
        step(torch.nn.Linear(32, 8, bias=False), torch.randn(1024, 32))
    return stages(stream)


def test_only_rank_0_speaks_and_it_ends_with_the_plan(ranks):
    (*passed, last), other = ranks(2).run(shown_by_a_parallel_step)
    assert (passed, other) == (["capturing", "planning", *BUILDING], [])
    assert re.fullmatch(r"ready\. Plan for 2 ranks: .*, with 25% to 75% of the work per rank, 1 collective, .*iB", last)

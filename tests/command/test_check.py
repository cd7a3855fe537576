"""`shardwright check` passes where the compiler is right, and fails where it is not."""

import contextlib
import functools
import io
from unittest import mock

import pytest
import torch

import shardwright as sw
from shardwright.command import check
from shardwright.command.cli import main
from shardwright.runtime.runner import Runner
from tests.oracle import cluster
from tests.sampling import slow


def run_check(*flags, cases=check._CASES, **options):
    """Returns the status, and what it printed."""
    with (
        mock.patch.object(check, "parallelize", functools.partial(sw.parallelize, backend="reference", **options)),
        mock.patch.object(check, "_CASES", cases),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        return main(["check", "--width", "32", "--steps", "2", *flags]), printed.getvalue()


def on_two_ranks(first):
    return run_check(cases=check._CASES[first:], cluster=cluster((5, 3)))


@pytest.mark.parametrize("first", [1, slow(0)])
def test_rank_0_reports_on_all_ranks_and_models(ranks, first):
    (status, report), other = ranks(2).run(on_two_ranks, first)
    assert status == 0 and other == (0, "")
    assert torch.__version__ in report and "Rank 1: CPU" in report
    assert report.count("matches eager PyTorch") == report.count("A step takes") == 3 - first


def test_a_learning_rate_that_stays_at_its_first_value_fails(capsys):
    original, first = Runner.__call__, {}

    def frozen(runner, tensors, numbers, *rest):
        return original(runner, tensors, first.setdefault(runner, numbers), *rest)

    with mock.patch.object(Runner, "__call__", frozen):
        status, report = run_check(cases=check._CASES[2:])
    assert status == 1 and "DIFFERS" in report
    assert "these failed: convolutional network" in capsys.readouterr().err


def test_an_exception_is_reported_and_the_next_model_runs():
    broken = check._CASES[0]._replace(build=lambda width: 1 / 0)
    status, report = run_check(cases=[broken, check._CASES[2]])
    assert status == 1 and "ZeroDivisionError" in report and "matches eager PyTorch" in report


def test_bad_flags(capsys):
    assert run_check("--width", "33")[0] == 1 and "multiple of 32" in capsys.readouterr().err

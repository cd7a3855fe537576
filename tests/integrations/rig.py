"""Runs one script with a plain library in this process, and with Shardwright's class on ranks.

A script takes a `Run`, and returns what it has logged. Its global batches are the same on any number of ranks.
"""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState

from tests.frontends.prepare.rig import small_results_sharded
from tests.oracle import cluster

ROWS = 6


@dataclass(frozen=True)
class Run:
    folder: Path
    ranks: int = 0
    """With none, the library is the plain one."""

    @property
    def rows(self):
        """For each device."""
        return ROWS // max(self.ranks, 1)

    @property
    def options(self):
        return {"cluster": cluster([5, 3, 2][: self.ranks]), "backend": "reference", "tune": 0}


@contextlib.contextmanager
def fresh_process():
    """The libraries find what torchrun would have set, nothing of an earlier script's, and no network."""
    variables = {"CI": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        variables |= {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1"}
    try:
        with mock.patch.dict(os.environ, variables), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def run_script(script, run, *args):
    with fresh_process(), small_results_sharded():
        return script(run, *args)


def on_ranks(ranks, size, script, folder, *args):
    run = Run(folder, size)
    return ranks(size).run(run_script, script, run, *args) if size > 1 else [run_script(script, run, *args)]


def check(ranks, script, folder, *args, size=3, tolerance=2e-5):
    expected = run_script(script, Run(folder / "plain"), *args)
    for results in on_ranks(ranks, size, script, folder / "split", *args):
        assert_alike(results, expected, tolerance)
    return expected


def assert_alike(actual, expected, tolerance=2e-5, path="log"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_alike(actual[key], expected[key], tolerance, f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            assert_alike(*pair, tolerance, f"{path}.{number}")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{path}: {text}")
    elif isinstance(expected, float):
        assert math.isfinite(expected) and actual == pytest.approx(expected, rel=tolerance, abs=tolerance), path
    else:
        assert actual == expected, path


class Points(torch.utils.data.Dataset):
    """Rows with one of three classes. It notes which it has been asked for."""

    def __init__(self, count, seed=0):
        self.rows = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
        self.asked = []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.asked.append(index)
        return self.rows[index], self.rows[index, :3].argmax()


def classifier():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 24, bias=False), torch.nn.BatchNorm1d(24), torch.nn.Tanh(), torch.nn.Linear(24, 3)
    return torch.nn.Sequential(*layers)

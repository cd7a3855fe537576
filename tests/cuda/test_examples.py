"""The examples, and a sample of the models, train on cards as they do in eager PyTorch."""

import contextlib
import functools
import io
import math
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from tests.cuda import rig
from tests.cuda.device import counting
from tests.integration import test_models
from tests.oracle import assert_same, our_generator

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, arguments, is_compiled=True):
    """Returns what it printed. It measures the cards itself, but runs no kernel in Triton's slow interpreter."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    with (
        mock.patch.dict(os.environ, RANK=rank, WORLD_SIZE=size, SHARDWRIGHT_DISABLE=str(int(not is_compiled))),
        mock.patch.object(sys, "argv", [name, *arguments.split()]),
        mock.patch.object(sw, "parallelize", functools.partial(sw.parallelize, backend="reference", tune=0)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        counting() as counts,
    ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert bool(counts.launches["mm"]) == is_compiled or size != "1"
    return printed.getvalue()


def losses(text):
    return [float(loss) for loss in re.findall(r"loss (\S+)", text)]


def test_train_goes_on_with_another_number_of_ranks(cuda_ranks, tmp_path):
    arguments = "--layers 1 --batch 3 --seq 4 --steps"
    [expected] = cuda_ranks(1).run(run_example, "train.py", f"{arguments} 1", False)
    first, _ = cuda_ranks(2).run(run_example, "train.py", f"{arguments} 1 --out {tmp_path}")
    assert losses(first) == pytest.approx(losses(expected), abs=2e-4) and len(losses(first)) == 2
    [second] = cuda_ranks(1).run(run_example, "train.py", f"{arguments} 2 --out {tmp_path}")
    assert "Resuming after step 1" in second and losses(second)[-1] <= losses(first)[-1]


def test_classify_verifies_and_learns(cuda_ranks):
    printed, _ = cuda_ranks(2).run(run_example, "classify.py", "--epochs 1 --verify")
    assert "matches eager PyTorch in all" in printed
    assert losses(printed)[-1] < math.log(10) and float(re.search(r"accuracy (\S+)%", printed)[1]) > 20


@rig.only_in_a_sweep
@pytest.mark.parametrize("ranks", [1, 2])
def test_experts(cuda_ranks, ranks):
    [expected] = cuda_ranks(1).run(run_example, "experts.py", "--steps 2", False)
    printed = cuda_ranks(ranks).run(run_example, "experts.py", "--steps 2")[0]
    assert losses(printed) == pytest.approx(losses(expected), abs=2e-3) and losses(printed)


def trains_model(name, backend):
    torch.manual_seed(0)
    model, step = test_models.build(name, 0.2), rig.decorator(backend)(test_models.train_step)
    ours, _ = test_models.train(lambda *args: step(*args), model, name, torch.float64)
    assert_same(ours, test_models.train(test_models.train_step, model, name, torch.float64, our_generator)[0])


SWEPT = [(ranks, name, "reference") for ranks in (1, 3) for name in ("llama", "bert", "gpt2", "resnet", "vgg")]


@pytest.mark.parametrize(
    ("ranks", "name", "backend"),
    [
        (2, "vgg", "reference"),
        *(
            pytest.param(*case, marks=rig.only_in_a_sweep)
            for case in [*SWEPT, (2, "llama", "triton"), (1, "vgg", "triton")]
        ),
    ],
)
def test_a_model(cuda_ranks, ranks, name, backend):
    cuda_ranks(ranks).run(trains_model, name, backend)

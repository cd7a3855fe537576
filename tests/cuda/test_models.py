"""Unchanged models train on cards as they do in eager PyTorch. Outside a sweep, the examples stand for them."""

import pytest
import torch

from tests.cuda import rig
from tests.integration import test_models
from tests.oracle import assert_same, our_generator


def trains_model(name, backend):
    torch.manual_seed(0)
    model, step = test_models.build(name, 0.2), rig.decorator(backend)(test_models.train_step)
    ours, _ = test_models.train(lambda *args: step(*args), model, name, torch.float64)
    assert_same(ours, test_models.train(test_models.train_step, model, name, torch.float64, our_generator)[0])


SWEPT = [(ranks, name, "reference") for ranks in (1, 2) for name in ("llama", "bert", "gpt2", "resnet")]
SWEPT += [(3, "vgg", "reference"), (2, "llama", "triton"), (1, "vgg", "triton")]


@rig.only_in_a_sweep
@pytest.mark.parametrize(("ranks", "name", "backend"), SWEPT)
def test_a_model(cuda_ranks, ranks, name, backend):
    cuda_ranks(ranks).run(trains_model, name, backend)

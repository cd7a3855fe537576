"""The zoo's models, one layer deep, give eager's outputs and gradients on three simulated unequal ranks."""

import pytest
import torch

from benchmarks.zoo import LEAST_SPLIT, SPEEDS, TOLERANCE, example, splittable_share
from benchmarks.zoo_oracle import Oracle, default_dtype, forward, largest_error, tensors_of
from benchmarks.zoo_table import MODELS
from tests.oracle import cluster, state_of
from tests.sampling import sample
from tests.simulate import on_simulated_ranks, planned

ELSEWHERE = {"llama"}
"""test_models.py trains it on real ranks."""
ALIKE = {"gemma2", "phi", "opt", "gpt-neox", "distilbert", "bart", "convnext", "clip"}
"""These bring no kind of op that the others lack, so only the script runs them."""
SAMPLE = {"gpt2", "bert", "resnet", "mixtral", "t5", "encoder", "functions", "lstm"}


def gradients(model, batch):
    output = forward(model, batch)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return output, torch.autograd.grad(output["loss"], trained, allow_unused=True)


@pytest.mark.parametrize("name", sample([name for name in MODELS if name not in ELSEWHERE | ALIKE], SAMPLE))
def test_a_model_matches_eager_and_is_split(name):
    model, (batch,) = example(name, 1, torch.float64, 1)
    with default_dtype(torch.float64), Oracle(torch.float64):
        expected = tensors_of(gradients(model, batch), "result") | state_of(model)

    model, (batch,) = example(name, 1, torch.float64, 1)
    with default_dtype(torch.float64):
        result = on_simulated_ranks(gradients, {"model": model, "batch": batch}, planned(cluster(SPEEDS), plans := []))
    ((program, _, plan),) = plans
    assert largest_error(tensors_of(result, "result") | state_of(model), expected) < TOLERANCE
    assert splittable_share(program) > LEAST_SPLIT
    assert max(plan.flops) < 0.65 * sum(node.op.flops(node) for node in program.nodes)

"""The zoo's models, one layer deep, give eager's outputs and gradients on three simulated unequal ranks."""

import pytest
import torch

from benchmarks.zoo import LEAST_SPLIT, SPEEDS, TOLERANCE, example, splittable_share
from benchmarks.zoo_oracle import Oracle, default_dtype, forward, largest_error, tensors_of
from benchmarks.zoo_table import MODELS
from shardwright.capture import Frame, capture
from shardwright.capture.captured import Call
from shardwright.plan import Request, make_plan
from shardwright.plan.plan import carry_out
from tests.oracle import cluster, state_of
from tests.simulate import simulate

ELSEWHERE = {"gpt2", "llama", "bert", "resnet"}
"""test_models.py trains these on real ranks."""
ALIKE = {"gemma2", "phi", "opt", "gpt-neox", "distilbert", "bart", "convnext", "clip"}
"""These bring no kind of op that the others lack, so only the script runs them."""


def gradients(model, batch):
    output = forward(model, batch)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return output, torch.autograd.grad(output["loss"], trained, allow_unused=True)


def on_simulated_ranks(function, **arguments):
    """Gives what the function returns, its program and its plan. Updates its arguments as the function would."""
    frame = Frame(function, arguments)
    captured = capture(frame, lambda named: function(**named))
    program, numbers = captured.program, captured.tape.replay(frame.host_inputs())
    plan = make_plan(program, captured.boundary, cluster(SPEEDS), Request())
    inputs = [*(frame.tensors[position].detach() for position in captured.tensors), *captured.constants]
    inputs += [torch.tensor(numbers[position]) for position in captured.numbers]
    inputs += [torch.randint(1 << 62, ())] if captured.random else []
    outputs = simulate(carry_out(plan, program, captured.boundary), plan._mesh, inputs)
    for output, target in program.updates.items():
        inputs[target].copy_(outputs[output])
    return captured.finish(Call(frame, numbers, outputs)), program, plan


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ELSEWHERE | ALIKE])
def test_a_model_matches_eager_and_is_split(name):
    model, (batch,) = example(name, 1, torch.float64, 1)
    with default_dtype(torch.float64), Oracle(torch.float64):
        expected = tensors_of(gradients(model, batch), "result") | state_of(model)

    model, (batch,) = example(name, 1, torch.float64, 1)
    with default_dtype(torch.float64):
        result, program, plan = on_simulated_ranks(gradients, model=model, batch=batch)
    assert largest_error(tensors_of(result, "result") | state_of(model), expected) < TOLERANCE
    assert splittable_share(program) > LEAST_SPLIT
    assert max(plan.flops) < 0.65 * sum(node.op.flops(node) for node in program.nodes)

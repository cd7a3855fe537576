"""Each dense optimizer, with groups and frozen layers, and each scheduler, trains as it does in eager code."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import shardwright as sw
from tests.integration.loops.rig import batch, check, eager, loss_of, network, train_step
from tests.oracle import assert_same, state_of

REFUSED = ("LBFGS", "SparseAdam")
DENSE = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name not in {"Optimizer", *REFUSED}
)
OPTIONS = {
    "SGD": {"momentum": 0.9},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adagrad": {"lr_decay": 0.1},
    "ASGD": {"t0": 2},
    "Muon": {"ns_steps": 2},
}


def with_groups(decorate, name, steps):
    """One layer is frozen at first and joins as a new group. One tensor stays frozen within its group."""
    torch.manual_seed(0)
    bias = name != "Muon"  # It takes only matrices.
    model = nn.Sequential(nn.Linear(6, 9, bias), nn.Tanh(), nn.Linear(9, 20, False), nn.Linear(20, 5, False)).double()
    model[0].requires_grad_(False)
    model.register_parameter("idle", nn.Parameter(torch.randn(2, 2).double(), requires_grad=False))
    groups = [{"params": [model[2].weight, model.idle]}, {"params": [model[3].weight], "lr": 0.003}]
    optimizer, step = getattr(torch.optim, name)(groups, lr=0.01, **OPTIONS.get(name, {})), decorate(train_step)
    schedule = schedulers.ExponentialLR(optimizer, 0.8)
    for number in range(steps):
        if number == steps - 1 and (name != "Adagrad" or torch.__version__ >= "2.13"):  # An older one takes no group.
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.02})
        step(model, optimizer, *batch(number))
        schedule.step()
    sw.gather(model, optimizer)
    return state_of(model, optimizer)


@pytest.mark.parametrize("name", DENSE)
def test_groups_frozen_layers_and_a_schedule(name):
    check(with_groups, name, 3, tolerance=1e-3 if name == "Muon" else 1e-9)  # Muon works in bfloat16.


def test_the_same_on_ranks(ranks):
    check(with_groups, "Adagrad", 2, ranks=ranks)


@pytest.mark.parametrize("name", REFUSED)
def test_an_optimizer_that_steers_by_values_is_a_break_by_name(name):
    def step(model, optimizer, x, labels):
        def closure():
            (loss := loss_of(model, x, labels)).backward()
            return loss

        optimizer.step(closure)

    model = network()
    before = state_of(model)
    with pytest.raises(sw.Error, match=rf"test_optimizers.py:\d+: {name} .*cannot be compiled"):
        sw.jit(step, fullgraph=True)(model, getattr(torch.optim, name)(model.parameters()), *batch(0))
    assert_same(state_of(model), before, tolerance=0)


SCHEDULES = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: min(1, (step + 1) / 3)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.9),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 3]),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 6, 2),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, 7),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.001, 3),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([schedulers.ConstantLR(o), schedulers.StepLR(o, 2)]),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, 4)], [2]
    ),
}


def scheduled(decorate, name, inside):
    def step_both(model, optimizer, schedule, x, labels):
        train_step(model, optimizer, x, labels)
        schedule.step()

    torch.manual_seed(0)
    model = nn.Linear(6, 5, bias=False).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    schedule, step = SCHEDULES[name](optimizer), decorate(step_both if inside else train_step)
    for number in range(5):
        if inside:
            step(model, optimizer, schedule, *batch(number))
        else:
            loss = step(model, optimizer, *batch(number))
            schedule.step(*[loss] * (name == "ReduceLROnPlateau"))
    assert inside or decorate is eager or len(step._runners) == 2
    return state_of(model, optimizer) | {"lr": optimizer.param_groups[0]["lr"]}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_neither_warns_nor_recompiles(name):
    check(scheduled, name, False)


@pytest.mark.parametrize("name", ["LambdaLR", "OneCycleLR", "SequentialLR"])
def test_a_scheduler_inside_the_step(name):
    check(scheduled, name, True)


def test_a_scheduler_still_warns_if_it_does_come_first():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    schedule = schedulers.StepLR(optimizer, 1)
    sw.jit(train_step).lower(model, optimizer, *batch(0))
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        schedule.step()

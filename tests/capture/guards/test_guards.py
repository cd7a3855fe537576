"""Structure recaptures, numbers are inputs, and what cannot be kept is an error that changes nothing."""

import copy
import dataclasses
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import shardwright as sw
from tests.oracle import assert_same, state_of

jit = sw.jit(backend="reference", fullgraph=True)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).double()


def data(rows=5):
    return torch.randn(rows, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(rows))


def train_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def programs(step):
    return len(step._runners)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: (model.eval(), x)[1],
        lambda model, x: (model[0].requires_grad_(False), x)[1],
        lambda model, x: (model[2].register_forward_hook(lambda module, args, y: y * 3), x)[1],
        lambda model, x: (model[0].weight.register_hook(lambda gradient: gradient * 2), x)[1],
        lambda model, x: (setattr(model[1], "momentum", 0.5), x)[1],
        lambda model, x: (model.__setitem__(2, nn.ReLU()), x)[1],
        lambda model, x: (setattr(model[3].bias, "grad", torch.ones(2, dtype=torch.float64)), x)[1],
        lambda model, x: data(3),
        lambda model, x: x.T.contiguous().T,
        lambda model, x: x[:, :1].expand(5, 4),
    ],
    ids=["eval", "freeze", "hook", "tensor hook", "attribute", "layer", "gradient", "shape", "strides", "expanded"],
)
def test_a_change_of_structure_recaptures(change):
    states = []
    for step in (jit(train_step), train_step):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step(model, optimizer, data())
        loss = step(model, optimizer, change(model, data()))
        states.append(state_of(model) | {"loss": loss})
    assert_same(*states)


def test_a_change_of_dtype_or_mode_recaptures():
    double = jit(lambda x: x @ x.T * 2)
    assert [double(data().to(dtype)).dtype for dtype in (torch.float64, torch.float32)] == [
        torch.float64,
        torch.float32,
    ]
    with torch.autocast("cpu", torch.bfloat16):
        assert double(data().float()).dtype == torch.bfloat16


SCALE = 2.0


def test_named_globals_cells_and_attributes_are_guarded(monkeypatch):
    class Settings:
        power = 2

        def __init__(self):
            self.shift = 1.0

    settings, offset = Settings(), torch.zeros(())
    function = jit(lambda x: x * SCALE + offset + settings.shift)
    assert function(torch.ones(())) == 3
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert function(torch.ones(())) == 6
    offset = torch.tensor(10.0)
    assert function(torch.ones(())) == 16
    settings.shift = 2.0
    assert function(torch.ones(())) == 17
    settings.power = 3
    assert function(torch.ones(())) == 17 and programs(function) == 3


def test_a_class_attribute_that_the_function_names_is_guarded():
    class Settings:
        scale = 2.0

    settings = Settings()
    by_class, by_instance = jit(lambda x: x * Settings.scale), jit(lambda x: x * settings.scale)
    assert by_class(torch.ones(())) == by_instance(torch.ones(())) == 2
    Settings.scale = 3.0
    assert by_class(torch.ones(())) == by_instance(torch.ones(())) == 3


def test_a_global_that_a_module_of_the_same_file_names_is_guarded(monkeypatch):
    class Scaling(nn.Module):
        def forward(self, x):
            return x * SCALE

    model, function = Scaling(), jit(lambda model, x: model(x))
    assert function(model, torch.ones(())) == 2
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert function(model, torch.ones(())) == 5


def test_numbers_are_inputs_until_they_decide_a_branch_or_a_shape():
    @jit
    def function(x, scale, count):
        assert isinstance(scale, float) and isinstance(count, int)
        return (x * (scale**2 / count) if scale > 0 else x.neg()), scale + count

    x = data()
    for scale, count in [(0.5, 2), (1.5, 3), (0.1, 7)]:
        y, total = function(x, scale, count)
        assert torch.equal(y, x * (scale**2 / count)) and total == scale + count
    assert programs(function) == 1
    assert torch.equal(function(x, -1.0, 2)[0], -x)
    with pytest.raises(ZeroDivisionError):
        function(x, 1.0, 0)

    head = jit(lambda x, count, angle: x[:count] * math.cos(angle))
    for count, angle in [(2, 0.5), (3, 0.5), (3, 1.0)]:
        assert torch.equal(head(x, count, angle), x[:count] * math.cos(angle))


def test_schedules_of_learning_rate_and_momentum_do_not_recapture(recwarn):
    states = []
    for step in (jit(train_step), train_step):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=9)
        for _ in range(8):
            step(model, optimizer, data())
            schedule.step()
        states.append(state_of(model, optimizer))
        assert step is train_step or programs(step) == 2
    assert_same(*states)
    assert not recwarn


def test_containers_and_keywords_pass_in_and_out():
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        weight: float

    @jit
    def function(pair, *rest, flip=False, **extra):
        extra["batch"].pop("unused")
        return {"pair": Pair(pair.left * pair.weight, 1.0), "sum": [rest[0] + extra["batch"]["x"], None], "flip": flip}

    for weight in (2.0, 3.0):
        batch = {"x": data(), "unused": 1}
        result = function(Pair(data(), weight), data(), flip=True, batch=batch)
        assert torch.equal(result["pair"].left, data() * weight) and torch.equal(result["sum"][0], data() * 2)
        assert result["flip"] is True and result["sum"][1] is None and list(batch) == ["x"]
    assert programs(function) == 1


def test_lazy_set_up_happens_once():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = x.sum(0)
            return x + self.table

    model, eager, function = Lazy(), Lazy(), jit(lambda model, x: model(x))
    for scale in (1, 2, 3):
        torch.testing.assert_close(function(model, data() * scale), eager(data() * scale))
    torch.testing.assert_close(model.table, eager.table)


def counts_calls(model, x, log):
    model.calls += 1


def appends(model, x, log):
    log.append(model(x))


def leaks(model, x, log):
    STASH.setdefault(len(STASH), model(x).mean())


STASH = {}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda model, x, log: x if model(x).sum() > 0 else -x, r"test_guards.py:\d+: this reads a tensor's value"),
        (lambda model, x, log: model(x).detach().numpy(), r"test_guards.py:\d+: .*return the value"),
        (lambda model, x, log: [*x[x[:, 0] > 0]], r"test_guards.py:\d+: a size here depends on a tensor's values"),
        (lambda model, x, log: model(x) * random.random(), "Python's or NumPy's generator"),
        (lambda model, x, log: model(x) * np.random.rand(), "Python's or NumPy's generator"),
        (lambda model, x, log: torch.manual_seed(1) and model(x), "seeds PyTorch's generator"),
        (counts_calls, "changes model.calls on every call"),
        (appends, "appends to a list, and has results that a backward pass may go through"),
        (leaks, "changes STASH.* on every call"),
    ],
)
def test_what_cannot_be_kept_is_refused_and_nothing_changes(body, message):
    model, log = network(), []
    model.calls = 0
    before, parameters, generators = (
        state_of(model),
        list(model.parameters()),
        (random.getstate(), torch.get_rng_state()),
    )
    with pytest.raises(sw.Error, match=message):
        jit(body)(model, data(), log)
    assert_same(state_of(model), before, tolerance=0)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (model.calls, log, STASH) == (0, [], {})
    assert random.getstate() == generators[0] and torch.equal(torch.get_rng_state(), generators[1])


def test_a_tensor_that_a_hook_keeps_is_refused():
    model, kept, function = network(), [], jit(lambda model, x: model(x))
    hook = model[2].register_forward_hook(lambda module, args, y: kept.append(y))
    with hook, pytest.raises(sw.Error, match="appends to a list"):
        function(model, data())
    model[2].register_forward_hook(lambda module, args, y, keep=kept.append: keep(y))
    with pytest.raises(sw.Error, match="appends to a list"):
        function(model, data())


def test_gradients_never_vanish_at_the_boundary():
    model = network()
    jit(lambda model, x: model(x))(model, data()).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    with pytest.raises(sw.Error, match="computed outside"):
        jit(lambda y: y.sum().backward())(model(data()))


def test_overlapping_arguments_are_refused_only_if_one_is_overwritten():
    x = data()
    assert torch.equal(jit(torch.add)(x[1:], x[:-1]), x[1:] + x[:-1])
    with pytest.raises(sw.Error, match="share memory"):
        jit(lambda a, b: a.add_(1) + b)(x[1:], x[:-1])
    assert torch.equal(x, data())


def test_lower_changes_nothing_and_takes_meta_tensors():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    before, text = state_of(model, optimizer), str(jit(train_step).lower(model, optimizer, data()).program)
    assert_same(state_of(model, optimizer), before, tolerance=0)
    ghost = copy.deepcopy(model).to("meta")
    arguments = ghost, torch.optim.AdamW(ghost.parameters()), data().to("meta")
    assert str(jit(train_step).lower(*arguments).program) == text
    assert "optimizer.state[model.0.weight].exp_avg" in text and "# backward model.3" in text
    with pytest.raises(sw.Error, match="meta device"):
        jit(train_step)(*arguments)


def test_disabling_runs_the_plain_function(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_DISABLE", "1")
    assert sw.parallelize(lambda x: x.item() + 1)(torch.tensor(2)) == 3

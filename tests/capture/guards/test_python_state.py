"""What a step reads of the world is guarded, what it does to it is repeated, and the rest is refused by name."""

import collections
import contextlib
import copy
import dataclasses
import datetime
import functools
import gc
import inspect
import io
import logging
import os
import random
import re
import sqlite3
import sys
import threading
import time
import types
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright.capture import tracer
from shardwright.capture.guards import flatten
from tests.capture.guards.test_guards import data, jit, network, programs, train_step
from tests.oracle import assert_same, state_of

X = torch.arange(3.0)


@pytest.fixture
def traces(monkeypatch):
    """Gets an entry for each time that a function's Python is run."""
    seen, run = [], tracer._Trace.run
    monkeypatch.setattr(tracer._Trace, "run", lambda self: seen.append(self.title) or run(self))
    return seen


@dataclasses.dataclass
class Example:
    x: torch.Tensor
    files: list


def unpacking(model, batch):
    x, _ = batch
    return model(x)


def moving(model, batch):
    batch = {name: x.to("cpu") if isinstance(x, torch.Tensor) else x for name, x in batch.items()}
    return model(batch["x"])


def forward(model, x, **_):
    return model(x)


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda x, files: {"x": x, "files": files}, lambda model, batch: model(batch["x"])),
        (lambda x, files: {"x": x, "sizes": torch.ones(len(files))}, lambda model, batch: model(batch["x"])),
        (lambda x, files: {"x": x, "ids": [*range(len(files))]}, lambda model, batch: model(batch.get("x"))),
        (lambda x, files: {"x": x, "files": files}, lambda model, batch: forward(model, **batch)),
        (lambda x, files: [x, tuple(files)], unpacking),
        (lambda x, files: {"x": x, "file": files[-1]}, moving),
        (lambda x, files: (x, files[-1]), lambda model, batch: model(batch[0])),
        (Example, lambda model, batch: model(batch.x)),
        (
            lambda x, files: {"x": x, "file": files[-1]},
            lambda model, batch: model(**{"input": v for v in batch.values() if torch.is_tensor(v)}),  # noqa: B035
        ),
    ],
)
def test_what_a_step_never_reads_causes_no_capture(make, step, traces):
    compiled, model = jit(torch.no_grad()(step)), nn.Linear(3, 2)
    for count in (1, 2, 3):
        batch = make(X * count, [f"{count}-{number}.png" for number in range(count)])
        torch.testing.assert_close(compiled(model, batch), step(model, batch))
    assert len(traces) == 1


def test_a_counter_with_the_name_of_a_method_causes_no_capture():
    class Loop:
        def __init__(self):
            self.model, self.step = network(), 0
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

        def train(self, x):
            return train_step(self.model, self.optimizer, x)

    ours, theirs = Loop(), Loop()
    step = jit(ours.train)
    for ours.step in range(3):
        ours.model.global_step = ours.step
        torch.testing.assert_close(step(data()), theirs.train(data()))
    assert programs(step) == 1


def test_a_trainer_in_reach_adds_only_what_is_read_of_it(tmp_path, traces):
    transformers = pytest.importorskip("transformers")
    model, rows = network(), [{"x": torch.ones(4)} for _ in range(5000)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    model.trainer = trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
    plain, reaching = jit(train_step), jit(lambda x: train_step(trainer.model, trainer.optimizer, x))
    frames = [plain.lower(model, optimizer, data())._frame, reaching.lower(data())._frame]
    assert len(traces) == 2 and len(frames[0].tensors) == len(frames[1].tensors)
    assert len(frames[1].objects) < len(frames[0].objects) + 5


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_a_steady_call_walks_no_module(monkeypatch, keeps_gradients):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        model.total = model.total + x.sum()
        optimizer.step()
        keeps_gradients or optimizer.zero_grad()

    states, walked, visit = [], [], flatten.Flattener._visit_module
    monkeypatch.setattr(flatten.Flattener, "_visit_module", lambda *args: walked.append(1) or visit(*args))
    for function in (step, jit(step)):
        model = network()
        model.total, optimizer = torch.zeros((), dtype=torch.float64), torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        gc.collect()
        for number in range(8):
            walked[:] = walked if number > 4 else []
            function(model, optimizer, data() * number)
            schedule.step()
        states.append(state_of(model, optimizer) | {"total": model.total})
    assert_same(*states, tolerance=1e-6)
    assert not walked


def test_state_that_changes_and_changes_back_is_followed():
    first, second = torch.ones(3), torch.full((3,), 5.0)
    held = [first, 1]
    step = jit(lambda x: x * held[0] * held[1] * getattr(held[0], "scale", 1))
    for held[:] in [(first, 1)] * 4 + [(second, 2), (first, 1), (second, 1), (second, 1)]:
        assert torch.equal(step(X), X * held[0] * held[1])
    second.scale = 3
    assert torch.equal(step(X), X * 15)


def test_callbacks_signatures_and_loggers_are_guarded(caplog):
    def shift(amount=1):
        pass

    def step(x):
        digits = re.sub("a", lambda _: str(settings.digit), "a")
        level = logging.getLogger("loop").getEffectiveLevel()
        return x * int(digits) + inspect.signature(shift).parameters["amount"].default + level

    settings, compiled = types.SimpleNamespace(digit=2), jit(step)
    changes = lambda: setattr(settings, "digit", 3), lambda: setattr(shift, "__defaults__", (5,))
    for change in (int, int, int, *changes, lambda: caplog.set_level(7, "loop")):
        change()
        assert torch.equal(compiled(X), step(X))


def test_a_closed_over_scaler_and_a_module_that_is_moved_to_where_it_is():
    states = []
    for wrap in (jit, lambda function: function):
        model, scaler = network().float(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, model=model, optimizer=optimizer, scaler=scaler):
            scaler.scale(model.to(x.device)(x).square().mean()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

        compiled = wrap(lambda x, step=step: step(x))
        for _ in range(4):
            compiled(data().float())
        states.append(state_of(model) | {"scale": torch.tensor(scaler.get_scale())})
    assert_same(*states, tolerance=1e-5)
    with pytest.raises(sw.Error, match="moves or casts a module"):
        jit(lambda model: model.double() and None)(model)


def test_a_reordered_dictionary_is_refused_and_put_back():
    recent = collections.OrderedDict(a=1, b=2)
    with pytest.raises(sw.Error, match="changes the order of recent"):
        jit(lambda: recent.move_to_end("a"))()
    assert list(recent) == ["a", "b"]


def test_a_compiled_function_keeps_no_model_alive():
    step, model = jit(train_step), network()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        step(model, optimizer, data())
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None


def test_output_comes_once_a_call_and_not_from_lowering_or_verifying(tmp_path, capsys, caplog):
    log, path = io.StringIO(), tmp_path / "log.txt"

    @jit
    def step(x, rate):
        print("rate", rate * 2, end=";")
        log.write("line\n")
        with open(path, "a") as file:
            print("appended", file=file)
        logging.getLogger("loop").info("%d rows", len(x))
        return x * rate

    step.lower(X, 1.0)
    assert sw.verify(step, X, 1.0)
    for rate in (1.0, 2.0, 3.0):
        caplog.set_level(logging.INFO if rate > 1 else logging.ERROR, "loop")
        step(X, rate)
    assert capsys.readouterr().out == "rate 2.0;rate 4.0;rate 6.0;" and caplog.messages == ["3 rows"] * 2
    assert (log.getvalue(), path.read_text()) == ("line\n" * 3, "appended\n" * 3)


def test_a_warning_goes_by_the_filters_of_each_call():
    step = jit(lambda x: warnings.warn("careful", FutureWarning, stacklevel=1) or x + 1)
    for _ in range(2):
        with pytest.warns(FutureWarning, match="careful") as told:
            step(X)
        assert [warning.filename for warning in told] == [__file__]


def test_what_is_printed_before_an_exception_is_printed(capsys):
    with pytest.raises(ZeroDivisionError):
        jit(lambda x: print("before") or 1 / 0)(X)
    assert capsys.readouterr().out == "before\n"


def test_a_log_file_is_looked_up_in_each_call(capsys):
    step = jit(lambda x: print("step") or (sys.stderr.write("error") and x + 1))
    step(X)
    with contextlib.redirect_stdout(io.StringIO()) as elsewhere, contextlib.redirect_stderr(elsewhere):
        step(X)
    assert (*capsys.readouterr(), elsewhere.getvalue(), programs(step)) == ("step\n", "error", "step\nerror", 1)


DATABASE = sqlite3.connect(":memory:", check_same_thread=False)
NOTES = io.StringIO("3")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: time.time(), "time.time reads the clock"),
        (functools.partial(time.perf_counter), "reads the clock"),
        (lambda: datetime.datetime.now(), "reads the clock"),
        (lambda: open(__file__).read(), "reads the file .*test_python_state.py"),  # noqa: SIM115
        (lambda: NOTES.read(), "a file's read"),
        (lambda: os.path.exists("stop"), "os.stat is compiled code"),
        (lambda: os.environ.update(CHANGED="1"), "changes the environment"),
        (lambda: random.Random().random(), "the system's generator"),
        (lambda: threading.Thread(target=id, args=[0]).start(), "starts a thread"),
        (lambda: DATABASE.execute("create table steps (number)"), "sqlite3.Connection is compiled code"),
        (lambda: dist.all_reduce(X.clone()), "a collective of your own"),
        (lambda: dist.barrier(), "a collective of your own"),
        (lambda: X.clone().fake_method_that_is_missing, "cannot be captured.*'fake_method_that_is_missing'"),
        (lambda: X.clone().data_ptr(), "has no address"),
    ],
)
def test_what_reaches_outside_is_refused_even_if_the_step_swallows_errors(action, message):
    def step(x):
        with contextlib.suppress(OSError):
            action()
        return x

    with pytest.raises(sw.Error, match=rf"test_python_state.py:\d+: .*{message}"):
        jit(step)(X)
    assert "CHANGED" not in os.environ and not NOTES.tell()


def test_lightnings_log_is_named(monkeypatch):
    module = types.ModuleType("lightning.pytorch.core.module")
    exec("class LightningModule:\n  def log(self, name, value): self.results[name] = value.item()", vars(module))
    with pytest.raises(sw.Error, match=r"this is Lightning's self\.log"):
        jit(lambda self, x: self.log("loss", x.sum()))(module.LightningModule(), X)


def test_a_setting_that_the_step_leaves_changed_is_refused_and_put_back():
    with pytest.raises(sw.Error, match="leaves the default dtype changed"):
        jit(lambda x: torch.set_default_dtype(torch.float64))(X)
    assert torch.get_default_dtype() is torch.float32


def test_a_setting_that_the_step_asks_for_is_guarded():
    step = jit(lambda x: x * (2 if torch.are_deterministic_algorithms_enabled() else 1))
    try:
        for deterministic in (False, True):
            torch.use_deterministic_algorithms(deterministic)
            assert torch.equal(step(X), X * (1 + deterministic))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_memo_is_as_stale_as_in_eager_code():
    scale = 2.0
    cached = functools.lru_cache(lambda: scale)
    step = jit(lambda x: x * cached())
    assert torch.equal(step(X), X * 2)
    scale = 3.0
    assert torch.equal(step(X), X * 2)
    cached.cache_clear()
    assert torch.equal(step(X), X * 3)
    noise, tally = functools.cache(lambda: torch.rand(3)), functools.cache(lambda: torch.zeros(3))
    for function in (lambda x: x * noise(), lambda x: x * tally().add_(1)):
        with pytest.raises(sw.Error, match="caches a tensor that is random, comes from a parameter or is overwritten"):
            jit(function)(X)


def test_a_memo_that_compiled_code_fills_is_emptied_even_in_a_frozen_heap():
    ones = functools.cache(torch.ones)
    gc.freeze()
    try:
        assert torch.equal(jit(lambda x: x * sum(map(ones, [3])))(X), X)
    finally:
        gc.unfreeze()
    assert type(ones(3)) is torch.Tensor


def test_type_and_id_tell_of_the_real_things():
    model = nn.Linear(3, 1)
    decayed = {id(model.weight)}

    def step(model, x, rate):
        kinds = [(type(thing), thing.__class__) for thing in (x, x + 1, model.weight, rate)]
        kinds.append(torch.is_inference_mode_enabled())
        return kinds, [id(parameter) in decayed for parameter in model.parameters()]

    compiled = jit(step)
    for each in (model, copy.deepcopy(model)):
        assert compiled(each, X, 0.5) == step(each, X, 0.5)
    with torch.inference_mode():
        assert compiled(model, X, 0.5) == step(model, X, 0.5)


def test_each_call_gets_its_own_objects():
    class Result:
        def __init__(self):
            self.names = {"loss"}

    step = jit(lambda x: (result := Result(), [result], bytearray(2)))
    first, second = step(X), step(X)
    first[0].names.clear()
    first[2][0] = 1
    assert first[0] is first[1][0] and second[0].names == {"loss"} and second[2] == bytearray(2)


class Reversal(torch.autograd.Function):
    weight = 1.0

    @staticmethod
    def forward(ctx, x):
        return x * (Reversal.weight if x.dim() == 2 else 1)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * Reversal.weight


def test_a_backward_pass_from_outside_reads_python_state_when_it_runs(monkeypatch):
    step, x = jit(lambda x: Reversal.apply(x)), X.clone().requires_grad_()
    for weight in (2.0, 3.0, 3.0, 4.0):
        y = step(x)
        monkeypatch.setattr(Reversal, "weight", weight)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [-weight] * 3
    y = step(x[None])
    monkeypatch.setattr(Reversal, "weight", 5.0)
    with pytest.raises(sw.Error, match=r"needs Reversal\.weight, which has changed since the call"):
        y.sum().backward()


def test_a_debugger_in_the_step_is_noticed():
    with pytest.raises(sw.Error, match="SHARDWRIGHT_DISABLE"):
        jit(lambda x: sys.settrace(None))(X)


def test_what_a_mapping_hands_out_while_it_is_unpacked_is_guarded():
    layers = collections.ChainMap({}, {"settings": Example(None, [])})
    step = sw.jit(lambda x: x * hasattr({**layers}["settings"], "on"), backend="reference")
    assert step(torch.ones(1)).item() == 0
    layers["settings"].on = True
    assert step(torch.ones(1)).item() == 1

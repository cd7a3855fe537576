"""Exporting a function and running it again, against eager PyTorch."""

import dataclasses
import os
import subprocess
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright import files
from tests.export.launches import launches
from tests.oracle import assert_same, cluster, our_generator, state_of


def lower(function, *args, **kwargs):
    return sw.jit(function, backend="reference").lower(*args, **kwargs)


def load(path, **options):
    return sw.Exported.load(path, backend="reference", **options)


def reals(*shape):
    return torch.randn(shape, dtype=torch.float64)


@dataclasses.dataclass
class Prediction:
    logits: torch.Tensor
    best: torch.Tensor


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.embedding.weight
        self.register_buffer("turn", torch.linspace(1, 2, 4, device="cpu"), persistent=False)

    def forward(self, tokens, temperature=1.0):
        x = (self.embedding(tokens) * self.turn)[:, None]
        logits = self.head(F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0]) / temperature
        return Prediction(logits, logits.argmax(-1))


ELSEWHERE = """
import sys, torch, shardwright as sw
from safetensors.torch import save_file
exported = sw.Exported.load(sys.argv[1], backend="reference")
save_file(exported(tokens=torch.tensor([[6, 0, 3]]), temperature=0.25), sys.argv[2])
"""


def test_it_runs_in_a_process_without_the_models_code_and_compiles_no_source_from_the_folder(tmp_path):
    model, path, tokens = Tied().double(), tmp_path / "model", torch.tensor([[6, 0, 3]])
    sw.jit(model, tune=0).lower(torch.zeros_like(tokens), 2.0).export(path)
    assert "attention" in (path / "program.txt").read_text()
    assert safetensors.torch.load_file(path / "weights.safetensors").keys() == {"embedding.weight", "head.bias"}
    sources = list(path.glob("kernels/*.c"))
    assert sources
    for source in sources:
        source.write_text("#error This is only for reading.\n")
    subprocess.run([sys.executable, "-c", ELSEWHERE, path, "result"], cwd=tmp_path, check=True)
    expected = vars(model(tokens, 0.25))
    assert_same(safetensors.torch.load_file(tmp_path / "result"), expected)
    exported = sw.Exported.load(path, tune=0)
    assert (
        repr(exported) == "<Exported (tokens: int64[1,3]) -> (output.logits: float64[1,3,7], output.best: int64[1,3])>"
    )
    with launches() as launched:
        assert_same(exported(tokens, 0.25), expected)
    assert launched
    with pytest.raises(IndexError, match="index 7 is out of range"):
        exported(tokens + 1)


def test_a_model_without_data_is_exported_and_gets_its_weights_later(tmp_path):
    with torch.device("meta"):
        on_meta, shapes = Tied().double(), torch.empty(2, 3, dtype=torch.int64)
    lowered = sw.parallelize(lambda net, x: net(x).logits, cluster=cluster([1, 2]), backend="reference").lower(
        on_meta, shapes
    )
    with pytest.raises(sw.Error, match=r"on the meta device\. Export with weights=False"):
        lowered.export(tmp_path)
    lowered.export(tmp_path, weights=False)
    model, tokens = Tied().double(), torch.randint(7, (2, 3))
    torch.testing.assert_close(load(tmp_path, weights={"net": model.state_dict()})(tokens), model(tokens).logits)
    for weights, message in [
        (None, "exported without its weights"),
        (model.state_dict(), "net.embedding.weight is missing"),
        ({"net": Tied().state_dict()}, r"has to be float64\[7,4\], and not float32\[7,4\]"),
    ]:
        with pytest.raises(sw.Error, match=message):
            load(tmp_path, weights=weights)


class Averaging(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4, affine=False), nn.Dropout(0.25))
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        y = super().forward(x)
        self.average = 0.5 * self.average + y.detach().mean(0)
        return (y - self.average).sin().mean()


def train_step(model, optimizer, x):
    loss = model(x)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def test_a_training_step_goes_on_from_where_it_was_exported(tmp_path):
    model, x = Averaging().double(), reals(5, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    with pytest.raises(sw.Error, match="Call it once"):
        lower(train_step, model, optimizer, x).export(tmp_path)
    train_step(model, optimizer, x)
    lowered = lower(train_step, model, optimizer, x)
    train_step(model, optimizer, x)
    lowered.export(tmp_path)
    exported = load(tmp_path)
    for seed in range(3):
        exported.numbers["optimizer.param_groups.0.lr"] = optimizer.param_groups[0]["lr"] = 0.1 / (seed + 1)
        torch.manual_seed(seed)
        loss = exported(x)
        torch.manual_seed(seed)
        with our_generator():
            torch.testing.assert_close(loss, train_step(model, optimizer, x), rtol=1e-9, atol=1e-9)
    expected = state_of(model)
    assert_same({name: exported.weights[f"model.{name}"] for name in expected}, expected)
    assert exported.numbers["optimizer.state[model.0.weight].step"] == 5
    model.eval()
    with pytest.raises(sw.Error, match="changed since it was lowered"):
        lowered.export(tmp_path)


def mixed(x, power, mode, *more, offsets):
    torch._assert_async(x.sum() > -100, "too low")
    x.mul_(2)
    y = x * power if power > 0 and mode == "up" else x
    return [y + more[0] + offsets["a"], x], power + 1, {3: "text"}


def test_calls_are_checked_against_the_named_inputs(tmp_path):
    x, y = reals(3, 2), reals(2)
    lower(mixed, x, 2, "up", y, offsets={"a": y.clone()}).export(tmp_path)
    exported = load(tmp_path)
    assert list(exported.inputs) == ["x", "more.0", "offsets.a"]
    ours, theirs = x.t().contiguous().t(), x.clone()
    actual, expected = (f(z, 3, "up", y, offsets={"a": -2 * y}) for f, z in ((exported, ours), (mixed, theirs)))
    torch.testing.assert_close((actual[0], ours), (expected[0], theirs))
    assert actual[1:] == expected[1:]
    good = {"x": x, "more": [y], "offsets": {"a": y}}
    for change, message in [
        ({"x": x[1:]}, r"x has to be float64\[3,2\], and not float64\[2,2\]"),
        ({"x": x.clone().requires_grad_()}, "no derivative"),
        ({"offsets": {}}, "offsets.a is missing"),
        ({"z": y}, "no input z"),
        ({"mode": "down"}, "exported for mode='up'"),
        ({"power": 2.0}, "power has to be of type int"),
        ({"power": -1}, "with power=-1, the function takes another branch"),
    ]:
        with pytest.raises(sw.Error, match=message):
            exported(**good | change)
    with pytest.raises(RuntimeError, match="too low"):
        exported(**good | {"x": (low := x - 100)})
    torch.testing.assert_close(low, x - 100)


def test_complex_weights_and_use_inside_a_compiled_function(tmp_path):
    w, x = torch.randn(3, dtype=torch.complex128), reals(4)
    lower(lambda x: torch.fft.irfft(torch.fft.rfft(x) * w), x).export(tmp_path)
    exported = load(tmp_path)
    actual = sw.jit(lambda x: exported(x + 1) * 2, backend="reference")(x)
    torch.testing.assert_close(actual, torch.fft.irfft(torch.fft.rfft(x + 1) * w) * 2)


@torch.library.custom_op("export_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)
LAYER, X = nn.Linear(2, 2), torch.ones(2)
HALF, BATCH = X[:1], [X]


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (lambda x: twice(x), [X], r"test_export.py:\d+: export_test.twice.default is a custom op"),
        (lambda x: x * X, [X], "x is passed twice, or also closed over"),
        (lambda batch: batch[0] * BATCH[0], [BATCH], "batch is passed twice, or also closed over"),
        (lambda x, y: x + y, [X, X], "x is passed twice"),
        (lambda batch: batch.update(y=batch["x"] * 2), [{"x": X}], "sets batch.y"),
        (lambda x: (LAYER, x), [X], "output.0 is a Linear"),
        (lambda x: x + 1 if x.isfinite().all() else x, [X], "branches on a tensor's value"),
        (lambda x: X.add_(x) + HALF, [X.clone()], "share memory"),
    ],
)
def test_what_an_export_would_get_wrong_is_refused(tmp_path, function, args, message):
    with pytest.raises(sw.Error, match=message):
        lower(function, *args).export(tmp_path / "export")
    assert not list(tmp_path.iterdir())


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("exchanges", [True, False])
def test_an_export_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch, exchanges):
    if not exchanges:
        monkeypatch.setattr(files, "ctypes", mock.Mock(CDLL=lambda _: None))
    path, second = tmp_path / "deep" / "export", lower(lambda x: x + 1, X)
    lower(LAYER, X).export(path)
    before = contents(tmp_path)
    full = mock.patch.object(os, "fsync", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(sw.Error, match="No space left"):
        second.export(path)
    assert contents(tmp_path) == before
    second.export(path)
    assert {file.name for file in contents(tmp_path)} == {"export.json", "program.txt"}
    assert load(path)(X).tolist() == [2, 2]


@pytest.mark.parametrize("function", [LAYER, lambda x: x + 1], ids=["changed", "added"])
def test_weights_that_were_put_into_an_export_are_left_alone(tmp_path, function):
    lowered = lower(function, X)
    lowered.export(tmp_path)
    (tmp_path / "weights.safetensors").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(sw.Error, match="is not the one that was exported"):
        lowered.export(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["notes.txt", "weights.safetensors", "export.json", "kernels/mine.c"])
def test_other_folders_are_left_alone(tmp_path, file):
    lowered = lower(lambda x: x + 1, X)
    if file in ("notes.txt", "kernels/mine.c"):
        lowered.export(tmp_path)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("mine")
    before = contents(tmp_path)
    for target, message in ((tmp_path, "would be lost|neither empty nor an export"), (tmp_path / file, "is a file")):
        with pytest.raises(sw.Error, match=message):
            lowered.export(target)
    assert contents(tmp_path) == before

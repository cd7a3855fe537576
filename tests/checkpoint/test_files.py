"""In one process: what a checkpoint holds, what is refused, and what an interrupted save leaves."""

import collections
import copy
import errno
import itertools
import json
import math
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import shardwright as sw
from shardwright.checkpoint import chunks, saving
from shardwright.sharding.boxes import tiles
from tests.checkpoint.training import message_of, set_up, train, train_step, whole_state
from tests.oracle import assert_same, state_of


@pytest.fixture
def path(tmp_path):
    state = set_up()
    train(train_step, state, 2)
    sw.save(tmp_path / "c", **state, step=2)
    return tmp_path / "c"


def refusal(path, **changed):
    """The error, having checked that the load changed nothing."""
    state = set_up(seed=1)
    train(train_step, state, 1)

    def look():
        return whole_state(state) | {"epoch": state["scheduler"].last_epoch, "random": torch.get_rng_state()}

    before = look()
    message = message_of(lambda: sw.load(path, **state | changed))
    assert_same(look(), before, tolerance=0)
    return message


def one(path, pattern):
    (file,) = path.glob(pattern)
    return file


def rewrite(file, change):
    file.write_bytes(change(file.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: rewrite(one(path, "*.distcp"), lambda data: data[:-1]), "-0.distcp is truncated"),
        (lambda path: rewrite(one(path, "*.distcp"), lambda data: bytes(len(data))), "fail their checksum"),
        (lambda path: one(path, "*.distcp").unlink(), "-0.distcp is missing"),
        (lambda path: one(path, ".metadata").unlink(), ".metadata is missing"),
        (lambda path: rewrite(one(path, ".metadata"), lambda data: data[:100]), ".metadata is damaged"),
        (lambda path: one(path, "*.json").unlink(), ".json is missing"),
        (lambda path: rewrite(one(path, "*.json"), lambda data: data[:100]), ".json is truncated"),
        (lambda path: rewrite(one(path, "*.json"), lambda data: data.replace(b"0.025", b"0.125")), "has changed"),
        (lambda path: rewrite(one(path, "*.json"), lambda data: data.replace(b'n": 1', b'n": 2', 1)), "has version 2"),
        (shutil.rmtree, "There is nothing at"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(path, damage, words):
    damage(path)
    assert words in refusal(path)


def changed_model(change):
    model = set_up()["model"]
    change(model)
    return model


class Fussy:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        raise KeyError("count")


def test_a_checkpoint_that_does_not_match_is_refused_by_name(path):
    model = set_up()["model"]
    parameters = list(model.parameters())
    groups = [{"params": parameters[:1]}, {"params": parameters[1:]}]
    other_schedule = torch.optim.lr_scheduler.ExponentialLR(set_up()["optimizer"], 0.5)
    cases = {
        "it lacks model.more.weight, model.more.bias": {
            "model": changed_model(lambda m: m.add_module("more", nn.Linear(1, 1)))
        },
        "it also has model.unused.weight": {"model": changed_model(lambda m: delattr(m, "unused"))},
        "model.unused.weight is torch.float64[3, 2], but was saved as torch.float64[2, 2]": {
            "model": changed_model(lambda m: m.add_module("unused", nn.Linear(2, 3).double()))
        },
        "model.embedding.weight is torch.float32[5, 6]": {"model": changed_model(nn.Module.float)},
        "are one tensor, but were saved as two": {
            "model": changed_model(lambda m: setattr(m.body[1], "bias", m.body[1].weight))
        },
        "optimizer is of class SGD, but was saved from one of class AdamW": {"optimizer": torch.optim.SGD(parameters)},
        "optimizer has groups of [1, 8]": {"optimizer": torch.optim.AdamW(groups)},
        "parameter embedding.weight is [2], but was saved as [5, 6]": {
            "optimizer": torch.optim.AdamW(parameters[::-1])
        },
        "scheduler is of class ExponentialLR": {"scheduler": other_schedule},
        "step is of class Linear": {"step": nn.Linear(1, 1)},
        "it has no teacher, only model, optimizer": {"teacher": model},
    }
    for words, changed in cases.items():
        assert words in refusal(path, **changed)


def test_an_object_that_refuses_its_state_undoes_the_whole_load(tmp_path):
    state = set_up()
    train(train_step, state, 4)
    sw.save(tmp_path, **state, fussy=Fussy())
    assert "fussy refused its saved state" in refusal(tmp_path, fussy=Fussy())


class Creates:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code(path, tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    (path / ".metadata").write_bytes(pickle.dumps(Creates(mark)))
    assert ".metadata is damaged" in refusal(path)
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda _, file: save(Creates(mark), file))  # So the checksums are right.
    sw.save(tmp_path / "d", model=nn.Linear(2, 2))
    assert "something else in place of" in message_of(lambda: sw.load(tmp_path / "d", model=nn.Linear(2, 2)))
    assert not mark.exists()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_first", [False, True], ids=["replacing", "first"])
@pytest.mark.parametrize("fault", [Killed(), OSError(errno.ENOSPC, "No space left on device")], ids=["kill", "full"])
def test_a_save_that_stops_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path, monkeypatch, fault, is_first):
    def interrupted(call, countdown):
        def stop(*args, **kwargs):
            if next(countdown) == 0:
                raise fault
            return call(*args, **kwargs)

        return stop

    outcomes = set()
    for calls in range(12):
        path, countdown = tmp_path / str(calls) / "c", itertools.count(calls, -1)
        if not is_first:
            sw.save(path, weights=torch.full((3,), 1), step=1)
        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "rename", "unlink"):
                patch.setattr(os, name, interrupted(getattr(os, name), countdown))
            try:
                sw.save(path, weights=torch.full((3,), 2), step=2)
                allowed = {2}
            except sw.Error:
                allowed = {None if is_first else 1}
            except Killed:
                allowed = {None if is_first else 1, 2}
        found = sw.load(path) if path.exists() else {"step": None}
        assert found["step"] in allowed and (not path.exists() or found["weights"].tolist() == [found["step"]] * 3)
        outcomes.add(found["step"])
        sw.save(path, step=3)
        assert len(list(path.parent.rglob("*"))) == 4
    assert outcomes == {None if is_first else 1, 2}


@pytest.mark.filterwarnings("ignore:.*(single process|existing checkpoint)")
@pytest.mark.parametrize("was_ours", [False, True])
def test_a_stock_checkpoint_is_not_saved_over(tmp_path, was_ours):
    if was_ours:
        sw.save(tmp_path, step=1)
    dcp.save({"weights": torch.arange(3)}, checkpoint_id=tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert "would destroy it" in message_of(lambda: sw.save(tmp_path, step=2))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_damaged_checkpoint_of_ours_is_saved_over(path):
    next(path.glob("*.json")).unlink()
    sw.save(path, step=3)
    assert sw.load(path) == {"step": 3}


def test_a_folder_with_the_name_of_a_draft_is_not_cleared(tmp_path):
    notes = tmp_path / ".c.unfinished" / "notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    assert "holds notes.txt" in message_of(lambda: sw.save(tmp_path / "c", step=1))
    assert notes.read_text() == "mine"


def test_other_tensors_beside_a_checkpoint_do_not_hide_it(path):
    (path / "average.safetensors").touch()
    assert sw.load(path, model=set_up()["model"]) == {"step": 2}


def test_other_files_in_the_folder_stay(tmp_path):
    (tmp_path / "notes.json").write_text("mine")
    for step in range(2):
        sw.save(tmp_path, step=step)
    assert (tmp_path / "notes.json").read_text() == "mine" and sw.load(tmp_path) == {"step": 1}


@pytest.mark.parametrize("boxes", [[((0, 2),), ((3, 5),)], [((0, 3),), ((2, 4),)], [((0, 3),), ((4, 6),)], []])
def test_shards_with_a_gap_or_an_overlap_do_not_cover(boxes):
    assert not tiles((5,), boxes) and tiles((5,), [((2, 5),), ((0, 2),)])


def test_a_save_whose_shards_do_not_add_up_is_not_committed(path, monkeypatch):
    monkeypatch.setattr(saving, "whole", lambda shape: tuple((0, size - 1) for size in shape))
    assert "each element of table" in message_of(lambda: sw.save(path, table=torch.zeros(5)))
    assert sw.load(path) == {"step": 2} and len(list(path.iterdir())) == 3


def test_values_come_back_as_they_were(tmp_path):
    values = {
        "position": {"epoch": 3, "files": ["a", "é\ud800"], "best": math.inf, "none": None, "big": 10**30},
        "path": {1: (2, [3.5]), "$tuple": {"a", "b"}, (1, 2): b"\0\xff", "a.b": Path("x"), "a": {"b": torch.bfloat16}},
        "counts": collections.Counter("aab"),
        "empty": {},
    }
    arrays = {"a.b": np.arange(6, dtype=">u4")[::-2], "a": {"b": torch.tensor([1j]).conj()}, "c": np.float32(0.5)}
    sw.save(tmp_path, **values, arrays=arrays)
    position = {"stale": 1}
    loaded = sw.load(tmp_path, position=position)
    arrays = loaded.pop("arrays")
    assert loaded == values and type(loaded["counts"]) is collections.Counter and position == values["position"]
    assert isinstance(arrays["a.b"], np.ndarray) and arrays["a.b"].tolist() == [5, 3, 1]
    assert arrays["a"]["b"].tolist() == [-1j] and arrays["c"] == 0.5


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda path: sw.save(path), "nothing to save"),
        (lambda path: sw.save(nn.Linear(1, 1)), "first argument is the path"),
        (lambda path: sw.save("s3://bucket/c", step=1), "is a URL"),
        (lambda path: sw.save(one(path, "*.json"), step=1), "is a file"),
        (lambda path: sw.save(path, models=[nn.Linear(1, 1)]), "keyword of its own"),
        (lambda path: sw.save(path, config={"act": abs}), "config.act is of class builtin_function"),
        (lambda path: sw.save(path, model=nn.Linear(1, 1, device="meta")), "model.weight is on the meta device"),
        (lambda path: sw.save(path, table=torch.eye(2).to_sparse()), "table is not a dense tensor"),
        (lambda path: sw.load(path.parent), "Name one of the checkpoints in it: c."),
        (lambda path: sw.state_dict(set_up()["optimizer"]), "takes a module"),
    ],
)
def test_a_bad_call_is_explained(path, call, words):
    assert words in message_of(lambda: call(path))
    assert sw.load(path) == {"step": 2}


def test_generators_go_on_where_they_were(tmp_path):
    def generators(seed):
        return {"a": random.Random(seed), "b": np.random.default_rng(seed), "c": np.random.RandomState(seed)}

    first, second = generators(0), generators(1)
    sw.save(tmp_path, **first)
    sw.load(tmp_path, **second)
    assert [each.random() for each in second.values()] == [each.random() for each in first.values()]


def test_taking_only_the_weights_keeps_the_callers_seed(path):
    model = set_up(seed=1)["model"]
    before = torch.get_rng_state()
    sw.load(path, model=model)
    assert torch.equal(torch.get_rng_state(), before) and model.body[1].num_batches_tracked == 2


SCHEDULES = torch.optim.lr_scheduler
RECIPES = {
    "SGD": lambda o: SCHEDULES.OneCycleLR(o, 0.1, total_steps=9),
    "NAdam": lambda o: SCHEDULES.SequentialLR(o, [SCHEDULES.LinearLR(o), SCHEDULES.CosineAnnealingLR(o, 5)], [1]),
    "Adagrad": lambda o: SCHEDULES.LambdaLR(o, lambda step: 0.9**step),
    "ASGD": lambda o: SCHEDULES.CosineAnnealingWarmRestarts(o, 3),
    "Adafactor": lambda o: SCHEDULES.PolynomialLR(o),
    "Rprop": lambda o: SCHEDULES.StepLR(o, 1),
}


@pytest.mark.parametrize("name", RECIPES)
def test_optimizers_and_schedules_resume_exactly_even_with_their_parameters_in_another_order(tmp_path, name):
    def start(seed, device, order):
        state = set_up(seed, device)
        state["optimizer"] = getattr(torch.optim, name)(list(state["model"].parameters())[::order], lr=0.01)
        return state | {"scheduler": RECIPES[name](state["optimizer"])}

    unbroken = start(0, "cpu", 1)
    train(train_step, unbroken, 2)
    sw.save(tmp_path, **unbroken)
    train(train_step, unbroken, 2)
    resumed = start(1, "meta", -1)
    sw.load(tmp_path, **resumed)
    train(train_step, resumed, 2)
    assert_same(whole_state(resumed), whole_state(unbroken), tolerance=0)


class Counting(nn.Conv2d):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_extra_state_layouts_hooks_and_loose_parameters_survive(tmp_path, monkeypatch):
    def start(device):
        with torch.device(device):
            model, gain = Counting(3, 4, 2).to(memory_format=torch.channels_last), nn.Parameter(torch.rand(()))
        return {"model": model, "gain": gain, "optimizer": torch.optim.Adam([*model.parameters(), gain])}

    old, new, seen = start("cpu"), start("meta"), []
    (old["model"](torch.randn(1, 3, 2, 2)).sum() * old["gain"]).backward()
    old["optimizer"].step()
    old["model"].count = 7
    monkeypatch.setattr(chunks, "SLAB_BYTES", 20)
    sw.save(tmp_path, **old)
    new["gain"].register_hook(seen.append)
    sw.load(tmp_path, **new)
    assert_same(state_of(new["model"], new["optimizer"]), state_of(old["model"], old["optimizer"]), tolerance=0)
    weight = new["model"].weight
    assert weight.stride() == new["optimizer"].state[weight]["exp_avg"].stride() == old["model"].weight.stride()
    assert new["model"].count == 7 and new["gain"] == old["gain"] and new["gain"].grad == old["gain"].grad
    (new["gain"] * 3).backward()
    assert seen == [3]


def test_state_dict_is_a_copy_that_keeps_ties():
    model = set_up()["model"]
    expected, copied = copy.deepcopy(model.state_dict()), sw.state_dict(model)
    model.embedding.weight.detach().zero_()
    assert_same(copied, expected, tolerance=0)
    assert copied["head.weight"] is copied["embedding.weight"]


def test_version_1_still_loads():
    """Two ranks wrote it: weights 0 to 5, one step with momentum on a gradient of ones, and a second backward."""
    folder, model = Path(__file__).with_name("version-1"), nn.Linear(2, 3, bias=False, device="meta")
    optimizer = torch.optim.SGD(model.parameters())
    assert sw.load(folder, model=model, optimizer=optimizer) == {"position": {"epoch": 1, "rows": (4, math.inf)}}
    assert model.weight.tolist() == [[-0.5, 0.5], [1.5, 2.5], [3.5, 4.5]] and model.weight.grad.tolist() == [[1, 1]] * 3
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 1]] * 3
    assert optimizer.param_groups[0]["momentum"] == 0.9 and torch.initial_seed() == 7
    assert json.loads(one(folder, "*.json").read_text())["ranks"] == 2

"""All ranks read the same bytes, from start to end, or the load is an error."""

import os
import shutil
from unittest import mock

import pytest
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import shardwright as sw
from shardwright.checkpoint import loading
from shardwright.checkpoint.load_plan import TensorLoad
from tests.checkpoint.training import message_of


def load_own_copy(folders):
    model = nn.Linear(20, 20, device="meta")
    with mock.patch.object(loading, "BLOCK_BYTES", 500):
        try:
            sw.load(folders[dist.get_rank()], model=model)
        except sw.Error as error:
            assert model.weight.is_meta
            return str(error)
    return "loaded"


def test_ranks_with_copies_of_their_own_have_to_find_the_same_bytes(ranks, tmp_path):
    first = tmp_path / "first"
    first.mkdir()
    save_file(nn.Linear(20, 20).state_dict(), first / "model.safetensors")
    (first / "config.json").write_text('{"revision": 1}')
    other = shutil.copytree(first, tmp_path / "other")
    folders = [first, other, other]
    assert ranks(3).run(load_own_copy, folders) == ["loaded"] * 3
    weights = (first / "model.safetensors").read_bytes()
    edits = [
        ("model.safetensors", weights[:at] + bytes([weights[at] ^ 1]) + weights[at + 1 :]) for at in (400, 900, 1800)
    ]
    for name, data in [*edits, ("config.json", b'{"revision": 2}'), ("config.json", b'{"revision": 10}')]:
        (other / name).write_bytes(data)
        assert all(f"finds another {name} on rank" in message for message in ranks(3).run(load_own_copy, folders))
        shutil.copy(first / name, other)


def test_a_file_that_is_replaced_during_the_load_is_an_error(tmp_path, monkeypatch):
    def replace_and_run(load, run=TensorLoad.run):
        save_file(nn.Linear(2, 2).state_dict(), tmp_path / "next")
        (tmp_path / "next").replace(file)
        os.utime(file, (0, 0))
        run(load)

    save_file(nn.Linear(2, 2).state_dict(), file := tmp_path / "model.safetensors")
    monkeypatch.setattr(TensorLoad, "run", replace_and_run)
    assert "changed while it was being read" in message_of(lambda: sw.load(tmp_path, model=nn.Linear(2, 2)))


def test_a_group_of_none_is_the_default_group(tmp_path):
    saved, loaded = nn.Linear(2, 2), nn.Linear(2, 2)
    sw.save(tmp_path, model=saved, group="a plain value")
    assert sw.load(tmp_path, model=loaded, group=None) == {"group": "a plain value"}
    sw.save(tmp_path, model=saved)
    assert sw.load(tmp_path, model=loaded, group=None) == {}
    assert loaded.weight.equal(saved.weight)


def test_a_rank_outside_the_group_does_not_fall_back_on_the_default_group(tmp_path):
    for call in (sw.save, sw.load):
        with pytest.raises(sw.Error, match="a process group that this rank is a member of"):
            call(tmp_path, model=nn.Linear(2, 2), group=dist.GroupMember.NON_GROUP_MEMBER)

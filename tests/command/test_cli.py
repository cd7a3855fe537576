"""The command as a whole: help, mistakes in flags, `cache` and `profile`."""

import subprocess
import sys

import pytest
import torch

import shardwright as sw
from shardwright import cache
from shardwright.command import main


def test_help_lists_the_subcommands_without_loading_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "shardwright", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"    {name} " in result.stdout for name in ("plan", "profile", "solve", "cache"))
    assert "shardwright.command.cli" in result.stderr
    assert " torch" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["plan", "--batch", "0"], "'0' is not a whole number"),
        (["plan", "--mesh", "4by8"], "'4by8' is not a shape"),
        (["solve", "a.json", "--time-limit", "nan"], "'nan' is not a positive number"),
        (["cache", "--cl"], "unrecognized arguments"),
    ],
)
def test_mistaken_flags_end_with_status_2(capsys, arguments, message):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    assert ending.value.code == 2
    assert message in capsys.readouterr().err


def test_ctrl_c_ends_with_one_line(capsys, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(cache, "usage", interrupt)
    assert main(["cache"]) == 130
    assert capsys.readouterr().err == "shardwright cache: interrupted\n"


def test_the_cache_is_shown_and_cleared(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path))
    cache.store("plans", "key", bytes(960))
    (tmp_path / "notes.txt").write_text("not the cache's")
    assert [main(["cache"]), main(["cache", "--clear"]), main(["cache"])] == [0, 0, 0]
    shown = [str(tmp_path), "  plans: 1 (1 KiB)", f"Cleared 1 KiB from {tmp_path}", str(tmp_path), "  empty"]
    assert capsys.readouterr().out.splitlines() == shown
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def profile(folder):
    return main(["profile", str(folder / f"{torch.distributed.get_rank()}.toml"), "--device", "cpu"])


def test_profile_has_rank_0_write_the_cluster_file(ranks, tmp_path):
    assert ranks(2).run(profile, tmp_path) == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["0.toml"]
    assert len(sw.Cluster.load(tmp_path / "0.toml")) == 2


def test_profile_refuses_a_gpu_that_is_not_there(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["profile", str(tmp_path / "cluster.toml"), "--device", "cuda"]) == 1
    assert "no GPU" in capsys.readouterr().err

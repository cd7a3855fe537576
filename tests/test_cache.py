"""The disk cache: damage, concurrent writers, unwritable folders and eviction."""

import errno
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardwright import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_digest_tells_parts_apart():
    assert cache.digest("ab", "c") == cache.digest("ab", b"c")
    assert len({cache.digest(*parts) for parts in [("ab", "c"), ("a", "bc"), ("abc",), ("abc", ""), (), ("",)]}) == 6


@pytest.mark.parametrize("data", [b"", b"\0\xff\n" * 1000], ids=["empty", "binary"])
def test_an_entry_is_found_under_its_own_kind_and_key(data):
    assert cache.load("plan", "key") is None
    cache.store("plan", "key", b"replaced")
    cache.store("plan", "key", data)
    assert cache.load("plan", "key") == data
    assert cache.load("plan", "other") is None
    assert cache.load("kernel", "key") is None


def test_the_folder_is_read_at_each_use(folder, monkeypatch):
    cache.store("plan", "key", b"data")
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(folder / "other"))
    assert cache.load("plan", "key") is None
    monkeypatch.setenv("SHARDWRIGHT_CACHE", "")
    assert "shardwright" in cache.folder().parts


def test_names_cannot_leave_the_folder(folder):
    cache.store("plan", "../key", b"data")
    assert list(folder.parent.iterdir()) == [folder]
    with pytest.raises(ValueError, match="kind"):
        cache.store("../plan", "key", b"data")


@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: old[:10], lambda old: old[:-1], lambda old: old[:-1] + b"?", lambda old: old + b"\0"],
    ids=["emptied", "cut in the checksum", "cut in the data", "changed", "extended"],
)
def test_a_damaged_entry_is_a_miss_until_it_is_stored_again(folder, damage):
    cache.store("plan", "key", b"data")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load("plan", "key") is None
    cache.store("plan", "key", b"data")
    assert cache.load("plan", "key") == b"data"


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.store("a", "key", b"first")
    cache.store("b", "key", b"second")
    first, second = sorted(folder.iterdir())
    first.replace(second)
    assert cache.load("b", "key") is None


def test_readers_see_whole_entries_while_writers_race(folder):
    versions = [bytes([number]) * 200_000 for number in range(4)]

    def write_and_read(data):
        cache.store("plan", "key", data)
        return cache.load("plan", "key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, versions * 20)) <= set(versions)
    assert len(list(folder.iterdir())) == 1


def test_an_unwritable_folder_warns_once(folder):
    folder.write_text("a file in the way, which stops root too")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cache.store("plan", "first", b"data")
        cache.store("plan", "second", b"data")
    assert ["SHARDWRIGHT_CACHE" in str(warning.message) for warning in caught] == [True]
    assert cache.load("plan", "first") is None
    assert cache.usage() == {}


def test_a_full_disk_keeps_the_old_entry_and_leaves_no_litter(folder, monkeypatch):
    def write_until_full(path, content):
        path.write_text("the start")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cache.store("plan", "key", b"old")
    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.warns(UserWarning, match=os.strerror(errno.ENOSPC)):
        cache.store("plan", "key", b"new")
    assert cache.load("plan", "key") == b"old"
    assert len(list(folder.iterdir())) == 1


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 3500)
    for kind in "abc":
        cache.store(kind, "key", bytes(1000))
    for seconds, path in enumerate(sorted(folder.iterdir())):
        os.utime(path, (seconds, seconds))
    cache.load("a", "key")
    cache.store("d", "key", bytes(1000))
    assert list(cache.usage()) == ["a", "c", "d"]


def test_many_small_entries_stay_within_the_limit(monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 16_000)
    for number in range(300):
        cache.store("kernel", str(number), bytes(64))
    assert 15_000 < cache.usage()["kernel"].size <= 17_000


def test_only_entries_are_counted_and_deleted(folder, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 3500)
    strangers = {folder / "model.bin", folder / "notes.shardwright", folder / cache.digest("another program's")}
    folder.mkdir()
    for path in strangers:
        path.write_bytes(bytes(5000))
        os.utime(path, (0, 0))
    for kind, key in [("kernel", "a"), ("kernel", "b"), ("plan", "a")]:
        cache.store(kind, key, bytes(1000))
    assert cache.usage() == {
        "kernel": cache.CacheUsage(entries=2, size=2128),
        "plan": cache.CacheUsage(entries=1, size=1064),
    }
    cache.clear()
    assert set(folder.iterdir()) == strangers

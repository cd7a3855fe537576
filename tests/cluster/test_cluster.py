"""Cluster files: what they mean, what is refused, and that saving loses nothing."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from shardwright.cluster import Cluster, Device, Link
from shardwright.cluster.file import LARGEST_FILE
from shardwright.errors import Error

MIXED = Path(__file__).with_name("mixed.toml")
DETAILED = {
    "hosts": [
        {
            "name": ['a "fast" one', "sl\xf6w\xa0\u200d\\"],
            "devices": 2,
            "flops": [{"float32": "19.5 TFLOP/s", "bfloat16": "312 TFLOP/s"}, "0.123456789012345678 TFLOP/s"],
            "memory": ["12345678901 B", "16 GB"],
            "memory_bandwidth": "1.1 TiB/s",
            "link": {"bandwidth": {"broadcast": "7 Gbps", "all_gather": "3 GB/s"}, "latency": "0.1 ms"},
        }
    ]
}


def test_ranks_are_numbered_in_file_order():
    cluster = Cluster.load(MIXED)
    assert len(cluster) == 24
    assert [device.host for device in cluster.devices] == [0] * 8 + [1] * 8 + [2] * 8
    assert cluster.devices[15] == Device("new", 1, 312e12, 80 * 2**30, 2e12)
    assert cluster.devices[16] == Device("old", 2, 125e12, 32 * 2**30, 900e9)


def test_it_prints_one_line_for_equal_ranks():
    assert str(Cluster.load(MIXED)).splitlines() == [
        "24 devices on 3 hosts",
        "  ranks 0-15 (new): 312 TFLOP/s; 80 GiB at 2 TB/s; link 300 GB/s, latency 5 us",
        "  ranks 16-23 (old): 125 TFLOP/s; 32 GiB at 900 GB/s",
        "  network: 12.5 GB/s, latency 20 us",
    ]


@pytest.mark.parametrize("cluster", [Cluster.load(MIXED), Cluster.from_dict(DETAILED)], ids=["mixed", "detailed"])
def test_every_copy_is_equal(cluster, tmp_path):
    cluster.save(tmp_path / "saved.toml")
    through_json = Cluster.from_dict(json.loads(json.dumps(cluster.to_dict(), sort_keys=True)))
    assert {Cluster.load(tmp_path / "saved.toml"), through_json, pickle.loads(pickle.dumps(cluster))} == {cluster}
    assert [path.name for path in tmp_path.iterdir()] == ["saved.toml"]


def test_a_file_of_version_1_still_opens():
    cluster = Cluster.load(MIXED.with_name("version-1.toml"))
    fast, slow = Cluster.from_dict(DETAILED).devices
    assert cluster.devices[:16] == Cluster.load(MIXED).devices[:16]
    assert cluster.devices[16:] == (replace(fast, host=2, calibration=(("matmul", (0.9, 1.3)),)), replace(slow, host=2))
    assert cluster.to_dict()["hosts"][1]["link"] == Cluster.from_dict(DETAILED).to_dict()["hosts"][0]["link"]
    assert cluster.to_dict()["network"] == {"bandwidth": "12.5 GB/s", "latency": "20 us", "overlap": 0.5}


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_byte_order_marks_and_line_endings(encoding, newline, tmp_path):
    path = tmp_path / "windows.toml"
    path.write_text("\ufeff" + MIXED.read_text().replace(" GiB", "\xa0GiB"), encoding, newline=newline)
    assert Cluster.load(path) == Cluster.load(MIXED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2\nracks = 4", "version: this is format 2.*upgrade"),
        ("version = 1", "colour = 1", "colour: unknown key; expected one of version, hosts, network"),
        ('memory = "32 GiB"', 'memroy = "32 GiB"', r"hosts\[1\].memroy: unknown key; did you mean memory\?"),
        ('memory = "32 GiB"', "", r"hosts\[1\].memory: missing"),
        ('"32 GiB"', "32", r"hosts\[1\].memory: 32 has no unit"),
        ('"32 GiB"', "32 GiB", "is not valid TOML.*line 16"),
        ('"32 GiB"', '["32 GiB", "16 GiB"]', r"hosts\[1\].memory: lists 2 values, but the host has devices = 8"),
        ('"125 TFLOP/s"', '{ fp16 = "1 TFLOPS" }', r"hosts\[1\].flops.fp16: unknown key"),
        ('"5 us"', '"0 us"', r"hosts\[0\].link.latency: '0 us' must be positive"),
        ('"100 Gbit/s"', '"100 gb/s"', "network.bandwidth: .*ambiguous"),
        ('"20 us"', '"20 us"\noverlap = "90%"', "network.overlap: must be a number from 0 to 1"),
        ("count = 2", "calibration = { matmul = { compute = 1 } }", r"hosts\[0\].calibration.matmul.traffic: missing"),
        ("count = 2", "count = 0", r"hosts\[0\].count: must be a positive whole number"),
        ("count = 2", "count = 2_049", r"hosts\[0\]: .*limit of 16,384 devices"),
        ('"old"', r'"a\nb"', r"hosts\[1\].name: must be printable text"),
        ('"32 GiB"', "true", r"hosts\[1\].memory: must be a number and a unit, in quotes; got True"),
        ("count = 2", "calibration = 2", r"hosts\[0\].calibration: must be a table with the keys convolution, matmul"),
        ('"20 us"', '"20 us"\noverlap = nan', "network.overlap: must be a number from 0 to 1"),
        ("count = 2", "count\xa0= 2", "is not valid TOML.*line 5.*Use plain spaces"),
        ('"old"', "7", r"hosts\[1\].name: must be printable text"),
        ('[network]\nbandwidth = "100 Gbit/s"\nlatency = "20 us"', "", r"hosts\[1\].link: missing"),
        pytest.param("version = 1", "version = " + "[" * 5000, "is nested too deeply", id="nested"),
        pytest.param("version = 1", "a." * 20_000 + "a = 1", "has a key or a number that is too long", id="dotted"),
        pytest.param("version = 1", "[" + "'#' . " * 20_000 + "a]", "has a key or a number", id="quoted"),
        pytest.param("version = 1", "version = 0x" + "f" * 5000, "has a key or a number", id="number"),
        pytest.param("version = 1", "[a.b.c.d]\n" * 70_000, "has more tables and lists", id="tables"),
        pytest.param("version = 1", "#" * LARGEST_FILE, "is over the limit of 16 MiB", id="large"),
    ],
)
def test_errors_name_the_file_and_the_key(old, new, message, tmp_path):
    path = tmp_path / "wrong.toml"
    path.write_text(MIXED.read_text().replace(old, new))
    with pytest.raises(Error, match=f"wrong.toml: {message}"):
        Cluster.load(path)


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_names_and_comments_are_no_keys(tmp_path, quote):
    name, path = "rack.1.row.2.hall.3.site.4.example#", tmp_path / "dots.toml"
    path.write_text("# it's" + "." * 2000 + "\n" + MIXED.read_text().replace('"old"', quote + name + quote))
    assert Cluster.load(path).devices[-1].name == name


def test_several_hosts_need_a_network():
    with pytest.raises(Error, match=r"^network: missing"):
        Cluster.from_dict({"hosts": DETAILED["hosts"] * 2})


def test_paths_that_do_not_work(tmp_path):
    with pytest.raises(Error, match=r"absent\.toml: cannot read"):
        Cluster.load(tmp_path / "absent.toml")
    with pytest.raises(Error, match=r"saved\.toml: cannot write"):
        Cluster.load(MIXED).save(tmp_path / "absent" / "saved.toml")


@pytest.mark.parametrize("text", ['[project]\nname = "mine"', 'hosts = ["first", "second"]', "import torch"])
def test_a_save_replaces_a_cluster_file_and_no_other(tmp_path, text):
    path = tmp_path / "saved.toml"
    path.touch()
    for cluster in (Cluster.load(MIXED), Cluster.from_dict(DETAILED)):
        cluster.save(path)
        assert Cluster.load(path) == cluster
    path.write_text(text)
    with pytest.raises(Error, match="is not a cluster file, so it would be lost"):
        cluster.save(path)
    assert path.read_text() == text


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "saved.toml"
    Cluster.load(MIXED).save(path)
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(Error, match="No space left"):
        Cluster.from_dict(DETAILED).save(path)
    assert Cluster.load(path) == Cluster.load(MIXED)
    assert list(tmp_path.iterdir()) == [path]


def test_tables_fall_back_as_documented():
    device = Device("gpu", 0, (("float32", 20.0), ("bfloat16", 300.0)), 1, 1.0)
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32]
    assert [device.rate(dtype) for dtype in dtypes] == [300, 300, 20, 10, 20]
    link = Link((("all_gather", 3.0), ("broadcast", 2.0)), 1.0)
    assert [link.rate(name) for name in ("all_gather", "broadcast", "all_to_all")] == [3, 2, 2]

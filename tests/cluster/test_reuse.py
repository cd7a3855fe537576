"""An earlier measurement is reused while the ranks stay as they were, and never hides a change."""

import contextlib
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardwright.cluster import Cluster, measure, reuse
from shardwright.cluster.group import HOST, WORLD
from shardwright.cluster.probes import LinkProbe, float32_rate

GIB = 1 << 30
NETWORK = {"bandwidth": "1 GB/s", "latency": "100 us"}


@contextlib.contextmanager
def machine(folder, speeds=(3e10, 1e10), free=(GIB, GIB), exchange=(1e-3, 1e-2), host="here", days=0, variables=()):
    """Every probe reads these figures. Yields the stand-in for a full measurement."""
    hosts = [
        {"flops": f"{speed / 1e9} GFLOP/s", "memory": f"{size >> 20} MiB", "memory_bandwidth": "10 GB/s"}
        for speed, size in zip(speeds, free, strict=True)
    ]
    cluster, rank = Cluster.from_dict({"hosts": hosts, "network": NETWORK}), dist.get_rank()
    with (
        mock.patch.dict(os.environ, variables, SHARDWRIGHT_CACHE=str(folder)),
        mock.patch.object(reuse, "float32_rate", return_value=speeds[rank]),
        mock.patch.object(reuse, "time", mock.Mock(time=lambda: time.time() + days * 24 * 3600)),
        mock.patch.object(LinkProbe, "neighbour_seconds", return_value=[exchange] * 2),
        mock.patch.object(measure, "memory_pools", return_value={str(rank): free[rank]}),
        mock.patch("socket.gethostname", return_value=host if rank else "first"),
        mock.patch.object(Cluster, "measure", return_value=cluster) as measuring,
    ):
        yield measuring


def run_on(folder, figures):
    """The cluster, and whether it took a full measurement. Only rank 0's cache counts, so each has its own."""
    with machine(folder / str(dist.get_rank()), **figures) as measuring:
        return reuse.current_cluster(HOST, WORLD), measuring.called


def runs(ranks, folder, *machines):
    found = [ranks(2).run(run_on, folder, figures) for figures in machines]
    assert all(first == second for first, second in found)
    return [first for first, _ in found]


def test_noise_gives_the_same_cluster_without_measuring(ranks, tmp_path):
    noisy = {"speeds": (2.9e10, 1.02e10), "free": (int(0.97 * GIB), int(1.03 * GIB)), "exchange": (2e-3, 1.2e-2)}
    (first, measured), second = runs(ranks, tmp_path, {}, noisy)
    assert measured
    assert second == (first, False)


@pytest.mark.parametrize(
    "change",
    [
        {"speeds": (3e10, 0.85e10)},
        {"speeds": (1e10, 3e10)},
        {"speeds": (6e10, 2e10)},
        {"exchange": (1e-3, 2e-2)},
        {"exchange": (1e-3, 0.5e-2)},
        {"exchange": (5e-3, 1e-2)},
        {"host": "elsewhere"},
        {"variables": {"GLOO_SOCKET_IFNAME": "another"}},
        {"days": 8},
    ],
    ids=str,
)
def test_a_change_is_measured_and_then_remembered(ranks, tmp_path, change):
    _, (changed, measured), again = runs(ranks, tmp_path, {}, change, change)
    assert measured
    assert again == (changed, False)


@pytest.mark.parametrize("free", [int(0.94 * GIB), GIB // 4, 2 * GIB])
def test_memory_follows_what_is_free_now_without_measuring(ranks, tmp_path, free):
    _, (cluster, measured), again = runs(ranks, tmp_path, {}, {"free": (GIB, free)}, {"free": (GIB, free)})
    assert not measured
    assert 0.9 * free <= cluster.devices[1].memory <= free
    assert again == (cluster, False)


def after_a_disturbed_reading(folder):
    first, _ = run_on(folder, {})
    readings = [(3e10, 3e10), (0.88e10, 1.02e10)][dist.get_rank()]
    with machine(folder / str(dist.get_rank())) as measuring:
        reuse.float32_rate.side_effect = readings
        return reuse.current_cluster(HOST, WORLD) == first, measuring.called


def test_one_disturbed_reading_is_outvoted(ranks, tmp_path):
    assert ranks(2).run(after_a_disturbed_reading, tmp_path) == [(True, False)] * 2


def spot_check():
    before = torch.get_rng_state()
    assert float32_rate(HOST, WORLD) > 0
    assert torch.equal(torch.get_rng_state(), before)
    return LinkProbe(WORLD, HOST).neighbour_seconds()


@pytest.mark.parametrize("size", [2, 3])
def test_all_ranks_get_the_same_spot_check(ranks, size):
    first, *others = ranks(size).run(spot_check)
    assert others == [first] * (size - 1)
    assert [min(seconds) > 0 for seconds in first] == [True] * size

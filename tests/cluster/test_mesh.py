"""Mesh shapes, device orders and effective links."""

import math
import pickle

import pytest
import torch

from shardwright.cluster import Cluster, candidate_meshes, flat_mesh, mesh_of
from shardwright.errors import Error


def cluster_of(*hosts, link="100 GB/s"):
    """Each host is a list of its devices' speeds."""
    common = {"memory": "8 GiB", "memory_bandwidth": "1 TB/s", "link": {"bandwidth": link, "latency": "1 us"}}
    tables = [{"devices": len(host), "flops": [f"{speed} FLOP/s" for speed in host], **common} for host in hosts]
    return Cluster.from_dict({"hosts": tables, "network": {"bandwidth": "8 GB/s", "latency": "20 us"}})


def axes_where_speed_varies(cluster, mesh):
    def varies(rank, axis):
        return len({cluster.devices[peer].rate(torch.float32) for peer in mesh.group(rank, axis)}) > 1

    return [axis for axis in range(len(mesh.shape)) if any(varies(rank, axis) for rank in mesh.ranks)]


def test_coordinates_and_groups_follow_the_device_order():
    mesh = mesh_of(cluster_of([1, 1, 1], [2, 2, 2]), (2, 3))
    assert mesh.ranks == (3, 4, 5, 0, 1, 2)
    assert [mesh.coordinates(rank) for rank in (3, 5, 1)] == [(0, 0), (0, 2), (1, 1)]
    assert (mesh.group(1, 0), mesh.group(1, 1)) == ((4, 1), (0, 1, 2))
    assert {pickle.loads(pickle.dumps(mesh))} == {mesh}


def test_a_hosts_devices_share_its_network_connection():
    cluster = cluster_of([1] * 4, [1] * 4)
    across, within = mesh_of(cluster, (2, 4)).links
    assert (across.rate("all_gather"), across.latency) == (8e9 / 4, 20e-6)
    assert (within.rate("all_gather"), within.latency) == (100e9, 1e-6)
    # On one axis, each of a host's four devices has four of its seven peers on the other host.
    assert flat_mesh(cluster).links[0].rate("all_to_all") == pytest.approx(8e9 / (4 * 4 / 7))
    assert flat_mesh(cluster).links[0].rate("all_gather") == 8e9, "a ring leaves each host once"


def test_the_slowest_hop_is_found_for_each_collective():
    (link,) = flat_mesh(cluster_of([1, 1], [1], link={"all_gather": "100 GB/s", "broadcast": "1 GB/s"})).links
    assert (link.rate("all_gather"), link.rate("broadcast")) == (8e9, 1e9)


@pytest.mark.parametrize(
    ("hosts", "shapes"),
    [
        ([[1]], [(1,)]),
        ([[5, 3, 2]], [(3,)]),
        ([[1] * 8], [(8,), (2, 4)]),
        ([[3, 1, 3, 1, 2, 2]], [(6,), (3, 2)]),
        ([[1], [2], [1], [2]], [(4,), (2, 2)]),
        ([[1, 3], [3, 1]], [(4,), (2, 2)]),
        ([[1, 2, 1, 2], [2, 2, 1, 1]], [(8,), (2, 4), (2, 2, 2)]),
        ([[1] * 2, [2] * 4], [(6,), (3, 2)]),
        ([[1] * 3, [2] * 2], [(5,)]),
        ([[2] * 8, [1] * 8] * 4, [(64,), (8, 8), (8, 2, 4), (2, 4, 8)]),
    ],
)
def test_candidates_are_few_and_keep_equal_devices_together(hosts, shapes):
    cluster = cluster_of(*hosts)
    meshes = candidate_meshes(cluster)
    assert [mesh.shape for mesh in meshes] == shapes
    assert meshes[0].ranks == tuple(range(len(cluster)))
    for mesh in meshes:
        assert sorted(mesh.ranks) == list(range(math.prod(mesh.shape)))
        assert len(axes_where_speed_varies(cluster, mesh)) <= 1
        rates = [link.rate("all_reduce") for link in mesh.links]
        assert rates == sorted(rates)


def test_a_host_link_slower_than_the_network_goes_on_the_outer_axis():
    mesh = candidate_meshes(cluster_of([1, 1], [1, 1], [1, 1], link="1 GB/s"))[1]
    assert (mesh.shape, mesh.group(0, 0)) == ((2, 3), (0, 1))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 3), "has 6 devices, but the cluster has 4"),
        ((1, 1, 2, 2), "1 to 3 axes"),
        ((-2, -2), "positive"),
        (4, "tuple"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(shape, message):
    with pytest.raises(Error, match=message):
        mesh_of(cluster_of([1] * 4), shape)

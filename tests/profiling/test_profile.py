"""The profile of a schedule's actions."""

import torch

import shardwright as sw


def test_a_profile_counts_work_and_traffic_and_changes_nothing():
    def update(x, w):
        x.copy_((x @ w) * x)

    x = torch.randn(32, 16)
    before = x.clone()
    profile = sw.jit(update).lower(x, torch.randn(16, 16)).profile()
    assert [(timing.name, timing.flops, timing.bytes) for timing in profile] == [
        ("call matmul", 2 * 32 * 16 * 16, 4 * (512 + 256 + 512)),
        ("kernel 0", 512, 4 * 3 * 512),
    ]
    assert "GFLOP/s" in str(profile)
    assert torch.equal(x, before)

"""A shared loader gives every rank the plain loader's batches, of which each rank reads only a share."""

import multiprocessing
import random
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, TensorDataset, get_worker_info

import shardwright as sw
from shardwright.integrations import loading
from shardwright.integrations.batches import with_global_batches
from tests.integrations.rig import Points, assert_alike


def masking(samples):
    rows = torch.stack([row for row, _ in samples])
    return rows * (torch.rand(rows.shape) < 0.8)


def two_epochs(share=sw.share_loading):
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    loader = share(DataLoader(points := Points(13), batch_size=6, shuffle=True, collate_fn=masking))
    return [len(loader), *loader, *loader, torch.rand(1)], points.asked


def test_the_batches_are_those_of_one_process(ranks):
    expected, _ = two_epochs(lambda loader: loader)
    batches, asked = zip(*ranks(3).run(two_epochs), strict=True)
    assert_alike(batches, [expected] * 3, 0)
    assert [len(own) for own in asked] == [8, 8, 10]


class Augmented(Dataset):
    scale = 1

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.scale * torch.tensor([torch.rand(()), random.random(), np.random.rand()])


def negate(_):
    get_worker_info().dataset.scale = -1


def augment(workers):
    options = {"persistent_workers": True, "worker_init_fn": negate, "multiprocessing_context": "fork"}
    loader = sw.share_loading(DataLoader(Augmented(), 3, num_workers=workers, **(options if workers else {})))
    with mock.patch.dict(multiprocessing.current_process()._config, daemon=False):
        return torch.cat([*loader, *loader]), torch.rand(1)


@pytest.mark.parametrize("workers", [0, 1])
def test_each_sample_gets_draws_of_its_own(ranks, workers):
    first, *others = ranks(3).run(augment, workers)
    assert_alike(others, [first] * 2, 0)
    assert first[0].unique().numel() == 36 and (first[0] < 0).all() == bool(workers)


def dealt():
    dataset = TensorDataset(torch.arange(12))
    loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset, shuffle=False))
    return [sorted(rows.tolist()) for (rows,) in sw.share_loading(with_global_batches(loader, 3))]


def test_a_distributed_sampler_gives_all_the_ranks_rows(ranks):
    assert ranks(3).run(dealt) == [[[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]] * 3


def with_locks():
    samples = [(number, threading.Lock()) for number in range(4)]
    return list(sw.share_loading(DataLoader(samples, 4, collate_fn=lambda batch: [number for number, _ in batch])))


def test_samples_that_cannot_be_sent_are_read_by_all(ranks):
    assert ranks(3).run(with_locks) == [[[0, 1, 2, 3]]] * 3


def faults():
    rank = dist.get_rank()
    shuffled = DataLoader(Points(9), 3, shuffle=True, generator=torch.Generator().manual_seed(rank))
    with pytest.raises(sw.Error, match="samplers give other batches"):
        list(sw.share_loading(shuffled))
    with pytest.raises(sw.Error, match="has ended on rank 0"):
        list(sw.share_loading(DataLoader(Points(3 + 3 * rank), 3)))
    with pytest.raises(IndexError if rank == 2 else sw.Error, match="out of bounds"):
        list(sw.share_loading(DataLoader(Points(3), batch_sampler=[[0, 1, 7]])))


def test_a_fault_on_one_rank_stops_all(ranks):
    ranks(3).run(faults)


def test_a_row_travels_without_the_rest_of_its_storage():
    rows = torch.randn(1000, 100).bfloat16()
    sent = loading._pickled([rows[3], rows[:2, 5], rows[:0].clone()])
    assert len(sent) < 2000
    assert_alike(loading.pickle.loads(sent), [rows[3], rows[:2, 5], rows[:0]], 0)


class Buckets(BatchSampler):
    pass


@pytest.mark.parametrize("kind", [BatchSampler, Buckets])
@pytest.mark.parametrize("drop_last", [False, True])
def test_global_batches(kind, drop_last):
    loader = with_global_batches(DataLoader(range(17), batch_sampler=kind(range(17), 2, drop_last)), 3)
    expected = DataLoader(range(17), 6, drop_last=drop_last)
    assert_alike([len(loader), *loader], [len(expected), *expected], 0)


def test_only_loaders_are_taken():
    with pytest.raises(sw.Error, match="takes a DataLoader, not list"):
        sw.share_loading([])

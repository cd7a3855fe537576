"""The shared pool of ranks reports results and failures faithfully, and recovers from them."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.ranks import RankFailure


def sum_of_ranks(offset):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return dist.get_rank(), total


def raise_on_rank_one():
    if dist.get_rank() == 1:
        raise KeyError("only here")
    dist.barrier()


def die_on_rank_one():
    if dist.get_rank() == 1:
        os._exit(3)


def hang_on_rank_one():
    time.sleep(600 * dist.get_rank())


def test_results_come_in_rank_order_from_the_same_processes(ranks):
    assert ranks(2).run(sum_of_ranks, 10) == [(0, 21), (1, 21)]
    assert ranks(2).run(os.getpid) == ranks(2).run(os.getpid)
    assert ranks(2).run(torch.get_num_threads) == [1, 1]


def test_ranks_follow_the_callers_settings(ranks, monkeypatch, session_cache):
    assert ranks(2).run(os.getenv, "SHARDWRIGHT_CACHE") == [str(session_cache)] * 2
    monkeypatch.delenv("SHARDWRIGHT_CACHE")
    assert ranks(2).run(os.getenv, "SHARDWRIGHT_CACHE") == [None, None]


def test_an_exception_arrives_with_its_traceback(ranks):
    with pytest.raises(KeyError, match="only here") as caught:
        ranks(2).run(raise_on_rank_one)
    assert "on rank 1 of 2" in str(caught.value.__cause__)
    assert "in raise_on_rank_one" in str(caught.value.__cause__)
    assert ranks(2).run(sum_of_ranks, 0) == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("function", "timeout", "message"),
    [(die_on_rank_one, 60, "rank 1 died with status 3"), (hang_on_rank_one, 0.3, r"1\] did not finish")],
)
def test_the_pool_outlives_a_lost_rank(ranks, function, timeout, message):
    with pytest.raises(RankFailure, match=message):
        ranks(2).run(function, timeout=timeout)
    assert ranks(2).run(sum_of_ranks, 0) == [(0, 1), (1, 1)]

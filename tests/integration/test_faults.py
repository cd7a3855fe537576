"""The kinds of fault that distributed training is known for, each in its smallest case and on real ranks."""

import multiprocessing
import os
import signal
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.frontends import planning
from shardwright.schedule.actions import CollectiveAction
from tests.checkpoint import training
from tests.checkpoint.test_resume import eager, second_half
from tests.frontends.test_ranks import set_up, train_step
from tests.oracle import assert_same, cluster, our_generator, state_of
from tests.ranks import LOOPBACK


def mean_of_unequal_shards(model, x):
    return (model.weight * x).tanh().mean()


def class_weights_and_ignored_labels(model, x):
    labels = torch.tensor([0, 3, 1, 2, 3, -100, -100])
    return F.cross_entropy(model.weight * x, labels, torch.tensor([0.5, 1, 2, 4], dtype=x.dtype))


def non_linear_after_a_sum(model, x):
    total = (model.weight * x).sum(0)
    return (total + 1).sum() * total.clamp(-0.5, 0.5).sum() + total.abs().sum() * total.long().sum()


def global_indices(model, x):
    scores, rows = model.weight * x, torch.arange(len(x))
    largest, where = scores.max(0)
    looked_up = F.embedding(rows.flip(0) // 2, model.weight)
    return (largest * where).sum() + (scores * rows[:, None]).tril().sum() + (looked_up * x).sum()


def flattened_rows(model, x):
    return ((model.weight * x).flatten().tanh() * torch.arange(x.numel())).sum()


def three_heads(model, x):
    flat = (model.weight * x).flatten().tanh()
    return (flat.view(3, -1).softmax(1) * flat.view(-1, 3).T).sum()


def neighbours(model, x):
    rows = model.weight * x
    return (rows.cumsum(0) * rows.roll(1, 0) + F.pad(rows, (0, 0, 2, -2)).square()).sum()


def a_write_through_a_view(model, x):
    with torch.no_grad():
        model.weight[2:4].zero_()
    return (model.weight * x + 1).square().sum()


def a_column(model, x):
    with torch.no_grad():
        model.weight[:, 1].copy_(model.weight[:, 2].flip(0))
    return (model.weight * x)[:, 1].cumsum(0).square().sum() + (model.weight * x).tanh().sum()


def tied_weights(model, x):
    tokens = torch.tensor([6, 0, 3, 3, 1])
    return F.cross_entropy(F.linear(F.embedding(tokens, model.weight), model.tied), tokens.roll(1))


def dropout(model, x):
    return F.dropout(model.weight * x, 0.4).square().sum()


def batch_statistics(model, x):
    return (model.norm(model.weight * x) * x).sum()


def a_gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(F.softplus(x @ model.weight.T).square().sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def one_step(loss_of, rows, speeds, compiled=True):
    """The weight is split by rows, and the gain is replicated. Clipping bites, and some layers get no gradient."""
    torch.manual_seed(0)
    model, x = nn.Module(), torch.randn(rows, 4, dtype=torch.float64)
    model.weight = model.tied = nn.Parameter(torch.randn(rows, 4))
    model.gain, model.norm, model.unused = nn.Parameter(torch.tensor([3.0])), nn.BatchNorm1d(4), nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.double().parameters(), lr=0.1, weight_decay=0.5)

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = loss_of(model, x) * model.gain.sum()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        return loss.detach(), norm

    if compiled:
        options = {"cluster": cluster(speeds), "shares": speeds, "pin": {"weight": 0, "gain": None}}
        step = sw.parallelize(step, backend="reference", **options if len(speeds) > 1 else {})
    with torch.enable_grad() if compiled else our_generator():
        results = dict(zip(("loss", "norm"), step(model, optimizer, x), strict=True))
    held = len(model.weight.shard.local) if compiled and len(speeds) > 1 else rows
    sw.gather(model, optimizer)
    assert model.tied is model.weight and model.unused.weight.grad is None and results["norm"] > 0.01
    return results | state_of(model, optimizer), held


CASES = [
    (mean_of_unequal_shards, (2, 1)),
    (class_weights_and_ignored_labels, (5, 2)),
    (non_linear_after_a_sum, (4, 2, 1)),
    (global_indices, (4, 2, 1)),
    (flattened_rows, (2, 2, 1, 1)),
    (three_heads, (2, 1)),
    (neighbours, (4, 2, 1)),
    (a_write_through_a_view, (3, 2)),
    (a_column, (3, 2)),
    (tied_weights, (5, 2)),
    (dropout, (7,)),
    (dropout, (5, 2)),
    (dropout, (4, 2, 1)),
    (batch_statistics, (5, 2)),
    (a_gradient_penalty, (4, 2, 1)),
]


@pytest.mark.parametrize(("loss_of", "rows"), CASES, ids=[f"{case.__name__} {rows}" for case, rows in CASES])
def test_a_step_over_these_rows_on_each_rank_is_eagers(ranks, loss_of, rows):
    arguments = loss_of, sum(rows), rows
    results = ranks(len(rows)).run(one_step, *arguments) if len(rows) > 1 else [one_step(*arguments)]
    assert tuple(held for _, held in results) == rows
    for state, _ in results:
        assert_same(state, one_step(*arguments, compiled=False)[0])


def step_with_own_cache(folder):
    """Rank 0's cache is warm the second time. Rank 1's is always cold, and rank 2's cannot be written."""
    rank, losses = dist.get_rank(), []
    (folder / f"file {rank}").touch()
    for turn in range(2):
        os.environ["SHARDWRIGHT_CACHE"] = str(folder / ["warm", f"cold {turn}", "file 2/cache"][rank])
        step = sw.parallelize(train_step, cluster=cluster([5, 3, 2]), tune=0, time_limit=[60, 1e-9, 1e-9][rank])
        with warnings.catch_warnings(), mock.patch.object(planning, "make_plan", wraps=planning.make_plan) as planner:
            warnings.filterwarnings("ignore", "Cannot write to the cache")
            losses.append(step(*set_up()).item())
        assert planner.called == (rank == 0)
    return losses, step._latest.target.plan.explain()


def test_ranks_follow_one_plan_whatever_their_caches_and_time_limits(ranks, tmp_path):
    with our_generator():
        expected = train_step(*set_up()).item()
    losses, plans = zip(*ranks(3).run(step_with_own_cache, tmp_path), strict=True)
    assert losses == (pytest.approx([expected] * 2, rel=1e-9),) * 3 and len(set(plans)) == 1


def test_another_constant_or_layout_does_not_get_a_cached_kernel():
    x = torch.randn(6, 6)
    for constant, given in ((2.0, x), (-2.0, x), (-2.0, x.T)):
        function = sw.jit(lambda x, constant: x * constant + x[0], static_argnames="constant", tune=0)
        torch.testing.assert_close(function(given, constant), given * constant + given[0])


def train_until_killed(rank, folder):
    """The last rank is killed between two messages of the third step."""
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=10), world_size=3, rank=rank)
    state, step = training.set_up(), training.step_for(training.UNEQUAL)
    training.train(step, state, 2)
    sw.save(folder / "checkpoint", **state, step=2)
    executable = step._latest.executable
    sending = [at for at, action in enumerate(executable.schedule.actions) if isinstance(action, CollectiveAction)]
    if rank == 2:
        executable._runners[sending[len(sending) // 2]] = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    (folder / str(rank)).write_text(training.message_of(lambda: training.train(step, state, 1)))


def test_a_rank_that_is_killed_in_mid_step_ends_the_others_and_fewer_ranks_resume(ranks, tmp_path):
    context = multiprocessing.get_context("forkserver")
    job = [context.Process(target=train_until_killed, args=(rank, tmp_path)) for rank in range(3)]
    try:
        for process in job:
            process.start()
        for process in job:
            process.join(150)  # Well before the group's time-out.
        assert [process.exitcode for process in job] == [0, 0, -signal.SIGKILL]
    finally:
        for process in job:
            process.kill()
    assert all("lost contact" in (tmp_path / rank).read_text() for rank in "01")
    for resumed in ranks(2).run(second_half, tmp_path / "checkpoint", (1, 4), "meta"):
        assert_same(resumed, eager())

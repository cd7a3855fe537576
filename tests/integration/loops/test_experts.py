"""A mixture of experts that routes its tokens with `torch.where`, as most hand-written ones do."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.ir.counts import counts_in
from shardwright.ops.contractions import Matmul
from tests.integration.loops.rig import UNEQUAL, check, train_step
from tests.oracle import assert_same, cluster, state_of

WIDTH = 8


class Experts(nn.Module):
    """Expert 0 gets the tokens whose first feature is large, and no others."""

    def __init__(self, count=3, hidden=24, skips=False):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.skips = nn.Linear(WIDTH, count), skips
        layers = ([nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH)] for _ in range(count))
        self.experts = nn.ModuleList(nn.Sequential(*own) for own in layers)
        with torch.no_grad():
            self.router.weight[0, 0], self.router.bias[0] = 2, -20
        self.double()

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        mask, out = F.one_hot(chosen, len(self.experts)).permute(2, 1, 0), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            top, index = torch.where(mask[number])
            if self.skips and index.numel() == 0:
                continue
            out.index_add_(0, index, expert(x[index]) * weights[index, top, None])
        return out


def tokens(for_first, rows=30):
    generator = torch.Generator().manual_seed(for_first)
    x = torch.randn(rows, WIDTH, generator=generator, dtype=torch.float64)
    x[:for_first, 0] = 13
    return x, torch.randint(WIDTH, (rows,), generator=generator)


def training(decorate, lengths=(30, 30, 30, 30), skips=False, device="cpu"):
    model, step, results = Experts(skips=skips).to(device), decorate(train_step), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.1)
    for for_first, rows in zip((9, 0, 1, 30), lengths, strict=True):
        results[f"loss with {for_first}"] = step(model, optimizer, *(x.to(device) for x in tokens(for_first, rows)))
    sw.gather(model)
    return results | state_of(model)


def test_the_first_expert_gets_the_tokens_that_are_meant_for_it():
    router = Experts().router
    assert [int((router(tokens(n)[0]).topk(2).indices == 0).sum()) for n in (9, 0, 1, 30)] == [9, 0, 1, 30]


@pytest.mark.parametrize("backend", ["reference", "c", pytest.param("triton", marks=pytest.mark.slow)])
def test_experts_train_as_in_eager_code(backend):
    check(training, backend=backend)


def test_an_expert_that_is_skipped_gets_no_weight_decay():
    check(training, (30, 30, 30, 30), True)


@pytest.mark.parametrize("lengths", [(30, 30, 30, 30), pytest.param((30, 17, 2, 41), marks=pytest.mark.slow)])
def test_experts_train_on_unequal_ranks(ranks, lengths):
    check(training, lengths, ranks=ranks, backend="c")


def test_the_planner_splits_an_experts_rows_and_sets_memory_aside_for_all_tokens():
    model, rows = Experts(hidden=64), 4096
    step = sw.parallelize(train_step, cluster=UNEQUAL)
    lowered = step.lower(model, torch.optim.SGD(model.parameters(), lr=0.1), *tokens(9, rows))
    distributed = lowered.plan.distribute(lowered.program, lowered._captured.boundary)
    products = [x for x in distributed.program.nodes if isinstance(x.op, Matmul) and counts_in(x.signature.sizes)]
    assert len(products) == 3 * 5 and all(counts_in(distributed.strategies[x][0].size) for x in products)
    assert {count.hint for x in products for count in counts_in(x.signature.sizes)} == {round(2 * rows / 3)}
    assert lowered._local.schedule.peak_bytes == pytest.approx(lowered.plan.peak_memory[0], rel=0.25)


def routed(decorate):
    """Its results have counts, and a label is checked between two selections."""

    @decorate
    def step(model, x, labels):
        first = model.experts[0](x[x[:, 0] > 5])
        loss = F.cross_entropy(model(x), labels)
        return first.detach(), model.experts[1](x[x[:, 1] * loss > 0]).detach()

    model, results = Experts(), {}
    for count in (9, 0, 1):
        x, labels = tokens(count)
        with pytest.raises((IndexError, sw.Error), match="out of"):
            step(model, x, labels + WIDTH)
        results[f"first of {count}"], results[f"second of {count}"] = step(model, x, labels)
    return results


def test_ranks_return_selections_and_go_on_after_an_error(ranks):
    check(routed, ranks=ranks)


def _with_an_idle_rank():
    slow = cluster([5, 3, 1e-6])
    steps = []

    def decorate(function):
        steps.append(sw.parallelize(function, cluster=slow, backend="reference"))
        return steps[0]

    results = routed(decorate)
    assert len(steps[0]._runners[0].target.plan.mesh.ranks) < dist.get_world_size()
    return results


def test_an_idle_rank_gets_a_selection_too(ranks):
    for results in ranks(3).run(_with_an_idle_rank):
        assert_same(results, routed(lambda function: function), 1e-9)

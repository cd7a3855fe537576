"""One rank of a prepared loop may read a small value alone. Any other difference among the ranks is an error."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardwright as sw
from tests.frontends.prepare.rig import adamw, check, preparing, small_results_sharded
from tests.integration.loops.rig import batch, loss_of, network, train_step
from tests.sampling import slow


def logging_on_one_rank(prepare):
    model = network()
    model, optimizer = prepare(model, adamw(model))
    is_first, log = not dist.is_initialized() or dist.get_rank() == 0, []
    for number in range(4):
        x, labels = batch(number)
        loss = F.cross_entropy(model(x), labels)
        seen = [f"{loss:.3f}"] if is_first and number == 1 else []
        (loss / 2).backward()
        seen += [f"{loss * 2 / 2:.3f}"] if is_first and number == 2 else []
        optimizer.step()
        optimizer.zero_grad()
        seen += [f"{loss.exp().log().item():.3f}"] if is_first else []
        mean = loss.detach().clone()
        if dist.is_initialized():
            dist.all_reduce(mean, dist.ReduceOp.MAX)
        assert set(seen) <= {f"{mean:.3f}"}
        log.append(mean)
    return log, (model, optimizer)


def test_one_rank_logs(ranks):
    check(logging_on_one_rank, ranks, shares=(5, 3, 2))


def with_own_batches(model, optimizer):
    train_step(model, optimizer, *batch(dist.get_rank()))


def saving_on_one_rank(model, optimizer):
    train_step(model, optimizer, *batch(0))
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), io.BytesIO())
    loss_of(model, *batch(1)).item()


def refusal_of(loop):
    model = network()
    model, optimizer = preparing(3)(model, adamw(model))
    with small_results_sharded(), pytest.raises(sw.Error) as caught:
        loop(model, optimizer)
    return str(caught.value)


@pytest.mark.parametrize(
    ("loop", "words"), [(with_own_batches, "the same whole batch"), slow(saving_on_one_rank, "sw.state_dict on all")]
)
def test_ranks_that_differ_are_told(ranks, loop, words):
    messages = ranks(3).run(refusal_of, loop)
    assert all(words in message for message in messages) and ".py:" in messages[0]

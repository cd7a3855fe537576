"""A change of speed on real ranks is noticed, and the work is dealt out afresh."""

import warnings
from unittest import mock

import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.profiling.speeds import WINDOW
from shardwright.profiling.timer import StepTimer
from tests.frontends.test_ranks import set_up, train_step
from tests.oracle import assert_same, cluster, our_generator, state_of


def train_while_slowing(wrap, steps):
    model, optimizer, tokens = set_up(rows=60)
    step, sizes = wrap(train_step), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(steps):
            with torch.enable_grad() if step is not train_step else our_generator():
                step(model, optimizer, tokens)
            if step is not train_step and number in (steps - 3, steps - 1):
                sizes.append(sum(state["exp_avg"].shard.local.numel() for state in optimizer.state.values()))
                plan = step.rebalance()
                assert plan.flops[2] < 0.6 * plan.flops[0] or number == steps - 1
    sw.gather(model, optimizer)
    return state_of(model, optimizer), sizes, [str(warning.message) for warning in caught]


def slow_last_rank(steps):
    """Each stretch of the step seems to take a fixed time, which is four times as long on rank 2."""
    pace = 4 if dist.get_rank() == 2 else 1
    with mock.patch.object(StepTimer, "moments", lambda self: [pace * n for n in range(len(self._times))]):
        return train_while_slowing(sw.parallelize(cluster=cluster([5, 5, 5]), backend="reference"), steps)


def test_rebalancing_moves_the_state_to_the_faster_ranks_and_training_goes_on(ranks):
    steps = 2 * WINDOW + 3
    expected, _, _ = train_while_slowing(lambda step: step, steps)
    states, sizes, said = zip(*ranks(3).run(slow_last_rank, steps), strict=True)
    for state in states:
        assert_same(state, expected)
    assert sizes[2][1] < 0.6 * sizes[2][0] and sizes[0][1] > sizes[0][0]
    (drift,) = said[0]
    assert "rank 2 computes" in drift and "train_step.rebalance()" in drift and not any(said[1:])


def test_there_is_nothing_to_rebalance_in_one_process():
    assert sw.parallelize(train_step).rebalance() is None

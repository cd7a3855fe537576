"""What happens around a step on real ranks when one of them fails."""

from unittest import mock

import pytest
import torch.distributed as dist

import shardwright as sw
from shardwright.schedule.actions import CollectiveAction
from tests.frontends.test_ranks import message_of, parallelize, set_up, train_step
from tests.oracle import our_generator


def break_one_rank(when):
    """Rank 1 runs out of memory at its first action or its last."""
    model, optimizer, tokens = set_up()
    step = parallelize(train_step)
    for _ in range(2):
        step(model, optimizer, tokens)
    executable = step._runners[-1].executable
    computing = [
        at for at, action in enumerate(executable.schedule.actions) if not isinstance(action, CollectiveAction)
    ]
    if dist.get_rank() == 1:
        executable._runners[computing[when]] = mock.Mock(side_effect=MemoryError("no room left"))
    cause = message_of(lambda: step(model, optimizer, tokens), MemoryError if dist.get_rank() == 1 else sw.Error)
    later = [message_of(lambda: step(model, optimizer, tokens)), message_of(lambda: sw.gather(model))]
    return cause, later, parallelize(train_step)(*set_up()).item()


@pytest.mark.parametrize("when", [0, -1], ids=["early", "late"])
def test_a_failure_on_one_rank_reaches_all_and_leaves_them_in_step(ranks, when):
    with our_generator():
        expected = train_step(*set_up()).item()
    for cause, later, loss in ranks(3).run(break_one_rank, when):
        assert "no room left" in cause
        assert all("half updated" in message for message in later)
        assert loss == pytest.approx(expected, rel=1e-9)

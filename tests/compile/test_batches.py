"""`batch="local"` and `batch="rank0"` mean what the whole batch on every rank means."""

import dataclasses
from collections import UserDict

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from tests.compile.test_ranks import UNEQUAL, message_of, set_up, train_step
from tests.oracle import assert_same, our_generator, state_of


@dataclasses.dataclass
class Extras:
    seen: torch.Tensor
    scale: torch.Tensor


def step(model, optimizer, batch, extras):
    extras.seen.logical_not_()
    return train_step(model, optimizer, batch["tokens"]) * extras.scale, batch["tokens"] * extras.seen


def train(mode, counts=()):
    model, optimizer, tokens = set_up()
    compiled = sw.parallelize(step, cluster=UNEQUAL, backend="reference", batch=mode) if mode else step
    seen, rank = tokens > 4, dist.get_rank() if mode else 0
    own = (lambda x: x.split(counts)[rank]) if mode == "local" else (lambda x: x)
    batch = UserDict(tokens=own(tokens)), Extras(own(seen), torch.tensor(3.0))
    for _ in range(3):
        with torch.enable_grad() if mode else our_generator():
            loss, masked = compiled(model, optimizer, *((None, None) if mode == "rank0" and rank else batch))
    sw.gather(model, optimizer)
    return state_of(model, optimizer) | {"loss": loss, "masked": masked}, batch[1].seen


def test_local_rows_count_as_their_concatenation(ranks):
    expected, seen = train(None)
    results = ranks(3).run(train, "local", [2, 0, 5])
    for state, _ in results:
        assert_same(state, expected)
    assert torch.equal(torch.cat([own for _, own in results]), seen)


def test_only_rank_0_needs_the_batch(ranks):
    expected, seen = train(None)
    results = ranks(3).run(train, "rank0")
    for state, _ in results:
        assert_same(state, expected)
    assert torch.equal(results[0][1], seen)


def refuse(case):
    rank, total = dist.get_rank(), sw.parallelize(torch.sum, cluster=UNEQUAL, backend="reference", batch="local")
    ragged, learning = torch.ones(2, 3 + rank // 2), torch.ones(2, requires_grad=rank == 1)
    return message_of(lambda: total(ragged if case == "ragged" else learning))


@pytest.mark.parametrize(("case", "words"), [("ragged", "[4] on rank 2"), ("gradient", "requires a gradient")])
def test_rows_that_cannot_be_joined_are_refused_on_every_rank(ranks, case, words):
    assert all(words in message for message in ranks(3).run(refuse, case))


def test_an_unknown_mode_is_refused():
    assert "'local'" in message_of(lambda: sw.parallelize(step, batch="own"))

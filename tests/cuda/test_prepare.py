"""A prepared loop gives eager's results on cards, with its model on the host or on a card."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.cuda import rig
from tests.cuda.device import counting
from tests.frontends.prepare import test_loops, test_sizes
from tests.frontends.prepare.rig import outcome, preparing, unprepared
from tests.integration.loops.rig import batch, network
from tests.oracle import assert_same


def on_the_card(prepare):
    model = network().cuda()
    model, optimizer = prepare(model, torch.optim.AdamW(model.parameters(), 0.05, fused=True))
    log = []
    for number in range(4):
        x, labels = (x.cuda() for x in batch(number))
        logits = model(x)
        (loss := F.cross_entropy(logits, labels)).backward()
        if number % 2:
            log.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3))
            optimizer.step()
            optimizer.zero_grad()
        assert loss.is_cuda and logits.is_cuda
        log += [loss.item(), logits.cpu()]
    return log, (model, optimizer)


def in_half_precision(prepare):
    model = network(torch.float32).cuda()
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.5))
    scaler, log = torch.amp.GradScaler(init_scale=2.0**19), []
    for number in range(4):
        x, labels = (x.cuda() for x in batch(number, dtype=torch.float32))
        with torch.autocast("cuda", torch.float16):
            loss = F.cross_entropy(logits := model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        log += [loss.item(), scaler.get_scale(), logits.element_size()]
    assert log[1] < 2.0**19 and log[-2] == log[-5]
    return log, (model, optimizer)


def compare(loop, tolerance):
    with counting() as counts:
        results = outcome(loop, preparing(dist.get_world_size()))
    assert counts.launches["mm"] and bool(counts.launches["nccl"]) == (dist.get_world_size() > 1)
    assert_same(rig.on_host(results), rig.on_host(outcome(loop, unprepared)), tolerance)


@pytest.mark.parametrize(
    ("ranks", "loop"),
    [
        (2, on_the_card),
        rig.swept(1, in_half_precision),
        rig.swept(1, test_loops.plain),
        rig.swept(1, on_the_card),
        rig.swept(2, test_loops.two_views_and_evaluation),
        rig.swept(2, test_loops.hooked),
        rig.swept(2, test_sizes.with_varying_rows),
    ],
)
def test_a_prepared_loop(cuda_ranks, ranks, loop):
    cuda_ranks(ranks).run(compare, loop, 2e-3 if loop is in_half_precision else 1e-9)

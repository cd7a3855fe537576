"""A head and its loss work only on the rows whose labels count, and give what they give on all rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.ops.contractions import Matmul
from tests.integration.loops.rig import UNEQUAL
from tests.oracle import assert_same, state_of

CLASSES = 512
KEPT = [0.5, 1.0, 0.0, 0.1]
"""The part of the labels that count, in each step."""

LOSSES = {
    "mean": lambda logits, labels: F.cross_entropy(logits, labels),
    "sum": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum") / 7,
    "capped": lambda logits, labels: F.cross_entropy(torch.tanh(logits / 3) * 3, labels),
    "for each row": lambda logits, labels: F.cross_entropy(logits, labels, reduction="none").square().sum(),
    "weighted": lambda logits, labels: F.cross_entropy(logits, labels, torch.linspace(1, 2, CLASSES).double()),
    "smoothed": lambda logits, labels: F.cross_entropy(logits, labels, label_smoothing=0.1),
    "with a penalty": lambda logits, labels: F.cross_entropy(logits, labels) + logits.logsumexp(1).square().mean(),
    "with the logits": lambda logits, labels: F.cross_entropy(logits, labels),
}
SKIPPING = {"mean", "sum", "capped", "for each row"}
NEEDING_ALL_ROWS = {"with a penalty", "with the logits"}


def train_step(model, optimizer, x, labels, loss):
    logits = model(x)
    value = LOSSES[loss](logits.flatten(0, 1), labels.flatten())
    value.backward()
    optimizer.step()
    optimizer.zero_grad()
    return (logits if loss == "with the logits" else value).detach().nan_to_num(123.0)


def train(step, loss, varying):
    torch.manual_seed(0)
    model, results = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, CLASSES)).double(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, kept in enumerate(KEPT):
        generator, shape = torch.Generator().manual_seed(number), (10, 7 + number * varying)
        x, labels = torch.randn(*shape, 4, generator=generator), torch.randint(CLASSES, shape, generator=generator)
        labels[torch.rand(shape, generator=generator) >= kept] = -100
        results[f"step {number}"] = step(model, optimizer, x.double(), labels, loss)
    sw.gather(model, optimizer)
    return results | state_of(model)


def skipping_products(step):
    """The products that have a size which the step finds."""
    nodes = step._runners[-1].local.program.nodes
    found = {node.op.found_size.size for node in nodes if node.op.found_size}
    return sum(isinstance(node.op, Matmul) and any(found & {*x.shape} for x in node.operands) for node in nodes)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_gives_eagers_result(loss):
    step = sw.jit(train_step, backend="c" if loss == "mean" else "reference", tune=0)
    assert_same(train(step, loss, False), train(train_step, loss, False))
    if loss in SKIPPING | NEEDING_ALL_ROWS:
        assert skipping_products(step) == 3 * (loss in SKIPPING)


def on_ranks():
    step = sw.parallelize(train_step, cluster=UNEQUAL, strategy="data", tune=0, dynamic=True)
    return train(step, "mean", True), skipping_products(step)


def test_each_rank_skips_its_own_rows_at_any_length(ranks):
    for results, count in ranks(3).run(on_ranks):
        assert_same(results, train(train_step, "mean", True))
        assert count == 3


@pytest.mark.parametrize("poison", [torch.inf, torch.nan, 1e38])
def test_an_ignored_row_that_is_not_finite_spreads_as_in_eager(poison):
    def gradients(head, x, labels):
        x = x.clone().requires_grad_()
        (loss := F.cross_entropy(head(x) * 100, labels)).backward()
        results = x.grad, head.weight.grad, head.bias.grad, loss.detach()
        head.zero_grad()
        return results

    head, x, labels = nn.Linear(4, CLASSES), torch.randn(6, 4), torch.tensor([3, -100, 5, -100, 0, 1])
    x[1] = poison
    step, arguments = sw.jit(gradients, backend="reference"), (head, x, labels)
    torch.testing.assert_close(step(*arguments), gradients(*arguments), equal_nan=True)
    assert skipping_products(step) == 3 and gradients(*arguments)[1].isnan().all()


def test_a_large_head_with_a_bias():
    def gradients(head, x, labels):
        (loss := F.cross_entropy(head(x), labels)).backward()
        results = head.weight.grad, head.bias.grad, loss.detach()
        head.zero_grad()
        return results

    arguments = (
        nn.Linear(8, 1000),
        torch.randn(2048, 8),
        torch.randint(1000, (2048,)).where(torch.rand(2048) < 0.6, -100),
    )
    torch.testing.assert_close(sw.jit(gradients, tune=0)(*arguments), gradients(*arguments))

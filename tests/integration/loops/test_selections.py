"""A masked selection works for as long as it is only reduced, and the rows that it leaves out have no effect."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.integration.loops.rig import batch, check, network
from tests.oracle import state_of

jit = sw.jit(backend="reference")


def assigned(x, m, y, w):
    x = x.clone()
    x[m] += w
    x[m] = x[m].tanh() * w
    return x.nan_to_num(0, 0, 0).square().sum()


def overwritten_afterwards(x, m, y, w):
    x = x * 2
    chosen = x[m]
    x.zero_()
    return chosen.sum()


USES = {
    "mean": lambda x, m, y, w: x[m].mean(),
    "sum": lambda x, m, y, w: x[m].sum() / m.sum(),
    "columns": lambda x, m, y, w: torch.mean(x[m], dim=0, keepdim=True) * w + x[m, 1:3].sum() + x[m][:, 0].sum(),
    "inner axis": lambda x, m, y, w: x[0].T[:, m[0]].mean(1) + x[1].T[..., m[1]].sum(),
    "elements": lambda x, m, y, w: x[x.isfinite() & (x > 0)].log().mean() + x.masked_select(m[..., None]).sum(),
    "spread": lambda x, m, y, w: x[m].std() + x[m].var(0, False) + x[m].var(dim=0, correction=2) + x[m].std(False),
    "others": lambda x, m, y, w: x[m].norm() + x[m].logsumexp(0) + x[m].tanh().prod() + x[m].norm(1, dim=0),
    "truth": lambda x, m, y, w: (x[m] > 9).any() + (x[m] < 9).all() * 2 + x[m].count_nonzero() + x[m].size(1),
    "pointwise": lambda x, m, y, w: (w[0] / x[m] - 2 ** x[m] + F.relu(x[m], inplace=True).max(w)).abs().mean(),
    "where": lambda x, m, y, w: torch.where(x[m] > 0, x[m], w).clamp(max=1).float().double().sum(),
    "integers": lambda x, m, y, w: (7 // (y + m)[m]).sum() + F.one_hot(y[m], 5).sum(0),
    "accuracy": lambda x, m, y, w: (x[y >= 0].argmax(-1) == y[y >= 0]).double().mean(),
    "top": lambda x, m, y, w: (x[m].topk(2).indices == y[m].unsqueeze(1)).any(1).sum() + x[m].max(1).values.sum(),
    "likelihood": lambda x, m, y, w: x[m].log_softmax(-1).gather(1, y[m][:, None]).squeeze(1).mean(),
    "flattened": lambda x, m, y, w: x[m].view(-1).mean() + x[m].reshape(-1, 5).flatten().exp().sum(),
    "layers": lambda x, m, y, w: F.linear(F.layer_norm(x[m], [5], w), w.outer(w), w).sum() + (x[m] @ w).mean(),
    "cross entropy": lambda x, m, y, w: nn.CrossEntropyLoss(w.detach().abs(), label_smoothing=0.1)(x[m], y[m]),
    "soft labels": lambda x, m, y, w: F.cross_entropy(x[m], (x * w.detach())[m].detach().softmax(1)),
    "unreduced": lambda x, m, y, w: F.nll_loss(x[m], y[m], reduction="none").square().mean(),
    "distances": lambda x, m, y, w: F.mse_loss(x[m], x.flip(2)[m]) + F.l1_loss(x[m], -x[m], reduction="sum"),
    "binary": lambda x, m, y, w: F.binary_cross_entropy(x[m].sigmoid(), torch.ones_like(x[m])),
    "divergence": lambda x, m, y, w: F.kl_div(x[m].log_softmax(1), (-x[m]).softmax(1), reduction="batchmean"),
    "assigned": assigned,
    "overwritten afterwards": overwritten_afterwards,
}


def inputs(share):
    """What the mask leaves out is poisoned."""
    torch.manual_seed(0)
    x, w = torch.randn(3, 4, 5, dtype=torch.float64), torch.randn(5, dtype=torch.float64)
    mask = torch.rand(3, 4) < share
    x[~mask] = torch.tensor([math.nan, math.inf, 0, -math.inf, 1e300], dtype=torch.float64)
    return x, mask, torch.randint(5, (3, 4)).masked_fill(~mask, -7), w


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", USES)
def test_values_and_gradients_are_those_of_eager(name):
    def function(x, mask, labels, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        result = USES[name](x, mask, labels, w)
        gradients = torch.autograd.grad(result.sum(), [x, w], materialize_grads=True) if result.requires_grad else ()
        return result.detach(), gradients

    compiled = jit(function)
    for share in (0.6, 1, 0):
        torch.testing.assert_close(compiled(*inputs(share)), function(*inputs(share)), equal_nan=True)
    assert len(compiled._runners) == 1


def test_the_extremes_of_nothing_raise():
    def extremes(x, mask, labels, _):
        return x[mask].max(), x[mask].amin(0), labels[mask].min()

    compiled = jit(extremes)
    torch.testing.assert_close(compiled(*inputs(0.6)), extremes(*inputs(0.6)))
    with pytest.raises(RuntimeError, match="no elements"):
        compiled(*inputs(0))


def test_each_sample_may_have_a_mask_of_its_own():
    slopes = torch.func.vmap(torch.func.grad(lambda x, m: (x[m] * x[m].exp()).view(-1).sum()))
    x, mask = inputs(0.6)[:2]
    torch.testing.assert_close(jit(slopes)(x, mask), torch.where(mask[..., None], (1 + x) * x.exp(), 0))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum() * 2


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "use",
    [
        lambda x, m: x[m],
        lambda x, m: {"rows": x[m] * 2},
        lambda x, m: len(x[m]),
        lambda x, m: x[m].sum() / x[m].numel(),
        lambda x, m: x[m].shape,
        lambda x, m: x[m].size(0),
        lambda x, m: x[m][0].sum(),
        lambda x, m: x[m][:2].sum(),
        lambda x, m: x[m].argmax(),
        lambda x, m: x[m].max(0).indices,
        lambda x, m: x[m].softmax(0).sum(),
        lambda x, m: x[m].cumsum(0).sum(),
        lambda x, m: x[m].median(),
        lambda x, m: x[m].view(-1, 10).sum(1).square().sum(),
        lambda x, m: (x[m] + x[~m]).sum(),
        lambda x, m: (x[m] + x.flatten(0, 1)).sum(),
        lambda x, m: (x[m][:, :1] + x[m][:, 0]).sum(),
        lambda x, m: torch.cat([x[m], x[m]]).sum(),
        lambda x, m: (rows := x[m], rows[:, 0].add_(1), rows.sum())[2],
        lambda x, m: Doubled.apply(x[m]),
        lambda x, m: torch.tensor(x[m]).sum(),
    ],
)
def test_what_needs_the_length_is_refused(use):
    with pytest.raises(sw.Error, match=r"test_selections.py:\d+: the shape of this masked selection .* mask.sum\(\)"):
        jit(use)(*inputs(0.6)[:2])


def masked_training(decorate):
    @decorate
    def step(model, optimizer, x, labels):
        mask = labels > 1
        logits = model[2](model[:2](x)[mask])
        loss = F.cross_entropy(logits, labels[mask])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack([loss.detach(), (logits.argmax(1) == labels[mask]).double().mean(), x[mask].max()])

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    results = {f"metrics {number}": step(model, optimizer, *batch(number)) for number in range(3)}
    sw.gather(model)
    return results | state_of(model)


def test_ranks_with_unequal_numbers_of_selected_rows_train_as_eager_does(ranks):
    check(masked_training, ranks=ranks, backend="c")

"""Sizes that depend on values: one program gives eager's result for any count, and rows left out have no effect."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.integration.loops.rig import batch, check, network
from tests.oracle import state_of

jit = sw.jit(backend="reference", fullgraph=True)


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
    "length": lambda x, m, y, w: w * len(x[m]) + w / max(x[m].shape[0], 1) + math.sqrt(x[m].numel() + 1) * 0.5,
    "length or a float": lambda x, m, y, w: x[m].sum() / max(len(x[m]), 1e-6) + w * min(1, len(x[m]) / 4),
    "length as a tensor": lambda x, m, y, w: torch.tensor(x[m].size(0)) + torch.ones(len(y[m]), 2).sum(),
    "along the rows": lambda x, m, y, w: x[m].softmax(0).square().sum() + torch.cat([x[m], x[m] * w]).mean(),
    "numbered": lambda x, m, y, w: (x[m] * torch.arange(len(x[m]))[:, None]).sum(0),
    "selected twice": lambda x, m, y, w: x[m][y[m] > 1].mean(),
    "added up": lambda x, m, y, w: w.outer(w).index_add(0, y[m], x[m]),
}
"""These need no count on the host, apart from the products in "layers"."""


def written_in_place(x, m, y, w):
    rows = x[m]
    rows[:, 0].add_(1)
    return rows.mul_(w)


def written_by_column(x, m, y, w):
    x = x.nan_to_num(0, 0, 0)
    x[m, y.clamp(min=0)[m]] = x[m][:, 0] * w[0]
    return x


ROWS = {
    "returned": lambda x, m, y, w: (x[m] * w).T,
    "nonzero": lambda x, m, y, w: torch.cat([m.nonzero(), torch.argwhere(y > 1)]),
    "where": lambda x, m, y, w: x[torch.where(m)] * w,
    "slices": lambda x, m, y, w: torch.cat([x[m][:2], x[m][-2:], x[m][1:] - x[m][:-1], x[m][::2], w[None]]),
    "sorted": lambda x, m, y, w: x[m].sort(0).values.flip(0),
    "contrastive": lambda x, m, y, w: F.cross_entropy(x[m] @ x[m].T, torch.arange(len(x[m])), reduction="sum"),
    "padded": lambda x, m, y, w: F.pad(x[m], (0, 0, 0, m.numel() - len(x[m]))),
    "as many": lambda x, m, y, w: y.flatten()[: len(x[m])] * x[m][:, 0],
    "the shorter": lambda x, m, y, w: x[m][: (n := min(len(x[m]), len(y[y > 1])))] * y[y > 1][:n, None],
    "pairs": lambda x, m, y, w: x[m] @ x[m].T,
    "two masks": lambda x, m, y, w: x[m] * x.flip(0)[m.flip(0)] + F.mse_loss(x[m], x.flip(1)[m.flip(1)]),
    "a multiple": lambda x, m, y, w: x.masked_select(m[..., None]).view(-1, 5) * w,
    "selected twice": lambda x, m, y, w: x[m][y[m] > 1],
    "unique": lambda x, m, y, w: torch.cat(
        [*y[m].unique(return_inverse=True, return_counts=True), y.unique_consecutive()]
    ),
    "scattered": lambda x, m, y, w: torch.zeros_like(x).masked_scatter(m[..., None], x[m] * w),
    "picked": lambda x, m, y, w: x[m][torch.arange(len(y[m])), y[m]],
    "written in place": written_in_place,
    "written by column": written_by_column,
}
"""These need the selected rows themselves."""


def inputs(count, rows=3):
    """What the mask leaves out is poisoned."""
    torch.manual_seed(0)
    x, w = torch.randn(rows, 4, 5, dtype=torch.float64), torch.randn(5, dtype=torch.float64)
    mask = torch.randperm(rows * 4).view(rows, 4) < count
    x[~mask] = torch.tensor([math.nan, math.inf, 0, -math.inf, 1e300], dtype=torch.float64)
    return x, mask, torch.randint(5, (rows, 4)).masked_fill(~mask, -7), w


def with_gradients(use):
    def function(x, mask, labels, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        result = use(x, mask, labels, w)
        total = (result * result.detach().cos()).sum()
        return result.detach(), torch.autograd.grad(
            total, [x, w], materialize_grads=True
        ) if total.requires_grad else ()

    return function


def assert_like_eager(function, counts, programs=1, rows=(3,), backend="reference", **options):
    compiled = sw.jit(function, backend=backend, tune=0, **options)
    for size, count in itertools.product(rows, counts):
        torch.testing.assert_close(compiled(*inputs(count, size)), function(*inputs(count, size)), equal_nan=True)
    assert len(compiled._runners) == programs
    return compiled._runners[0].captured.program


def finds_a_count(program):
    return any(node.op.found_size for node in program.nodes)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", USES)
def test_a_selection_that_is_only_reduced_needs_no_count(name):
    program = assert_like_eager(with_gradients(USES[name]), (7, 12, 0, 3 if name == "spread" else 1))
    assert finds_a_count(program) == (name == "layers")


@pytest.mark.parametrize("name", ROWS)
def test_one_program_serves_every_count(name):
    assert finds_a_count(assert_like_eager(with_gradients(ROWS[name]), (7, 12, 0, 1)))


def several(x, m, y, w):
    uses = USES["layers"], USES["columns"], ROWS["returned"], ROWS["slices"], ROWS["selected twice"], ROWS["unique"]
    return torch.cat([use(x, m, y, w).flatten() for use in uses])


@pytest.mark.parametrize("backend", ["reference", "c", pytest.param("triton", marks=pytest.mark.slow)])
def test_counts_and_symbolic_arguments_go_together(backend):
    assert_like_eager(with_gradients(several), (5, 0, 1, 99), rows=(3, 2, 7), backend=backend, dynamic={"x": {0: 7}})


def test_a_result_has_only_the_memory_that_it_needs():
    def function(x, m, *_):
        rows = x[m]
        return rows, rows[:, 1], len(rows), {"share": len(rows) / m.numel(), "shape": rows.shape}

    compiled = jit(function)
    for count in (7, 0, 1):
        rows, column, *numbers = results = compiled(*inputs(count))
        torch.testing.assert_close(results, function(*inputs(count)))
        assert [type(x) for x in (numbers[0], numbers[1]["share"])] == [int, float]
        assert rows.untyped_storage().nbytes() == count * 5 * 8
        assert torch.equal(rows.neg_()[:, 1], column)


def skipped_if_empty(x, m, y, w):
    return w.sum() if len(x[m]) == 0 else x[m][-1] * x[m].max() / len(x[m])


@pytest.mark.parametrize(
    ("use", "programs"),
    [
        (skipped_if_empty, 2),
        (lambda x, m, y, w: m.flatten().nonzero().squeeze(), 2),
        (lambda x, m, y, w: x[m].cumsum(0) * w, 3),
    ],
)
def test_a_question_about_0_or_1_is_a_branch(use, programs):
    assert_like_eager(with_gradients(use), (7, 0, 1, 2, 0, 12), programs)


def test_an_empty_selection_leaves_running_statistics_alone():
    def function(x, m, *_):
        norm = nn.BatchNorm1d(5, affine=False, dtype=x.dtype)
        return norm(x[m]), norm.running_mean, norm.running_var

    assert_like_eager(function, (7, 0), 2)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda x, m, y, w: (x[m].max(), x[m].amin(0), y[m].min(), x[m].argmax()), RuntimeError, "no elements"),
        (lambda x, m, y, w: x[m] - x[m].amax(0), RuntimeError, "no elements"),
        (lambda x, m, y, w: x[m][2] + x[m][-1], sw.Error, r"selections.py:\d+: .* too few"),
        (lambda x, m, y, w: x[m].topk(2, 0).values, RuntimeError, r"selections.py:\d+: .* too few"),
        (lambda x, m, y, w: x[m] + x.new_ones(7, 1), sw.Error, r"selections.py:\d+ needs the selection at"),
        (lambda x, m, y, w: y[m] + y[m | (m.sum() == 0)], sw.Error, r"selections.py:\d+ needs the selection at"),
        (lambda x, m, y, w: w * (1 / len(x[m])), ZeroDivisionError, "zero"),
    ],
)
def test_a_count_that_eager_code_refuses_raises_before_any_write(use, error, message):
    def function(calls, *arguments):
        calls += 1
        return use(*arguments)

    compiled, calls = jit(function), torch.zeros(2)
    torch.testing.assert_close(compiled(calls, *inputs(7)), use(*inputs(7)))
    with pytest.raises(error, match=message):
        compiled(calls, *inputs(0))
    torch.testing.assert_close(compiled(calls, *inputs(7)), use(*inputs(7)))
    assert calls.tolist() == [2, 2]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, m: x.sum() if len(x[m]) > 3 else x.mean(),
        lambda x, m: sum(row.sum() for row in x[m]),
        lambda x, m: [x[0] for _ in range(x[m].shape[0])],
        lambda x, m: x[: int(len(x[m]) * 0.1)],
        lambda x, m: x[m].split(2),
        lambda x, m: f"{len(x[m])} rows",
        lambda x, m: x.repeat_interleave(m.sum(1), 0),
    ],
)
def test_what_needs_the_count_in_python_is_refused(use):
    with pytest.raises(sw.Error, match=r"test_selections.py:\d+: .* depends on a tensor's values"):
        jit(use)(*inputs(7)[:2])


def test_a_selection_cannot_become_state():
    def function(module, x, m):
        module.seen = x[m]

    module = nn.Module()
    module.register_buffer("seen", torch.zeros(2, 5))
    with pytest.raises(sw.Error, match=r"test_selections.py:\d+: the size of this tensor depends on values"):
        jit(function)(module, *inputs(7)[:2])


def test_each_sample_may_have_a_mask_of_its_own():
    slope = torch.func.grad(lambda x, m: (x[m] * x[m].exp()).view(-1).sum())
    x, mask = inputs(7)[:2]
    for slopes in (jit(torch.func.vmap(slope)), torch.func.vmap(jit(slope))):
        torch.testing.assert_close(slopes(x, mask), torch.where(mask[..., None], (1 + x) * x.exp(), 0))


@pytest.mark.parametrize("use", [USES["layers"], USES["others"], ROWS["returned"]])
def test_gradients_flow_from_outside(use):
    compiled = jit(use)
    for count in (7, 0, 1, 7):
        torch.testing.assert_close(
            with_gradients(compiled)(*inputs(count)), with_gradients(use)(*inputs(count)), equal_nan=True
        )


def test_transforms_around_a_selection():
    def derivatives(function):
        x, *others, w = inputs(7)
        loss = functools.partial(function, x.nan_to_num(0, 0, 0).clamp(-9, 9), *others)
        return torch.func.hessian(loss)(w), torch.func.vmap(loss)(torch.stack([w, -w]))

    def layer(x, m, y, w):
        return F.linear(x[m] * w, w.outer(w), w).tanh().sum() + (x[m] @ w).mean()

    torch.testing.assert_close(derivatives(jit(layer)), derivatives(layer))


def test_an_export_works_on_all_the_rows(tmp_path):
    def function(x, m, y, w):
        return USES["layers"](x, m, y, w), x[m].max(), USES["others"](x, m, y, w), USES["length"](x, m, y, w)

    jit(function).lower(*inputs(7)).export(tmp_path / "reduced")
    exported = sw.Exported.load(tmp_path / "reduced")
    for count in (1, 12):
        torch.testing.assert_close(exported(*inputs(count)), function(*inputs(count)))
    with pytest.raises(RuntimeError, match="no elements"):
        exported(*inputs(0))
    with pytest.raises(sw.Error, match=r"the selection at test_selections.py:\d+ is returned"):
        jit(ROWS["returned"]).lower(*inputs(7)).export(tmp_path / "returned")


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


@pytest.mark.parametrize("number", [lambda n: 1 / float(n), lambda n: n**-0.5, lambda n: math.log(n)])
def test_arithmetic_that_python_refuses_is_refused(number):
    function = jit(lambda x: x * number(len(x[x > 0])))
    torch.testing.assert_close(function(torch.ones(4)), torch.full((4,), number(4)))
    with pytest.raises(sw.Error, match="undefined"):
        function(torch.zeros(4))

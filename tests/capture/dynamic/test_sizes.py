"""Which sizes become symbolic, what a step may do with one, and the guards that this leaves."""

import math

import pytest
import torch
import torch.nn.functional as F

import shardwright as sw

SHAPES = [(4, 6), (7, 9), (2, 13), (5, 3), (3, 3)]


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def programs_for(function, calls, dynamic=True, backend="reference"):
    """Compares each call with eager's, strides included."""
    compiled = sw.jit(function, backend=backend, tune=0, dynamic=dynamic)
    for args in calls:
        args = args if isinstance(args, tuple) else (args,)
        torch.testing.assert_close(compiled(*args), function(*args), check_stride=True)
    return len(compiled._runners)


def written(x):
    y = x.clone()
    y[:, 1:] += x[:, :-1]
    y[-1] = 0
    y[:, x.shape[1] - 2] = x[:, 0]
    return y


USES = {
    "as a number": lambda x: x.sum(1) / x.shape[1] + x.numel() - math.sqrt(x.size(0)),
    "len, int and float": lambda x: x * len(x) + int(x.shape[1]) / float(x.shape[0]),
    "returned": lambda x: (x + 1, x.shape[0] * x.shape[1], x.shape[1] / 2),
    "the smaller side": lambda x: x * min(x.shape),
    "statistics": lambda x: (x.mean(), x.var(0), x.std(), x.softmax(0), F.layer_norm(x, x.shape[1:])),
    "a tensor of it": lambda x: x + torch.tensor(x.shape[1]) + torch.arange(x.shape[1]),
    "from the end": lambda x: x[:, -2:] + x[-1, -1],
    "as an index": lambda x: x[:, x.shape[1] - 1] + x[None, ..., x.shape[1] // 2] + x[len(x) - 2, 1:].sum(),
    "rounded": lambda x: F.pad(x, (0, math.ceil(x.shape[1] / 8) + int(len(x) / 2) + divmod(x.shape[1], 4)[0] + 1)) * 2,
    "pooled": lambda x: F.max_pool1d(torch.cat([x, x], 1), 3, 2),
    "reshaped": lambda x: (x * 2).T.reshape(-1).view(x.shape[0], -1, 1) + 1,
    "joined": lambda x: torch.cat([x, x[:, :1], x], 1) * 2,
    "every other": lambda x: torch.cat([x, x], 1)[:, ::2] * 2,
    "a square mask": lambda x: x @ torch.ones(x.shape[1], x.shape[1], dtype=x.dtype).tril(),
    "padded to a multiple": lambda x: F.pad(x, (0, -x.shape[1] % 4 + 4)).view(len(x), -1, 4).sum(1),
    "upsampled": lambda x: F.interpolate(x[None, None], scale_factor=2.0, mode="bilinear"),
    "written in place": written,
    "a view of the argument": lambda x: x[1:].T,
}


@pytest.mark.parametrize("use", USES)
def test_one_program_serves_every_size(use):
    assert programs_for(USES[use], [drawn(*shape) for shape in SHAPES], backend="c") == 1


def test_a_branch_on_a_size_becomes_a_guard():
    def clipped(x):
        return x[:, :8] * 2 if x.shape[1] > 8 else x + 1

    assert programs_for(clipped, [drawn(3, length) for length in (4, 7, 9, 30, 8, 2, 12)]) == 2


def test_a_test_for_a_multiple_serves_all_multiples():
    def paired(x):
        return x.view(len(x), -1, 2).sum(2) if x.shape[1] % 2 == 0 else -x

    assert programs_for(paired, [drawn(3, length) for length in (4, 10, 5, 6, 9)]) == 2


def test_a_loop_over_a_size_fixes_that_one_alone():
    def stepwise(x):
        return sum(x[:, at] * at for at in range(x.shape[1]))

    assert programs_for(stepwise, [drawn(*shape) for shape in [(4, 3), (6, 3), (5, 2), (9, 3)]]) == 2


def test_sizes_that_were_equal_may_part():
    def outer(x, y):
        return x[:, None] * y

    assert programs_for(outer, [(drawn(a), drawn(b)) for a, b in [(4, 4), (6, 6), (3, 7), (5, 5), (9, 2)]]) == 2


def test_sizes_that_have_to_be_equal_are_still_checked():
    add = sw.jit(lambda x, y: x[1:] + y, dynamic=True, backend="reference")
    for size in (4, 9):
        assert add(torch.ones(size + 1), torch.ones(size)).tolist() == [2] * size
    assert add(torch.ones(4), torch.ones(1)).tolist() == [2] * 3
    with pytest.raises(RuntimeError, match=r"size|broadcast"):
        add(torch.ones(4), torch.ones(7))
    assert len(add._runners) == 2


@pytest.mark.parametrize(
    "cut", [lambda x: x[:, 1:], lambda x: x.T, lambda x: x[:, ::2], lambda x: x[0].expand(x.shape)]
)
def test_an_argument_keeps_its_layout(cut):
    calls = [cut(drawn(*shape)) for shape in [(4, 6), (7, 10), (3, 14)]]
    assert programs_for(lambda x: x.exp().sum(1), calls, backend="c") == 1


def test_by_default_a_size_turns_symbolic_when_it_changes_and_the_rows_with_it():
    shapes = [(4, 6, 5), (4, 6, 5), (4, 9, 5), (7, 3, 5), (2, 8, 5)]
    assert programs_for(torch.exp, [drawn(*shape) for shape in shapes[:2]], dynamic=None) == 1
    assert programs_for(torch.exp, [drawn(*shape) for shape in shapes], dynamic=None) == 2
    assert programs_for(torch.exp, [drawn(*shape) for shape in shapes], dynamic=False) == 4


def test_one_side_of_an_image_takes_the_other_with_it():
    shapes = [(4, 3, 8, 6), (4, 3, 9, 6), (2, 3, 5, 7)]
    assert programs_for(torch.exp, [drawn(*shape) for shape in shapes], dynamic=None) == 2


def test_sizes_zero_and_one_get_programs_of_their_own():
    shapes = [(4, 6), (1, 6), (1, 9), (0, 5), (0, 3), (3, 1), (8, 2)]
    assert programs_for(lambda x: x.squeeze().sum(-1), [drawn(*shape) for shape in shapes]) == 4


def test_a_named_dimension_is_symbolic_from_the_first_call_and_may_pass_its_bound():
    calls = [{"ids": drawn(3, length)} for length in (4, 9, 40)]
    assert programs_for(lambda batch: batch["ids"].sum(1), calls, dynamic={"batch.ids": {-1: 16}}) == 1


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ("yes", "dynamic is None, True, False"),
        ({"x": [1]}, "dynamic is None, True, False"),
        ({"x": {0: 0}}, "dynamic is None, True, False"),
        ({"y": {0: 8}}, "dynamic has 'y', but the call's tensors are x"),
        ({"x": {2: 8}}, "dimension 2, but it has only 2"),
    ],
)
def test_a_bad_option_is_explained(dynamic, message):
    with pytest.raises(sw.Error, match=message):
        sw.jit(lambda x: x + 1, dynamic=dynamic)(drawn(2, 3))


def test_gradients_flow_back_at_every_size():
    def function(x):
        return x.tanh().mean(1)

    compiled = sw.jit(function, backend="reference")
    for x in (drawn(*shape).requires_grad_() for shape in SHAPES[:3]):
        torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, function)))


def previous(module, x):
    last, module.kept = module.kept, x.shape[1]
    return x.sum() / last


def longest(module, x):
    module.kept = max(module.kept, x.shape[1])
    return x.sum() / module.kept


def previous_count(module, x):
    last, module.kept = module.kept, len(x[x > 0]) + 1
    return x.sum() / last


def storing(make):
    def step(module, x):
        module.kept = make(x)
        return x.sum()

    return step


STORES = {
    "previous": (previous, False),
    "longest": (longest, False),
    "previous count": (previous_count, False),
    "a size": (storing(lambda x: x.shape[1]), True),
    "a shape": (storing(lambda x: x.shape), True),
    "a pair": (storing(lambda x: (len(x), x.shape[1])), True),
    "a tensor": (storing(lambda x: x * 2), True),
}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.filterwarnings("error")
def test_a_module_may_keep_a_size(store):
    (step, is_unread), ours, eager = STORES[store], torch.nn.Module(), torch.nn.Module()
    compiled, ours.kept, eager.kept = sw.jit(step, backend="reference"), 1, 1
    for x in (drawn(4, length) for length in (16, 19, 22, 31, 16, 19, 25)):
        torch.testing.assert_close(compiled(ours, x), step(eager, x))
        torch.testing.assert_close(ours.kept, eager.kept)
    assert not is_unread or len(compiled._runners) == 2


def test_a_module_may_keep_a_number_that_it_was_given():
    def step(module, x, weight):
        last, module.kept = module.kept, weight
        return x * last

    compiled, ours, eager = sw.jit(step, backend="reference"), torch.nn.Module(), torch.nn.Module()
    x, ours.kept, eager.kept = drawn(3), 1.0, 1.0
    for weight in (0.5, 0.25, 0.5, 0.75):
        torch.testing.assert_close(compiled(ours, x, weight), step(eager, x, weight))


def test_tensors_that_are_large_enough_to_be_prefetched():
    def function(x):
        return x.sum((0, 1)), x.softmax(2)

    assert programs_for(function, [drawn(4, length, 512) for length in (300, 67)], backend="c") == 1


@pytest.mark.parametrize("function", [lambda x, y: x.sum() + y.sum(), lambda x, y: (x[1:] + y[:, None][1:, 0]).sum()])
@pytest.mark.parametrize("lengths", [(8, 8), (9, 8)])
@pytest.mark.parametrize("larger", ["x", "y"])
def test_every_bound_counts_towards_memory(function, lengths, larger):
    def step(x, y):
        return function(x[: len(y)] if len(x) == len(y) else x[1:], y)

    dynamic = {"x": {0: 16}, "y": {0: 16}} | {larger: {0: 10**8}}
    with pytest.raises(sw.Error, match=r"memory|fit"):
        sw.parallelize(step, dynamic=dynamic, memory="4MiB", backend="reference")(*map(drawn, lengths))

"""Fused patterns match eager PyTorch under `backend="triton"`, however they are tiled."""

import math

import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from tests.backends.triton.rig import TritonBackend, kernels_of, on_each_device
from tests.oracle import assert_same, our_generator, state_of


def with_gradients(function):
    def both(*arguments):
        arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
        result = function(*arguments)
        weights = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 - 3
        leaves = [x for x in arguments if x.requires_grad]
        return result.detach(), *torch.autograd.grad(result, leaves, weights.to(result.dtype) + 0.5)

    return both


def rotary(x, angles):
    first, second = x.transpose(1, 2).chunk(2, -1)
    return x.transpose(1, 2) * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def masked_softmax(x):
    causal = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).tril()
    return x.masked_fill(~causal, -math.inf).softmax(-1)


def batch_norm(x, weight, bias):
    return F.batch_norm(x.permute(0, 3, 1, 2), None, None, weight, bias, training=True).relu()


# Each pattern has the shapes of its operands. A pair of a range and a shape stands for integers.
PATTERNS = {
    "bias_gelu": (lambda x, bias: F.gelu(x + bias), (9, 37), (37,)),
    "swiglu": (lambda x: F.silu(x[:, :21]) * x[:, 21:], (9, 42)),
    "layer_norm": (
        lambda x, y, weight, bias: F.layer_norm(x + y, (19,), weight, bias),
        (11, 19),
        (11, 19),
        (19,),
        (19,),
    ),
    "rms_norm": (lambda x, weight: F.rms_norm(x, (8,), weight, 1e-5), (96, 8), (8,)),
    "group_norm": (lambda x, weight, bias: F.group_norm(x, 2, weight, bias), (3, 6, 5), (6,), (6,)),
    "batch_norm": (batch_norm, (3, 3, 5, 6), (6,), (6,)),
    "masked_softmax": (masked_softmax, (2, 7, 7)),
    "column_softmax": (lambda x: x.softmax(1), (3, 11, 13)),
    "column_sum": (lambda x: x.sum(0), (101, 13)),
    "row_and_column_sums": (lambda x: torch.cat([x.sum(0), x.amax(1), x.sum().view(1)]), (13, 11)),
    "cross_entropy": (lambda x, labels: F.cross_entropy(x, labels, ignore_index=2), (9, 53), (range(53), (9,))),
    "rotary": (rotary, (2, 5, 3, 6), (5, 6)),
    "concatenation": (lambda x, y: torch.cat([x.exp(), y, F.pad(x, (1, 2))], 1), (5, 7), (5, 3)),
    "gather": (lambda x, at: x.gather(1, at) * 2, (5, 9), (range(9), (5, 4))),
    "embedding": (lambda table, at: F.embedding(at, table).tanh(), (11, 6), (range(11), (3, 5))),
    "transpose": (lambda x, y: (y + x.T).contiguous(), (9, 35), (35, 9)),
    "awkward_reshape": (lambda x, y: x.T.reshape(6, 10) * y, (4, 15), (6, 10)),
    "scalars": (lambda x, y: x * y.sum(), (), (1,)),
}
TILINGS = {"first_guess": None, "tiny_tiles": {"rows": 2, "block": 16, "warps": 1}}


def operand(shape, dtype):
    if shape and isinstance(shape[0], range):
        return torch.randint(len(shape[0]), shape[1])
    return torch.randn(shape, dtype=dtype)


def pattern(name, dtype):
    torch.manual_seed(0)
    function, *shapes = PATTERNS[name]
    return with_gradients(function), [operand(shape, dtype) for shape in shapes]


def through_triton(function, arguments, device):
    compiled, moved = sw.jit(function, backend="triton"), [x.to(device) for x in arguments]
    assert kernels_of(compiled, *moved), "nothing was generated, so nothing is tested"
    return [result.cpu() for result in compiled(*moved)]


@pytest.fixture(params=TILINGS)
def tiling(request, monkeypatch):
    """Tiny tiles make small tensors behave as large ones do: long rows, workspace, and rows shared by programs."""
    if TILINGS[request.param]:
        monkeypatch.setattr(TritonBackend, "candidates", lambda self, kernel: [TILINGS[request.param]])


@on_each_device
@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_and_its_gradients_match_eager(name, tiling, device):
    function, arguments = pattern(name, torch.float64)
    torch.testing.assert_close(through_triton(function, arguments, device), function(*arguments), rtol=1e-9, atol=1e-9)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["layer_norm", "cross_entropy", "row_and_column_sums"])
def test_narrow_types_are_as_accurate_as_in_eager(name, dtype, device):
    function, arguments = pattern(name, dtype)
    exact = function(*(x.double() if x.is_floating_point() else x for x in arguments))
    for ours, eager, truth in zip(
        through_triton(function, arguments, device), function(*arguments), exact, strict=True
    ):
        assert ours.dtype == dtype
        assert (ours - truth).abs().max() <= 2 * (eager - truth).abs().max() + torch.finfo(
            dtype
        ).eps * truth.abs().max()


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float32], ids=str)
def test_reductions_are_exact_and_keep_nan(dtype, tiling, device):
    def reductions(x):
        return [reduce(x, dim) for reduce in (torch.amax, torch.amin, torch.sum) for dim in (0, 1)]

    x = (torch.arange(5 * 37).view(5, 37) % 5 - 4).to(dtype)
    if dtype.is_floating_point:
        x[1, 0] = x[2, 36] = math.nan
        x[3], x[4, 20] = -math.inf, math.inf
    torch.testing.assert_close(through_triton(reductions, [x], device), reductions(x), rtol=0, atol=0, equal_nan=True)


@on_each_device
def test_rows_longer_than_any_tile(device):
    function, arguments = pattern("cross_entropy", torch.float64)
    arguments = [torch.randn(3, 20011, dtype=torch.float64), torch.tensor([20010, 0, 4096])]
    torch.testing.assert_close(through_triton(function, arguments, device), function(*arguments), rtol=1e-9, atol=1e-9)


@on_each_device
def test_dropout_draws_the_bits_of_our_generator(device):
    function, x = with_gradients(lambda x: F.dropout(x, 0.3)), torch.randn(7, 45, dtype=torch.float64)
    torch.manual_seed(1)
    actual = through_triton(function, [x], device)
    torch.manual_seed(1)
    with our_generator():
        torch.testing.assert_close(actual, function(x), rtol=1e-12, atol=0)


def adamw_step(model, optimizer, gradients):
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient * 0.5
    optimizer.step()
    optimizer.zero_grad()


def after_adamw(step, device):
    torch.manual_seed(0)
    model = torch.nn.Linear(13, 7).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    for _ in range(3):
        step(model, optimizer, [torch.randn(parameter.shape).to(device) for parameter in model.parameters()])
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
    return {name: tensor.cpu() for name, tensor in state_of(model, optimizer).items()}


@on_each_device
def test_adamw_updates_in_place_and_rounds_as_the_c_back_end_does(device):
    state = after_adamw(sw.jit(adamw_step, backend="triton"), device)
    assert_same(state, after_adamw(adamw_step, "cpu"), tolerance=1e-6)
    assert_same(state, after_adamw(sw.jit(adamw_step, backend="c"), "cpu"), tolerance=0)

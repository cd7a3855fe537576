"""The corners of PyTorch's semantics, and what is refused because it cannot be kept."""

import functools

import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from shardwright.ir import Kind, Program, Value, interpret
from shardwright.ops.lowering import lowering_for
from tests.ops.cases import reals, type_of
from tests.ops.corners import GROUPS
from tests.ops.trials import BREADTH, check


@pytest.mark.parametrize("backend", ["reference", "c", "triton"])
@pytest.mark.parametrize("group", GROUPS)
def test_corners(group, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    trials = group()
    assert [trial.label for trial in trials if trial.expected is None] == []
    check(trials if backend == "reference" or len(trials) <= 10 * BREADTH else trials[::7], backend)


def test_an_argument_with_a_conjugation_or_a_negation_pending():
    double, z = sw.jit(lambda x: x * 2), reals(4) * (1 + 2j)
    for x in (z, z.conj(), z.imag):
        assert torch.equal(double(x), x * 2)
    with pytest.raises(sw.Error, match="resolve_neg"):
        double(z.conj().imag)


def test_a_number_that_decides_a_shape_is_guarded():
    ramp = sw.jit(lambda stop, step: torch.arange(0, stop, step), backend="reference")
    for stop, step in [(3, 1), (5, 1), (5, 2), (1.0, 0.25), (2.0, 0.25)]:
        assert torch.equal(ramp(stop, step), torch.arange(0, stop, step))


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda z, w: torch.view_as_real((z.conj() * w).exp() + 1j), [reals(4, 6) * (1 + 2j), reals(6)]),
        (lambda x: torch.view_as_complex(x).to(torch.complex64).abs(), [reals(4, 3, 2)]),
        (lambda x: torch.polar(x, x) / torch.complex(x, x), [reals(4, 6)]),
        (lambda x, y: torch._foreach_lerp_([x], [y], 0.5), [reals(4, 6), reals(4, 6)]),
        (lambda x, order: (torch.linalg.vector_norm(x, order, 1), x.std(1, correction=order)), [reals(4, 6), 3]),
        (lambda x: F.conv_transpose1d(x, x[:, :, None], stride=2, output_padding=1), [reals(4, 4)]),
        (lambda x: torch.ops.aten.hardtanh_backward(x, x, -0.5, 0.5), [reals(4, 6)]),
        (lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1).cumsum(0), [reals(2, 3, 3, 4)]),
        (lambda x: (F.instance_norm(x), F.rms_norm(x, [6])), [reals(4, 3, 6)]),
    ],
)
def test_these_do_not_run_whole(function, args):
    program = sw.jit(function).lower(*args).program
    assert program.nodes
    assert [node for node in program.nodes if node.op.kind is Kind.LIBRARY and not node.signature.splittable] == []


@pytest.mark.parametrize(
    ("function", "fallible"),
    [
        (lambda x: (x.hypot(x), x.cumsum(0), x.sort(), x.topk(2), x.flip(0), x.prod(0), x.median(0)), False),
        (lambda x: (F.pad(x, (1, 1), "reflect"), F.max_pool2d(x[None], 2), F.unfold(x[None], 2)), False),
        (lambda x: (F.conv1d(x, x[..., None]), torch.fft.rfft(x), torch.cdist(x, x), torch.randperm(3)), False),
        (lambda x: x.take(x.long()), True),
        (lambda x: x.put(x.long(), x), True),
        (lambda x: torch.linalg.cholesky(x), True),
        (lambda x: torch.linalg.svdvals(x), True),
        (lambda x: torch.multinomial(x, 2), True),
        (lambda x: torch.histc(x), True),
        (lambda x: torch._assert_async(x.sum() > 0), True),
    ],
)
def test_only_ops_that_check_values_hold_updates_back(function, fallible):
    nodes = sw.jit(function).lower(reals(4, 4)).program.nodes
    assert any(node.op.kind is Kind.LIBRARY for node in nodes)
    assert any(node.op.may_raise for node in nodes) == fallible


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_a_gpu_librarys_batch_norm_means_what_the_native_one_means(library):
    forward, backward = (getattr(torch.ops.aten, f"{library}_batch_norm{end}") for end in ("", "_backward"))

    def by_library(x, gradient, weight, bias, *running):
        y, *saved = forward(x, weight, bias, *running, True, 0.1, 1e-5)
        return y, *backward(x, gradient, weight, *running, *saved[:2], 1e-5, *saved[2:]), *running

    def native(x, gradient, weight, bias, *running):
        y, *saved = torch.native_batch_norm(x, weight, bias, *running, True, 0.1, 1e-5)
        gradients = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, *running, *saved, True, 1e-5, [True] * 3
        )
        return y, *gradients, *running

    args = [reals(4, 3, 2, 2), reals(4, 3, 2, 2), reals(3), reals(3), reals(3), reals(3).abs()]
    expected = native(*(x.clone() for x in args))
    torch.testing.assert_close(sw.jit(by_library, backend="reference")(*args), expected)


@pytest.mark.parametrize("eps", [None, 0.1])
def test_the_gpus_fused_rms_norm(eps):
    x, weight = reals(2, 3, 4), reals(3, 4)
    inputs, lowering = [Value(type_of(x)), Value(type_of(weight))], lowering_for(torch.ops.aten._fused_rms_norm.default)
    program = Program.of(inputs, lowering(None, inputs[0], [3, 4], inputs[1], eps))
    torch.testing.assert_close(interpret(program, [x, weight]), torch.ops.aten._fused_rms_norm(x, [3, 4], weight, eps))


def test_a_memo_of_index_tables_keeps_no_traced_tensor():
    order = functools.lru_cache(lambda size: (torch.arange(size).flip(0),))

    def step(x):
        (x[order(len(x))[0]] * torch.arange(3)).sum().backward()

    x = reals(3).requires_grad_()
    sw.jit(step, backend="reference")(x)
    step(x)
    assert x.grad.tolist() == [4, 2, 0]


def _penalty(function):
    def step(x):
        (gradient,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
        gradient.square().sum().backward()

    return step


def _recurrent(x):
    return torch.rnn_tanh(x[None], x[None, :, :3], [x, x[:, :3]], False, 1, 0.0, True, False, False)[0]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[0].expand(2, 4).add_(x[:2]), sw.Error, "test_corners.py.*expanded tensor"),
        (lambda x: x.clone().resize_(20).sum(), sw.Error, "test_corners.py.*lies in memory"),
        (lambda x: x.clone().set_(x), sw.Error, "other memory"),
        (lambda x: x.to_sparse(), sw.Error, "test_corners.py"),
        (lambda x: F.embedding(x.long().abs(), x.requires_grad_(), sparse=True).sum().backward(), sw.Error, "sparse"),
        (lambda x: torch.rand(3, generator=torch.default_generator), sw.Error, "its own generator"),
        (lambda x: x[x.long() + 3], IndexError, "out of range"),
        (lambda x: 1 // x.long(), RuntimeError, "ZeroDivisionError"),
        (lambda x: x.scatter(1, x.long() + 4, 1.0), IndexError, "out of range"),
        (lambda x: F.binary_cross_entropy(x, x.sigmoid()), RuntimeError, "input should be between 0 and 1"),
        (lambda x: F.binary_cross_entropy(x.sigmoid(), x.sqrt()), RuntimeError, "target should be between 0 and 1"),
        (lambda x: F.one_hot(x.long(), 5), IndexError, "out of range"),
        (lambda x: x.index_copy(1, x[0].long() - 2, x), IndexError, "out of range"),
        (lambda x: F.grouped_mm(x, x.T[None]), RuntimeError, "int32 offsets"),
        (_penalty(lambda x: F.scaled_dot_product_attention(x, x, x)), sw.Error, "second derivative"),
        (_penalty(_recurrent), sw.Error, "second derivative"),
        (torch.bernoulli, RuntimeError, "between 0 and 1"),
        (lambda x: torch._foreach_add([x, x], [x]), RuntimeError, "length|same number"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        sw.jit(function, backend="reference", fullgraph=True)(reals(3, 4))

"""Calls that PyTorch's samples lack: extreme values, mixed dtypes, aliasing, and ops with no samples of their own."""

import itertools
import math
import operator

import torch
import torch.nn.functional as F

from tests.ops.cases import picks, reals, whole_numbers
from tests.ops.trials import Trial

aten = torch.ops.aten

EXTREMES = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-20, 80, -80, math.inf, -math.inf, math.nan])


def named(**calls):
    return [Trial(label, function, tuple(args)) for label, (function, *args) in calls.items()]


def extreme_values():
    unary = [torch.relu, torch.sign, torch.round, torch.frac, torch.rsqrt, torch.sigmoid, torch.nan_to_num, F.silu]
    unary += [F.elu, F.hardtanh, F.leaky_relu, F.softplus, torch.isinf, torch.isfinite, torch.Tensor.bool]
    unary += [lambda x, p=p: x**p for p in (0, 0.5, -0.5, -1, -2, 3, 2.5)]
    binary = [torch.maximum, torch.minimum, torch.fmod, torch.remainder, torch.pow, torch.atan2, torch.div, torch.le]
    binary += [torch.clamp_min, torch.logical_xor, torch.xlogy]
    rows = [torch.amax, torch.argmax, torch.argmin, torch.min, torch.sum, torch.any, torch.logsumexp, torch.softmax]
    pairs = torch.cartesian_prod(EXTREMES, EXTREMES)
    return [
        Trial("unary", lambda x: [op(x) for op in unary], (EXTREMES,)),
        Trial("binary", lambda x, y: [op(x, y) for op in binary], (EXTREMES[:, None], EXTREMES)),
        Trial("rows", lambda x: [op(x, 1) for op in rows], (pairs,)),
    ]


def integer_limits():
    def arithmetic(x, y):
        divisor = torch.where((y == 0) | (y == -1), 3, y)
        quotients = [x // divisor, x % divisor, x.fmod(divisor), x.div(divisor, rounding_mode="trunc")]
        return [x + y, x * y, -x, x.abs(), ~x, x << y, x >> y, (x + y) < x, x.sign(), x.sum(), *quotients]

    def values(dtype):
        limits = torch.iinfo(dtype)
        return torch.tensor([limits.min, limits.max, 0, 1, -1, 7, -7, limits.bits - 1, limits.bits]).to(dtype)

    dtypes = torch.uint8, torch.int8, torch.int32, torch.int64
    return [Trial(str(dtype), arithmetic, (values(dtype)[:, None], values(dtype))) for dtype in dtypes]


def promotion():
    def mixed(x, y):
        return [x + y, x * y, x / y, x < y, torch.where(x > 0, x, y), y - x if x.dtype != torch.bool else x]

    dtypes = torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64
    vectors = [(reals(6) * 5).to(torch.int64 if dtype == torch.uint8 else dtype).to(dtype) for dtype in dtypes]
    others = [vectors[1], vectors[3], torch.tensor(2.3, dtype=torch.float64), torch.tensor(3), 2.3, 3]
    return [
        Trial(f"{x.dtype} and {y!r}", mixed, (x, y), variable_numbers=True)
        for x, y in itertools.product(vectors, others)
    ]


def scalars_and_out():
    def number_in_a_tensor(x, scale, integers):
        return integers * torch.full_like(x, scale), integers > torch.full_like(x, scale)

    double = torch.zeros(7, dtype=torch.float64)
    return [
        Trial("a filled number", number_in_a_tensor, (reals(), 1 - 1e-12, picks(3, 5)), variable_numbers=True),
        *named(
            loss_scale=(lambda x, scale: (x * scale, x / scale), reals(6).half() / 4, torch.tensor(65536.0)),
            wider_in_place=(torch.Tensor.mul_, reals(6).half(), reals(6)),
            comparison_in_place=(torch.Tensor.gt_, reals(6), reals(6)),
            range_out=(lambda out: torch.arange(0, 0.65, 0.1, out=out), double),
            full_out=(lambda out: torch.full((7,), 0.1, out=out), double),
            sum_out=(lambda x, out: torch.sum(x, 0, out=out), reals(9, 7).half() * 40_000, double),
            growing_out=(lambda x: torch.add(x, 1, out=x.new_empty(0)), reals(2, 3)),
            strided_out=(lambda x, out: torch.sin(x, out=out[:, 1]), reals(3), reals(3, 2)),
            shifts=(lambda x, y: (x << 2, x >> y, operator.ilshift(x, y)), whole_numbers(5), picks(4, 5)),
        ),
    ]


def aliasing():
    def through_conjugate(z):
        z.conj()[1:].mul_(1 + 2j)
        z.conj().imag.add_(1)
        return z.conj() @ z, z.conj().imag * 2

    def rotate(x, turns):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(1, (-1, 2))) * turns).flatten(1)

    def through_an_empty_view(x):
        empty = x[2:2].reshape(0, 5)
        x.add_(1)
        return empty.add_(1), x

    z = torch.complex(reals(4), reals(4))
    return [
        Trial("rotation", rotate, (reals(3, 8), z), backward=True),
        *named(
            through_conjugate=(through_conjugate, z),
            row_of_expansion=(lambda x: x.expand(3, 4)[2].mul_(2), reals(4)),
            filled_expansion=(lambda x: x[:2].expand(3, 2).fill_(7), reals(4)),
            diagonal=(lambda x: x.diagonal().neg_(), reals(3, 3).T),
            empty=(through_an_empty_view, reals(4)),
            bits=(lambda x: (x.T + 1).T.contiguous().view(torch.int32), reals(3, 4)),
            transposed_memory=(lambda x: torch.as_strided_copy(x.T * 2, (2, 2), (1, 3), 1), reals(3, 4)),
            masked_assignment=(lambda x: operator.setitem(x, x > 0, 0.5), reals(3, 4)),
            repeated_indices=(lambda x, i: x[i, i] * x[i].sum(1), reals(3, 4), picks(3, 7) - 3),
        ),
    ]


def lists():
    def each(xs, ys):
        torch._foreach_lerp_(xs, ys, 0.25)
        torch._foreach_addcmul_(xs, ys, ys, [0.5, -2.0])
        torch._foreach_add_(xs, ys, alpha=3.0)
        torch._foreach_maximum_(ys, 0.125)
        torch._foreach_mul_(xs, xs[0].sum())
        results = torch._foreach_norm(xs, 1), torch._foreach_pow(2.0, ys), torch._foreach_addcdiv(xs, xs, ys, 2.0)
        return results, torch._foreach_sqrt(ys), torch._foreach_max(xs), torch._foreach_copy_(ys, xs)

    def in_order(x, y):
        torch._foreach_add_([x, x[1:], y], [y, y[1:], x])

    def unscale(x, found):
        torch._amp_foreach_non_finite_check_and_unscale_([x], found, torch.full((1,), 0.5))

    return named(
        each=(each, [reals(3), reals(2, 2)], [reals(3), reals(2, 2)]),
        in_order=(in_order, reals(3), reals(3)),
        packed=(lambda x, s: torch._foreach_addcmul_([x], [x], [x], s), reals(3), reals(1)),
        unscale=(unscale, EXTREMES, torch.zeros(1)),
    )


def without_samples():
    x = reals(3, 4)
    return [
        Trial("alias", aten.alias, (x,), backward=True),
        Trial("weight norm", torch._weight_norm, (x, reals(3, 1)), backward=True),
        Trial("indexing", lambda x, i: x[:, i], (x, picks(4, 2, 5)), backward=True),
        Trial("bags", lambda i, x: F.embedding_bag(i.T, x), (picks(3, 2, 5), x), backward=True),
        Trial("pixel labels", F.nll_loss, (reals(2, 3, 2, 2), picks(3, 2, 2, 2)), backward=True),
        Trial("masked scatter", lambda x, y: x.masked_scatter(x > 0, y), (x, reals(12)), backward=True),
        *named(
            counts=(lambda x: (x.relu().count_nonzero(), x.relu().count_nonzero([1])), x),
            ignored_labels=(F.cross_entropy, x, torch.full((3,), -100)),
            constants=(lambda x: x * torch.tensor([1.0, 2, 3, 4]) + aten.lift_fresh_copy(x), x),
            zero_tensor=(lambda x: x + aten._efficientzerotensor([4]), x),
            other_views=(lambda x: (aten._reshape_alias(x, [12], [1]), aten.unsafe_split_with_sizes(x, [1, 2])), x),
            put=(lambda x, i: aten._index_put_impl(x, [i], x[:2], True), x, picks(3, 2)),
            one_hot=(F.one_hot, picks(4, 2, 3), 5),
            fills=(lambda x, i: (x.index_fill(1, i, 2.5), x.index_fill(-1, i, x.sum())), x, picks(8, 3) - 4),
            scaled_places=(lambda x, i: x.scatter(1, i, 2.5, reduce="multiply"), x, picks(4, 3, 2)),
            empties=(lambda x: [y.fill_(2) for y in _empties(x)], x),
        ),
    ]


def layers():
    def grouped(x, y, ends):
        return F.grouped_mm(x, y, offs=ends)

    def recurrent(kind, **options):
        layer = kind(3, 4, **options).double()
        run, weights = getattr(torch, layer.mode.lower()), layer.parameters()
        depth, first = layer.num_layers * (1 + layer.bidirectional), 5 if layer.batch_first else 2
        states = [reals(depth, first, layer.proj_size or 4), reals(depth, first, 4)]
        settings = layer.bias, layer.num_layers, 0.0, True, layer.bidirectional, layer.batch_first
        arguments = reals(5, 2, 3), states if layer.mode == "LSTM" else states[0], [reals(*x.shape) for x in weights]
        return Trial(f"{layer}", lambda *tensors: run(*tensors, *settings), arguments, backward=True)

    def in_inference_mode(x, weight):
        with torch.inference_mode():
            y = F.linear(x, weight).reshape(2, -1).softmax(-1)
        return y.clone()

    ends, attention = torch.tensor([3, 3, 8], dtype=torch.int32), F.scaled_dot_product_attention
    rows, stack = reals(8, 4).float(), reals(3, 4, 12).float()
    return [
        Trial("grouped rows", grouped, (rows, stack, ends), backward=True),
        Trial("grouped columns", grouped, (stack.mT, rows.T, ends), backward=True),
        Trial("grouped sums", grouped, (rows.T, reals(8, 12).float(), ends)),
        Trial("grouped stacks", grouped, (stack, stack.mT, None), backward=True),
        recurrent(torch.nn.LSTM, num_layers=2, bidirectional=True, proj_size=2),
        recurrent(torch.nn.GRU, num_layers=2, batch_first=True, bias=False),
        recurrent(torch.nn.RNN, nonlinearity="relu"),
        Trial("learned mask", attention, (*(reals(2, 2, 3, 4) for _ in "qkv"), reals(2, 1, 3)), backward=True),
        Trial("restrided", lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1), (reals(2, 3, 3, 4),), {}, True),
        Trial("inference mode", in_inference_mode, (reals(2, 3, 4), reals(5, 4))),
    ]


def _empties(x):
    strided = torch.empty_strided((2, 3), (1, 2)), x.new_empty_strided((2, 3), (1, 2))
    return torch.empty(2), torch.empty_like(x.T), x.new_empty(3), torch.empty_permuted((2, 3), (1, 0)), *strided


GROUPS = [extreme_values, integer_limits, promotion, scalars_and_out, aliasing, lists, without_samples, layers]

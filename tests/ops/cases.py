"""One table of small programs that between them use every primitive, with inputs of distinct values and mixed sign."""

import math
import re

import torch

from shardwright.ir import Node, Program, Type, Value
from shardwright.ops import elementwise as e
from shardwright.ops import library, views
from shardwright.ops.attention import Attention, AttentionGradient
from shardwright.ops.checks import PASSED, Assert, Assume, CheckIndices, CheckStatus, check_divisor
from shardwright.ops.contractions import GroupedMatmul, GroupedOuter
from shardwright.ops.custom import Custom, Declaration
from shardwright.ops.indexing import gather, scatter_sum
from shardwright.ops.lowering import aten, lowering_for
from shardwright.ops.random import counters, random_bits
from shardwright.ops.recurrent import Recurrence, RecurrenceGradient
from shardwright.ops.reductions import reduce
from shardwright.ops.selections import Nonzero
from shardwright.ops.views import Strided, StridedWrite

CASES = {}
"""By name: a program, and its inputs."""


def whole_numbers(*shape):
    """Distinct, shuffled, of both signs, and never zero."""
    count = math.prod(shape)
    shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(len(CASES) + count + next(_seeds)))
    return (2 * shuffled - count // 2 * 2 + 1).view(shape)


_seeds = iter(range(1 << 30))


def reals(*shape):
    return whole_numbers(*shape).double() * (1.37 / math.prod(shape))


def picks(size, *shape):
    return whole_numbers(*shape) // 2 % size


def type_of(tensor):
    return Type(tuple(tensor.shape), tensor.dtype)


def case(name, build, *tensors):
    inputs = [Value(type_of(tensor)) for tensor in tensors]
    built = build(*inputs)
    assert name not in CASES
    CASES[name] = Program.of(inputs, [built] if isinstance(built, Value) else list(built)), tensors


def aten_case(op, *args, label="", **kwargs):
    """The op's lowering, or else the call of PyTorch's own kernel."""
    eager = op(*args, **kwargs)
    types = [type_of(x) for x in (eager if isinstance(eager, tuple) else [eager])]

    def build(*inputs):
        values = iter(inputs)
        arguments = [next(values) if isinstance(x, torch.Tensor) else x for x in args]
        if lowering_for(op) is None:
            return library.call(op, arguments, kwargs, types).results
        return lowering_for(op)(types if isinstance(eager, tuple) else types[0], *arguments, **kwargs)

    case(f"{op} {label}".strip(), build, *[x for x in args if isinstance(x, torch.Tensor)])
    return eager


def _elementwise():
    integral = [e.quotient, e.bitwise_and, e.bitwise_or, e.bitwise_xor, random_bits]
    binary = [e.add, e.sub, e.mul, e.div, e.maximum, e.minimum, e.fmod, e.atan2, e.power]
    unary = [e.neg, e.absolute, e.sqrt, e.floor, e.ceil, e.trunc, e.nearest, e.sigmoid, e.erf, e.erfc, e.lgamma]
    unary += [e.exp, e.exp2, e.expm1, e.log, e.log2, e.log10, e.log1p, e.sin, e.cos, e.tan, e.asin, e.acos, e.atan]
    for op in [*unary, e.sinh, e.cosh, e.tanh, e.asinh, e.acosh, e.atanh]:
        case(op.name, op, reals(2, 6))
    for op in [*binary, e.eq, e.ne, e.lt, e.le, e.gt, e.ge]:
        case(op.name, op, reals(2, 6), reals(1, 6))
    for op in integral:
        case(op.name, op, whole_numbers(2, 6), whole_numbers(2, 1))
    for op in (e.shift_left, e.shift_right):
        case(op.name, op, whole_numbers(2, 6), picks(5, 2, 6))
    case("where", e.where, reals(2, 1) > 0, reals(2, 6), reals(1, 6))
    case("scaling", lambda x: [e.mul(x, -2.5), e.mul(3, x), e.div(x, 3), e.add(x, 1)], reals(2, 6))
    case("product of integers", e.mul, whole_numbers(2, 6), whole_numbers(2, 6))
    case("arithmetic on booleans", lambda x, y: [e.add(x, y), e.mul(x, y)], reals(2, 6) > 0, reals(2, 6) > 0)
    case("cast", lambda x: [e.cast(x, torch.int32), e.cast(x, torch.float32)], reals(2, 6) * 4)
    case("assumed flag", lambda flag: Assume(0)(flag.type, flag), torch.tensor(True))
    case("asserted flag", lambda flag: Assert("false")(flag.type, flag), torch.tensor(True))
    case("positions", lambda x: Node(op := Nonzero(5, finds=False), [x], op.types(x)).results, reals(2, 6) > 0)
    case("statuses", lambda x: CheckStatus((CheckIndices(0, 5),) * 2)(x.type, x), torch.full((2,), PASSED))
    case("size", lambda x: e.add(x, e.SizeOf(5)(x.type)), torch.tensor(2))
    case("checked divisor", check_divisor, whole_numbers(2, 3))


def _views():
    for old, new in [
        ((4, 6), (24,)),
        ((12, 2), (2, 3, 4)),
        ((2, 3, 5), (3, 2, 5)),
        ((3, 1, 4), (1, 6, 2)),
        ((1,), ()),
    ]:
        case(f"reshape {old} to {new}", lambda x, new=new: views.reshape(x, new), reals(*old))
    case("permute", lambda x: views.permute(x, (2, 0, 1)), reals(2, 3, 4))
    case("broadcast", lambda x, y: [views.broadcast(z, (4, 3)) for z in (x, y)], reals(1, 3), reals())
    case("slice", lambda x: [views.take_slice(x, 1, 1, 3, 2), views.take_slice(x, 1, 4, 4)], reals(4, 8))
    case("concatenate", lambda x, y: views.concatenate([x, y, x], 1), reals(4, 2), reals(4, 1))
    case("stack", lambda x, y: views.concatenate([x, y], 0), reals(4, 3), reals(4, 3))
    case("strided", lambda x: Strided((1, 3), 2)(Type((2, 3), x.dtype), x), reals(12))
    case("strided write", lambda x, y: StridedWrite((1, 3), 2)(x.type, x, y), reals(12), reals(2, 3))
    case("counters", lambda: counters((2, 3)))


def _reductions_and_lookups():
    for reduction in ("sum", "max", "min"):
        case(reduction, lambda x, r=reduction: reduce(r, x, [0, 2]), reals(2, 3, 4))
        case(f"{reduction} of integers", lambda x, r=reduction: reduce(r, x, [1]), whole_numbers(3, 2))
    case("any and all", lambda x: [reduce(r, x, [1]) for r in ("max", "min")], torch.ones(3, 2).tril(-1).bool())
    case("gather", lambda x, i: gather(x, 1, i), reals(2, 6), picks(7, 2, 4) - 1)
    case("gather from one", lambda x, i: gather(x, 1, i), reals(2, 1), picks(2, 2, 3) - 1)
    case("gather one", lambda x, i: gather(x, 0, i), reals(6, 2), torch.tensor([[4]]))
    case("gather booleans", lambda x, i: gather(x, 0, i), reals(6, 1) > 0, picks(6, 3, 2))
    case("scatter", lambda x, i: scatter_sum(x, 1, i, 6), reals(2, 4), picks(7, 2, 4) - 1)
    case("scatter rows", lambda x, i: scatter_sum(x, 0, i, 4), reals(7, 2), picks(5, 7, 1) - 1)
    case("scatter to one", lambda x, i: scatter_sum(x, 0, i, 1), reals(3, 2), picks(2, 3, 1) - 1)
    aten_case(aten.embedding.default, reals(6, 2), picks(6, 2, 2))


def _products():
    aten_case(aten.mm.default, reals(4, 6), reals(6, 3))
    aten_case(aten.bmm.default, reals(2, 3, 2), reals(2, 2, 1))
    rows = torch.tensor([0, 0, 3, 1, 0, -1])
    case("grouped", lambda *xs: GroupedMatmul()(Type((6, 3), xs[0].dtype), *xs), reals(6, 2), reals(4, 2, 3), rows)
    case("outer", lambda *xs: GroupedOuter()(Type((4, 2, 3), xs[0].dtype), *xs), reals(6, 2), reals(6, 3), rows)
    for label, image, weight, groups, transposed in [
        ("plain", (2, 4, 5, 4), (3, 4, 3, 2), 1, False),
        ("grouped", (2, 4, 5), (6, 2, 3), 2, False),
        ("depthwise", (1, 4, 4, 4), (4, 1, 3, 3), 4, False),
        ("transposed", (2, 4, 3), (4, 3, 3), 2, True),
    ]:
        x, w, options = reals(*image), reals(*weight), ([2], [1], [1], transposed, [0], groups)
        y = aten_case(aten.convolution.default, x, w, None, *options, label=label)
        arguments = reals(*y.shape), x, w, [y.shape[1]], *options, [True] * 3
        aten_case(aten.convolution_backward.default, *arguments, label=label)


def _attention(label, *, heads=4, width=3, causal=False, dropout=0.0, mask=None, learned=False):
    def build(query, key, value, gradient, *extras):
        options = causal, 0.7, dropout, mask is not None
        extras = [*extras, counters(query.shape[:3])] if dropout else extras
        types = [gradient.type, Type(query.shape[:3], query.dtype)]
        results = Node(Attention(*options), [query, key, value, *extras], types).results
        operands = [query, key, value, *results, gradient, *extras]
        types = [x.type for x in (query, key, value, *extras[:learned])]
        return Node(AttentionGradient(*options, learned), operands, types).results

    tensors = [reals(2, heads, 3, 3), reals(2, 2, 5, 3), reals(2, 2, 5, width), reals(2, heads, 3, width)]
    extras = ([reals(*mask)] if mask else []) + ([torch.tensor(12345)] if dropout else [])
    case(f"attention {label}", build, *tensors, *extras)


def _recurrence():
    def build(*values):
        inputs, gradients, options = values[:5], values[5:], ("lstm", False, False)
        results = Node(Recurrence(*options), inputs, [x.type for x in gradients]).results
        return results + Node(RecurrenceGradient(*options), values, [x.type for x in inputs]).results

    shapes = [(3, 4, 3), (1, 4, 2), (1, 4, 2), (8, 3), (8, 2), (3, 4, 2), (1, 4, 2), (1, 4, 2)]
    case("recurrence", build, *(reals(*shape) for shape in shapes))


def _resampling():
    for op in library._UPSAMPLINGS:
        rank = int(re.search(r"(\d)d", op.__name__)[1])
        small, large, corners = (2, 3, *[2] * rank), (2, 3, *[3] * rank), [False] * ("nearest" not in op.__name__)
        if op.__name__.endswith("_backward"):
            aten_case(op.default, reals(*large), large[2:], small, *corners)
        else:
            aten_case(op.default, reals(*small), large[2:], *corners)
    x, grid, window = reals(3, 2, 3, 3), reals(3, 2, 2, 2), ([2, 2], [1, 1], [0, 0], [1, 1])
    y = aten_case(aten.grid_sampler_2d.default, x, grid, 0, 0, False)
    aten_case(aten.grid_sampler_2d_backward.default, y, x, grid, 0, 0, False, [True, True])
    for label, image in (("batched", x), ("unbatched", x[0])):
        patches = aten_case(aten.im2col.default, image, *window, label=label)
        aten_case(aten.col2im.default, patches, [3, 3], *window, label=label)
    spectrum = aten_case(aten._fft_r2c.default, reals(3, 4), [1], 0, True)
    aten_case(aten._fft_c2c.default, spectrum, [0], 0, True)
    aten_case(aten._fft_c2r.default, spectrum, [1], 0, 4)


def _library():
    for rank in (1, 2, 3):
        for label, batch in (("batched", (2, 3)), ("unbatched", (3,))):
            x, window = reals(*batch, *[4] * rank), [2] * rank
            pads = [(f"{name}_pad{rank}d", [[1] * 2 * rank]) for name in ("reflection", "replication")]
            pools = [
                (f"max_pool{rank}d_with_indices", [window, [1] * rank, [0] * rank, [1] * rank, False]),
                (f"avg_pool{rank}d", [window, [1] * rank, [0] * rank, False, True, None]),
                (f"_adaptive_avg_pool{rank}d", [window]),
                (f"adaptive_max_pool{rank}d", [window]),
            ]
            for name, options in pads + pools * (rank > 1):
                made = aten_case(getattr(aten, name).default, x, *options, label=label)
                y, *indices = made if isinstance(made, tuple) else [made]
                options = [] if "adaptive" in name else options
                backward = getattr(aten, f"{name}_backward").default
                aten_case(backward, reals(*y.shape), x, *options, *indices, label=label)
    for op in (aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.sort):
        aten_case(op.default, reals(3, 3, 2), 1)
    aten_case(aten.sort.stable, reals(3, 3, 2), stable=True, dim=0)
    aten_case(aten.topk.default, reals(3, 3, 2), 3, 0)
    aten_case(aten.flip.default, reals(3, 3, 2), [0, -1])
    aten_case(aten.scatter.src, reals(3, 4), 1, reals(3, 4).argsort(1), reals(3, 4))
    aten_case(aten.scatter.value, reals(3, 4), 1, picks(4, 2, 2), 0.5)
    aten_case(aten.scatter_reduce.two, reals(3, 4), 1, picks(4, 3, 2), reals(3, 2), "amax")
    aten_case(aten.hypot.default, reals(3, 4), reals(4))
    aten_case(aten.polar.default, reals(3, 4), reals(3, 4))
    aten_case(aten.view_as_real.default, aten_case(aten.view_as_complex.default, reals(3, 2, 2)))
    aten_case(aten.linalg_cross.default, reals(2, 3), reals(2, 3))


def _custom():
    def build(x, y):
        call = library.call(aten.kron.default, [x, y], {}, [Type((6,), x.dtype)])
        return Custom(call.op, Declaration("a, b -> (a b)", "", "sum", 1), ())(call.result.type, x, y)

    case("custom", build, reals(2), reals(3))


_custom()
_elementwise()
_views()
_reductions_and_lookups()
_products()
_attention("with shared heads")
_attention("causal", heads=2, causal=True)
_attention("masked", mask=(2, 1, 3, 5))
_attention("with wider values", heads=2, width=2, mask=(1, 2, 1, 5))
_attention("with dropout", dropout=0.4)
_attention("with a learned mask", mask=(1, 4, 3, 5), learned=True)
_recurrence()
_resampling()
_library()

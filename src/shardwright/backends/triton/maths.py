"""The functions that generated kernels call. Each elementwise primitive that is no operator has one of its name.

Transcendental functions come from libdevice, as those of PyTorch's own CUDA kernels do. Triton's `tl.exp`, `tl.sqrt`
and `/` are approximations in float32, so they are not used.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

exp, exp2, expm1, pow = libdevice.exp, libdevice.exp2, libdevice.expm1, libdevice.pow
log, log2, log10, log1p = libdevice.log, libdevice.log2, libdevice.log10, libdevice.log1p
sin, cos, tan = libdevice.sin, libdevice.cos, libdevice.tan
asin, acos, atan, atan2 = libdevice.asin, libdevice.acos, libdevice.atan, libdevice.atan2
sinh, cosh, tanh = libdevice.sinh, libdevice.cosh, libdevice.tanh
asinh, acosh, atanh = libdevice.asinh, libdevice.acosh, libdevice.atanh
erf, erfc, lgamma = libdevice.erf, libdevice.erfc, libdevice.lgamma
floor, ceil, trunc, round, fmod = libdevice.floor, libdevice.ceil, libdevice.trunc, libdevice.rint, libdevice.fmod


@triton.jit
def neg(x):
    return x * -1 if x.dtype.is_floating() else -x  # Some versions of Triton take `-x` for `0 - x`, which loses -0.


@triton.jit
def abs(x):
    return tl.abs(x)


@triton.jit
def div(x, y):
    return tl.div_rn(x, y) if x.dtype == tl.float32 else x / y


@triton.jit
def sqrt(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def sigmoid(x):
    one = tl.full([], 1, x.dtype)
    return div(one, one + exp(-x))


@triton.jit
def maximum(x, y):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x, y):
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def quotient(x, y):
    """Rounds towards zero. Dividing by 0, or the lowest integer by -1, is undefined in LLVM, so neither is done."""
    negates = y.to(tl.int64) == -1
    return tl.where(negates, -x, x // tl.where(negates | (y == 0), tl.full([], 1, y.dtype), y))


@triton.jit
def shift_left(x, count):
    shifted = x.to(tl.int64) << (count.to(tl.int64) & 63)
    return tl.where(count.to(tl.uint64) < 64, shifted, 0).to(x.dtype)


@triton.jit
def shift_right(x, count):
    return (x.to(tl.int64) >> tl.where(count.to(tl.uint64) < 64, count.to(tl.int64), 63)).to(x.dtype)


@triton.jit
def convert(x, dtype: tl.constexpr):
    """Between float32 and a half type, rounding to nearest."""
    return x.to(dtype)


@triton.jit
def within(position, size: tl.constexpr):
    """A position that was read from data, or 0 if it is out of range."""
    return tl.where((position >= 0) & (position.to(tl.int64) < size), position, 0)


@triton.jit
def reduce_sum(x, axis: tl.constexpr):
    return tl.sum(x, axis, keep_dims=True).to(x.dtype)


@triton.jit
def reduce_max(x, axis: tl.constexpr):
    """Unlike `tl.max`, this keeps NaN."""
    return tl.reduce(x, axis, maximum, keep_dims=True)


@triton.jit
def reduce_min(x, axis: tl.constexpr):
    return tl.reduce(x, axis, minimum, keep_dims=True)


@triton.jit
def any_true(x):
    return tl.max(x.to(tl.int32)) > 0


@triton.jit
def dot(x, y, total, precision: tl.constexpr):
    """Adds a product of matrices to a float32 `total`."""
    return tl.dot(x, y, total, input_precision=precision)


@triton.jit
def _threefry_round(first, second, rotation: tl.constexpr):
    total = first + second
    return total, ((second << rotation) | (second >> (32 - rotation))) ^ total


@triton.jit
def _threefry_stage(first, second, a: tl.constexpr, b: tl.constexpr, c: tl.constexpr, d: tl.constexpr):
    first, second = _threefry_round(first, second, a)
    first, second = _threefry_round(first, second, b)
    first, second = _threefry_round(first, second, c)
    return _threefry_round(first, second, d)


@triton.jit
def random_bits(key, counter):
    """The same bits as `shardwright.ops.random.threefry`."""
    low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    parity = low ^ high ^ 0x1BD11BDA
    first, second = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    first, second = _threefry_stage(first + low, second + high, 13, 15, 26, 6)
    first, second = _threefry_stage(first + high, second + (parity + 1), 17, 29, 16, 24)
    first, second = _threefry_stage(first + parity, second + (low + 2), 13, 15, 26, 6)
    # Of the thirteenth round, only the sum reaches the first word.
    return ((first + low) + (second + (high + 3))).to(tl.int64)

"""Random numbers as a pure function of a key and each element's global position.

So a mask is the same however its tensor is split, and can be drawn again instead of kept. The generator is
Threefry-2x32 with 13 rounds (Salmon et al., 2011), which needs only 32-bit additions and rotations.
"""

import math
from collections.abc import Sequence

import torch

from shardwright.ir import Type, Value
from shardwright.ir.sizes import SymbolicSize
from shardwright.ops import elementwise as e
from shardwright.ops.creation import iota
from shardwright.ops.elementwise import Elementwise, cast, opmath_dtype, widen
from shardwright.ops.lowering import FALLBACK, Lowered, Operand, aten, lowers
from shardwright.ops.reductions import checked_probabilities
from shardwright.ops.views import full, reshape

_WORD = 0xFFFFFFFF
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def threefry(key: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    """The first output word, in [0, 2^32), for a 64-bit key and counter."""
    keys = [key & _WORD, (key >> 32) & _WORD]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    x, y = (counter + keys[0]) & _WORD, ((counter >> 32) + keys[1]) & _WORD
    for step in range(13):
        rotation = _ROTATIONS[step % 8]
        x = (x + y) & _WORD
        y = ((y << rotation) & _WORD | y >> (32 - rotation)) ^ x
        if step % 4 == 3:
            injection = step // 4 + 1
            x, y = (x + keys[injection % 3]) & _WORD, (y + keys[(injection + 1) % 3] + injection) & _WORD
    return x


random_bits = Elementwise("random_bits", threefry, "sw_random_bits({0}, {1})", cost=50)


def counters(shape: Sequence[int]) -> Value:
    return reshape(iota(math.prod(shape)), shape)


def bernoulli_threshold(probability: float) -> int:
    """A draw's bits are below this with `probability`."""
    return int(probability * 2**32)


def dropout_scale(probability: float) -> float:
    """The factor for the elements that are kept, if each is dropped with `probability`."""
    return 1 / (1 - probability) if probability < 1 else 0


def bernoulli_mask(key: Value, counter: Value, probability: Operand) -> Value:
    """A mask that is true with `probability` at each counter."""
    if isinstance(probability, Value):
        threshold = cast(e.mul(cast(probability, torch.float64), 2.0**32), torch.int64)
        return e.lt(random_bits(key, counter), threshold)
    if probability == 1:
        return e.ge(counter, 0)
    # The same comparison on 32-bit integers, which have twice the lanes.
    signed = cast(e.sub(random_bits(key, counter), 2**31), torch.int32)
    return e.lt(signed, bernoulli_threshold(probability) - 2**31)


def _uniform(key: Value, shape: Sequence[int], dtype: torch.dtype, stream: int = 0) -> Value:
    """In [0, 1), on a grid that `dtype` holds exactly. Each `stream` has counters of its own."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    counter = e.add(counters(shape), stream << 56)
    if digits <= 24:
        bits = cast(e.shift_right(random_bits(key, counter), 32 - digits), torch.int32)
    else:
        bits = e.shift_right(_wide_bits(key, counter), 62 - digits)
    return e.mul(cast(bits, opmath_dtype(dtype)), 2.0**-digits)


def _wide_bits(key: Value, counter: Value) -> Value:
    """62 random bits."""
    high = e.shift_right(random_bits(key, e.add(counter, 1 << 60)), 2)
    return e.bitwise_or(e.shift_left(high, 32), random_bits(key, counter))


@lowers(aten.rand, aten.rand_like)
def _rand(out: Type, *_: object, key: Value, **__: object) -> Value:
    return _uniform(key, out.shape, out.dtype)


@lowers(aten.uniform)
def _uniform_between(out: Type, x: Value, low: float = 0, high: float = 1, *, key: Value, **_: object) -> Value:
    return e.add(e.mul(_uniform(key, out.shape, out.dtype), high - low), low)


@lowers(aten.randn, aten.randn_like)
def _randn(out: Type, *_: object, key: Value, **__: object) -> Value:
    """By the Box-Muller transform."""
    first, second = (_uniform(key, out.shape, opmath_dtype(out.dtype), stream) for stream in (0, 1))
    return e.mul(e.sqrt(e.mul(e.log1p(e.neg(first)), -2)), e.cos(e.mul(second, 2 * math.pi)))


@lowers(aten.normal_functional)
def _normal(out: Type, x: Value, mean: float = 0, std: float = 1, *, key: Value, **_: object) -> Value:
    return e.add(e.mul(_randn(out, key=key), std), mean)


@lowers(aten.randint.default, aten.randint.low, aten.randint_like.default, aten.randint_like.low_dtype)
def _randint(out: Type, *args: object, key: Value, **_: object) -> Lowered:
    low, high = [0, *(bound for bound in args if isinstance(bound, int | SymbolicSize))][-2:]
    if high - low > 1 << 40:
        return FALLBACK  # Beyond this, the remainder of 62 bits would be measurably biased.
    bits = _wide_bits(key, counters(out.shape))
    return e.add(e.sub(bits, e.mul(e.quotient(bits, high - low), high - low)), low)


@lowers(aten.bernoulli)
def _bernoulli(out: Type, x: Value, p: Operand = 0.5, *, key: Value, **_: object) -> Value:
    return bernoulli_mask(key, counters(out.shape), p)


@lowers(aten.bernoulli.default)
def _bernoulli_of(out: Type, x: Value, *, key: Value, **_: object) -> Value:
    return bernoulli_mask(
        key, counters(out.shape), checked_probabilities(widen(x), "bernoulli expects p to be between 0 and 1")
    )


@lowers(aten.native_dropout)
def _dropout(out: Sequence[Type], x: Value, p: float, train: bool | None, *, key: Value) -> tuple[Value, Value]:
    if train is False:
        return x, full(x.shape, True, torch.bool)
    kept = bernoulli_mask(key, counters(x.shape), 1 - p)
    return e.mul(e.mul(widen(x), cast(kept, opmath_dtype(x.dtype))), dropout_scale(p)), kept


# Gives a draw's key as a tensor, for an op whose backward pass has to draw the same numbers.
torch.library.define("shardwright::draw", "(Device device) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
torch.library.register_fake("shardwright::draw", lambda device: torch.empty((), dtype=torch.int64, device=device))


@lowers(torch.ops.shardwright.draw)
def _draw(out: Type, device: torch.device, *, key: Value) -> Value:
    return key

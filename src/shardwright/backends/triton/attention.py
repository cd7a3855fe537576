"""Chooses, compiles and launches the kernels of `attention_kernels` for a call of attention or of its gradient."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import ASTSource

from shardwright.backends.backend import Evaluator
from shardwright.backends.triton import attention_kernels as kernels
from shardwright.backends.triton.compilation import EXACT, through_our_cache
from shardwright.fuse import LibraryCall, StridedView
from shardwright.ir import Op
from shardwright.ir.bindings import HINTS
from shardwright.ir.sizes import is_symbolic
from shardwright.ops.attention import Attention, AttentionGradient
from shardwright.ops.random import bernoulli_threshold, dropout_scale
from shardwright.torch_internals import uses_tf32

_POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}
_LARGEST_HEAD = 256
_SMALLEST_BLOCK = 16
"""Of any side of a product."""
_MOST_PROGRAMS = 65535
"""Along a grid's second axis."""


class AttentionTile(NamedTuple):
    """A program keeps `kept` queries or keys, and goes through the others `streamed` at a time."""

    kept: int
    streamed: int
    warps: int
    stages: int


class _Strided(NamedTuple):
    """A tensor of four dimensions. At any length, its strides but the last are multiples of `multiple`."""

    tensor: torch.Tensor
    multiple: int = 1


@dataclass(frozen=True)
class AttentionLaunch:
    """One kernel with its run-time arguments. Its programs cover the first three dimensions of `covered`."""

    kernel: Any
    arguments: tuple[object, ...]
    covered: torch.Size

    def blocks(self, tile: AttentionTile) -> tuple[int, int]:
        """Of queries and of keys."""
        keeps_keys = self.kernel is kernels.key_and_value_gradients
        return (tile.streamed, tile.kept) if keeps_keys else (tile.kept, tile.streamed)

    def grid(self, tile: AttentionTile) -> tuple[int, int, int]:
        samples, heads, rows, columns = self.covered
        across = -(-columns // tile.streamed) if self.kernel is kernels.mask_gradient else 1
        return samples * heads * -(-rows // tile.kept), min(across, _MOST_PROGRAMS), 1


@dataclass(frozen=True)
class FlashAttention(Op):
    """A route for attention or its gradient. With `tf32`, float32 operands of products are rounded to TF32."""

    is_asynchronous = True
    op: Attention | AttentionGradient
    tf32: bool

    def __str__(self) -> str:
        return "flash kernel in Triton" + ", with TF32" * self.tf32

    def launches(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> list[AttentionLaunch]:
        (query, key, value, *saved), mask, draw = self.op.split_operands(operands)
        samples, heads, queries, _ = query.shape
        dropout = None
        if draw:
            threshold = bernoulli_threshold(1 - self.op.dropout)
            dropout = draw[0], _column(draw[1]), _Wide(threshold), float(dropout_scale(self.op.dropout))
        common = (
            *map(_heads, (query, key, value)),
            None if mask is None else _Strided(mask.expand(samples, heads, queries, key.shape[2])),
            dropout,
            (samples, heads, heads // key.shape[1], queries, key.shape[2]),
            float(self.op.scale),
        )
        if isinstance(self.op, Attention):
            return [AttentionLaunch(kernels.forward, (*common, _heads(results[0]), _column(results[1])), query.shape)]
        output, sums, gradient = saved
        statistics = sums.new_empty((samples, heads, queries, 3))
        backward = *common, _heads(gradient), _Strided(statistics)
        by_query = *backward, _heads(output), _column(sums), _heads(results[0])
        return [
            AttentionLaunch(kernels.query_gradient, by_query, query.shape),
            AttentionLaunch(kernels.key_and_value_gradients, (*backward, *map(_heads, results[1:3])), key.shape),
            *(
                AttentionLaunch(kernels.mask_gradient, (*backward, _Strided(x), (*x.shape,)), x.shape)
                for x in results[3:]
            ),
        ]

    def constants(self, call: LibraryCall) -> tuple[object, ...]:
        """The kernels' compile-time arguments, up to the blocks."""
        sizes = [window.shape[3] for window in call.operands[1:3]]
        return self.op.causal, "tf32" if self.tf32 else "ieee", *sizes, *map(_width, sizes)

    def compile(self, call: LibraryCall, target: Any, shared_memory: int) -> list[tuple[Any, AttentionTile]] | None:
        """Each kernel with the first tile that fits so many bytes of shared memory, or None if one has none."""
        found = []
        for launch in self.examples(call):
            for tile in self._tiles(call, launch, target.arch):
                facts = _facts((*launch.arguments, *map(_Constant, (*self.constants(call), *launch.blocks(tile)))))
                compiled = _compiled(launch.kernel, facts, tile, target)
                if compiled.metadata.shared <= shared_memory:
                    found.append((compiled, tile))
                    break
            else:
                return None
        return found

    def build(self, call: LibraryCall) -> Evaluator:
        """Compiles the kernels and loads them onto the current card. If it is too small, the op itself runs."""
        driver = triton.runtime.driver.active
        card = driver.get_current_device()
        built = self.compile(
            call, driver.get_current_target(), driver.utils.get_device_properties(card)["max_shared_mem"]
        )
        if built is None:
            return self.op.evaluate_into
        return self.evaluator(call, [(_loaded(compiled, card), tile) for compiled, tile in built])

    def evaluator(self, call: LibraryCall, built: Sequence[tuple[Callable[..., None], AttentionTile]]) -> Evaluator:
        """`built` has a function of the grid and the arguments for each launch. The sizes come from the tensors."""
        constants = self.constants(call)

        def evaluate(operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
            for launch, (run, tile) in zip(self.launches(operands, results), built, strict=True):
                run(launch.grid(tile), *_values(launch.arguments), *constants, *launch.blocks(tile))

        return evaluate

    def examples(self, call: LibraryCall) -> list[AttentionLaunch]:
        """The launches, on tensors that have the call's layouts and no memory."""
        return self.launches([*map(_without_memory, call.operands)], [*map(_without_memory, call.results)])

    def _tiles(self, call: LibraryCall, launch: AttentionLaunch, architecture: int) -> Iterator[AttentionTile]:
        """From a first guess, which goes by the registers that a program needs, down to the smallest."""
        dtype, width = call.operands[0].buffer.dtype, max(_width(window.shape[3]) for window in call.operands[1:3])
        if architecture < 80 or (dtype == torch.float32 and not self.tf32):  # Without tensor cores.
            tile = AttentionTile(32 if width <= 64 else 16, 16, 4, 1)
        elif width * dtype.itemsize > 256:
            tile = AttentionTile(32, 16, 4, 1)
        else:
            tile = AttentionTile(64, 64 if launch.kernel is kernels.forward and width <= 64 else 32, 4, 2)
        yield tile
        if tile.stages > 1:
            yield (tile := tile._replace(stages=1))
        while tile.kept > _SMALLEST_BLOCK:
            yield (tile := tile._replace(kept=tile.kept // 2, streamed=max(tile.streamed // 2, _SMALLEST_BLOCK)))


def flash_attention_for(call: LibraryCall) -> FlashAttention | None:
    """The route for a call that no kernel of the library can do.

    That includes a gradient that several ranks compute and must agree on, since the library adds it up with atomics.
    """
    op = call.node.op
    if not isinstance(op, Attention | AttentionGradient):
        return None
    if op.suits_library and not (isinstance(op, AttentionGradient) and call.node.origin.replica_axes):
        return None
    query, _, value = call.node.operands[:3]
    heads = query.shape[3], value.shape[3]
    if query.dtype not in _POINTERS or not query.type.numel or is_symbolic(*heads) or max(heads) > _LARGEST_HEAD:
        return None
    return FlashAttention(op, query.dtype == torch.float32 and uses_tf32()[0])


def _width(size: int) -> int:
    return max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())


def _heads(x: torch.Tensor) -> _Strided:
    return _Strided(x, math.gcd(16, x.shape[3], *x.stride()[:3]) if x.stride(3) == 1 else 1)


def _column(x: torch.Tensor) -> _Strided:
    return _Strided(x.as_strided((*x.shape, 1), (*x.stride(), 0)))


def _without_memory(window: StridedView) -> torch.Tensor:
    flat = torch.empty(HINTS(window.buffer.size), dtype=window.buffer.dtype, device="meta")
    return flat.as_strided(HINTS.of(window.shape), HINTS.of(window.strides), HINTS(window.offset))


# ---- Arguments. Triton's own look at them would compile again for a length that is 1 or a multiple of 16.


class _Wide(int):
    """An integer that is passed in 64 bits, whatever its value."""


class _Constant(NamedTuple):
    value: object


class _Fact(NamedTuple):
    """What a kernel is compiled for: an argument's type, and what divides it, or its value if it is a constant."""

    type: str
    multiple: int = 1
    value: object = None


def _values(argument: Any) -> Any:
    if isinstance(argument, _Strided):
        return argument.tensor, *argument.tensor.stride()
    if isinstance(argument, _Wide):
        return int(argument)
    return tuple(map(_values, argument)) if isinstance(argument, tuple) else argument


def _facts(argument: Any) -> Any:
    """Nested as `_values` are. A buffer begins at a multiple of 16 bytes."""
    if argument is None or isinstance(argument, _Constant):
        return _Fact("constexpr", value=argument and argument.value)
    if isinstance(argument, _Strided):
        last = _Fact("constexpr", value=1) if argument.tensor.stride(3) == 1 else _Fact("i64")
        return _facts(argument.tensor), *[_Fact("i64", argument.multiple)] * 3, last
    if isinstance(argument, torch.Tensor):
        return _Fact(_POINTERS[argument.dtype], math.gcd(16, int(argument.storage_offset()) * argument.element_size()))
    if isinstance(argument, tuple):
        return tuple(map(_facts, argument))
    return _Fact({int: "i32", _Wide: "i64", float: "fp32"}[type(argument)])


@functools.cache
def _compiled(kernel: Any, facts: tuple[Any, ...], tile: AttentionTile, target: Any) -> Any:
    constants, attributes = {}, {}

    def types(fact: Any, path: tuple[int, ...]) -> Any:
        if not isinstance(fact, _Fact):
            return tuple(types(part, (*path, position)) for position, part in enumerate(fact))
        if fact.type == "constexpr":
            constants[path] = fact.value
        elif fact.multiple > 1:
            attributes[path] = [["tt.divisibility", fact.multiple]]
        return fact.type

    source = ASTSource(kernel, dict(zip(kernel.arg_names, types(facts, ()), strict=True)), constants, attributes)
    with through_our_cache():
        return triton.compiler.compile(source, target, EXACT | {"num_warps": tile.warps, "num_stages": tile.stages})


@functools.cache
def _loaded(compiled: Any, card: int) -> Callable[..., None]:
    """A compiled kernel can be loaded onto one card only, so each card gets a copy."""
    own = copy.copy(compiled)
    own[1, 1, 1]  # This loads it.
    return lambda grid, *arguments: own[grid](*arguments)

"""Seeded random programs of views, writes through them, elementwise ops and reductions, against eager PyTorch."""

import functools
import random

import pytest
import torch

from tests.ops.trials import BREADTH, Trial, check

_UNARY = [torch.neg, torch.abs, torch.sin, torch.tanh, torch.clone, torch.Tensor.contiguous, lambda x: x * 0.5 + 1]
_BINARY = [torch.add, torch.sub, lambda x, y: x * y.tanh(), lambda x, y: torch.where(y.sin() > 0.1, x, y)]
_REDUCTIONS = [torch.sum, torch.mean, torch.amax, torch.logsumexp]


def view(x, generator):
    if x.dim() == 0:
        return x[None]
    dim = generator.randrange(x.dim())
    size = x.shape[dim]
    match generator.randrange(9):
        case 0 | 1:
            return x.permute(generator.sample(range(x.dim()), x.dim()))
        case 2 | 3:
            start = generator.randrange((size + 1) // 2)
            stop = generator.randint((start + size) // 2 + 1, size)
            return x[(slice(None),) * dim + (slice(start, stop, generator.choice([1, 1, 2, 3])),)]
        case 4:
            return x.select(dim, generator.randrange(-size, size))
        case 5:
            return generator.choice(x.chunk(generator.randint(2, 3), dim))
        case 6 if x.numel() < 200:
            expanded = x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:])
            return generator.choice([expanded, expanded.select(dim, 1)])
        case 7 if x.dim() > 1:
            return x.diagonal(0, dim, dim - 1)
    shape, rest = [], x.numel()
    for _ in range(generator.randrange(3)):
        shape.append(generator.choice([size for size in range(1, rest + 1) if rest % size == 0]))
        rest //= shape[-1]
    return x.reshape(*shape, rest)


def shaped_like(x, pool, generator):
    """Something from the pool that broadcasts to `x`."""
    y = generator.choice(pool)
    shape = [size if generator.random() < 0.7 else 1 for size in x.shape]
    count = torch.Size(shape).numel()
    return y.flatten().repeat(-(-count // y.numel()))[:count].view(shape)


def compute(x, pool, generator):
    match generator.randrange(6) if x.dim() else 0:
        case 0:
            return generator.choice(_UNARY)(x)
        case 1 | 2:
            return generator.choice(_BINARY)(x, shaped_like(x, pool, generator))
        case 3:
            dims = generator.sample(range(x.dim()), generator.randint(1, x.dim()))
            return generator.choice(_REDUCTIONS)(x, dims, keepdim=generator.random() < 0.5)
        case 4:
            return x - x.softmax(generator.randrange(x.dim())).sum(generator.randrange(x.dim()), keepdim=True)
    dim = generator.randrange(x.dim())
    joined = torch.cat([x.cos(), x.narrow(dim, 0, generator.randint(1, x.shape[dim]))], dim)
    return torch.nn.functional.pad(joined, (generator.randrange(3), generator.randrange(2)), value=0.25)


def write(x, pool, generator):
    if 0 in x.stride():
        x.fill_(0.75)
    else:
        source = generator.choice([shaped_like(x, pool, generator).sin(), x.flip(0) if x.dim() else -x])
        generator.choice([x.copy_, x.add_, x.mul_])(source)


def program(seed, writes, *inputs):
    generator, pool = random.Random(seed), list(inputs)
    for _ in range(14):
        x, kind = generator.choice(pool[-4:] + pool[:1]), generator.random()
        if kind < 0.5:
            pool.append(view(x, generator))
        elif kind < 0.75 and writes:
            write(x, pool, generator)
        else:
            pool.append(compute(x, pool, generator))
    return pool[-2:] + generator.sample(pool, 2)


def trial(seed, writes):
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in ((4, 6, 5), (3, 2, 4, 3)))
    inputs = x.transpose(0, seed % 3), y.contiguous(memory_format=torch.channels_last)
    return Trial(f"seed {seed}", functools.partial(program, seed, writes), inputs, backward=not writes)


@pytest.mark.parametrize("batch", range(3 * BREADTH))
def test_programs_that_write_through_views(batch):
    check([trial(seed, writes=True) for seed in range(8 * batch, 8 * batch + 8)], "c")


@pytest.mark.parametrize("batch", range(BREADTH))
def test_programs_with_their_gradients(batch):
    check([trial(seed, writes=False) for seed in range(8 * batch, 8 * batch + 8)], "c")

"""Index arithmetic, against what PyTorch's views do to a tensor of positions."""

import itertools
import math
import random

import pytest
import torch

from shardwright.ir import Index, Program, Type, Value, interpret
from shardwright.ir.index import Digit, Variable, dense_strides, flatten, memory_order, over, unflatten
from shardwright.ops.views import broadcast, permute, reshape, take_slice


def value_of(index, counters):
    def atom_value(atom):
        return value_of(atom.of, counters) // atom.unit % atom.size if isinstance(atom, Digit) else counters[atom]

    return index.offset + sum(atom_value(atom) * coefficient for atom, coefficient in index.terms)


def visited(loops, index):
    variables = [variable for dim in loops for variable in dim]
    points = itertools.product(*(range(variable.size) for variable in variables))
    return [value_of(index, dict(zip(variables, point, strict=True))) for point in points]


def random_view(x, generator):
    dim = generator.randrange(x.rank)
    match generator.randrange(4):
        case 0:
            return permute(x, generator.sample(range(x.rank), x.rank))
        case 1:
            start, step = generator.randrange((x.shape[dim] + 1) // 2), generator.choice([1, 1, 2, 3])
            return take_slice(x, dim, start, len(range(start, x.shape[dim], step)), step)
        case 2 if x.type.numel < 100:
            return broadcast(x, (2, *x.shape))
    shape, rest = [], x.type.numel
    for _ in range(generator.randrange(3)):
        shape.append(generator.choice([size for size in range(1, rest + 1) if rest % size == 0]))
        rest //= shape[-1]
    return reshape(x, (*shape, rest))


@pytest.mark.parametrize("first_seed", range(0, 600, 200))
def test_a_chain_of_views_visits_the_right_elements(first_seed):
    for seed in range(first_seed, first_seed + 200):
        generator = random.Random(seed)
        base = view = Value(Type((4, 6, 5), torch.int64))
        for _ in range(6):
            view = random_view(view, generator)
        program = Program.of([base], [view])

        def locate(index, program=program, base=base):
            for node in reversed(program.nodes):
                (index,) = node.op.operand_indices(node, index)
            return flatten(index, base.shape)

        loops, address = over(view.shape, locate)
        (expected,) = interpret(program, [torch.arange(math.prod(base.shape)).view(base.shape)])
        assert visited(loops, address) == expected.flatten().tolist(), f"seed {seed}"
        assert address.largest >= expected.max()


def test_loops_are_split_so_that_no_division_remains():
    loops, (row, column) = over((12,), lambda index: unflatten(index[0], (3, 4)))
    assert [variable.size for variable in loops[0]] == [3, 4]
    assert (row, column) == tuple(map(Index.of, loops[0]))


def test_digits_of_one_number_join_again():
    def there_and_back(index):
        position = flatten(index, (2, 3))
        digits = unflatten(position, (3, 2))
        assert any(isinstance(atom, Digit) for atom in digits[0].atoms())
        return flatten(digits, (3, 2)), position

    joined, position = over((2, 3), there_and_back)[1]
    assert joined == position


def test_substitution_reaches_into_digits():
    old, new = Variable("old", 7), Variable("new", 3)
    index = Index.of(Digit(Index.of(old), 2, 4)).substitute({old: Index.combine([(Index.of(new), 2)], 1)}, id)
    assert visited([[new]], index) == [0, 1, 2]


def test_dense_strides_in_any_order():
    last = torch.empty(2, 3, 4, 5, memory_format=torch.channels_last)
    assert dense_strides(last.shape, memory_order(last.stride())) == last.stride()
    assert dense_strides((2, 0, 3)) == torch.empty(2, 0, 3).stride()

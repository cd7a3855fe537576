"""Our flash attention, in Triton's interpreter and on a GPU if there is one, against the expanded form."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.backends.triton.rig import on_each_device
from tests.ops.attention_cases import Case, call_of

# isort: split
from shardwright.backends.triton.attention import AttentionTile, FlashAttention, flash_attention_for
from shardwright.backends.triton.interpreter import interpreted

SMALL = Case(samples=1, dropout=0.25)
CASES = [
    replace(SMALL, samples=2),
    replace(SMALL, dropout=0.0, causal=True),
    replace(SMALL, dropout=1.0),
    replace(SMALL, dropout=1e-20, queries=1, keys=1),
    replace(SMALL, dtype=torch.float16, causal=True, heads=4),
    replace(SMALL, dtype=torch.bfloat16, causal=True, key_heads=1, mask="k"),
    replace(SMALL, causal=True, queries=5, keys=40),
    replace(SMALL, causal=True, queries=40, keys=5, scale=-0.3),
    replace(SMALL, size=5, value_size=20, layout="offset"),
    replace(SMALL, mask="hqk", layout="transposed"),
    replace(SMALL, samples=2, mask="bk", hidden=-math.inf),
    replace(SMALL, mask="qk", hidden=torch.finfo(torch.float32).min),
    replace(SMALL, mask="qk", layout="broadcast"),
    *(replace(SMALL, samples=2, key_heads=1, mask=mask, learned=True) for mask in ("hqk", "bk", "bq")),
    replace(SMALL, dropout=0.0, mask="hqk", learned=True, hidden=-math.inf, dtype=torch.float16),
]


def by_kernels(tile):
    def evaluate(op, operands, results):
        route, call = FlashAttention(op, tf32=False), call_of(op, operands, results)
        if operands[0].is_cuda:
            route.build(call)(operands, results)
        else:
            route.evaluator(call, [(interpreted(x.kernel), tile) for x in route.examples(call)])(operands, results)

    return evaluate


@on_each_device
@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_gives_what_the_expanded_form_does(case, device):
    case.assert_right(case.run(by_kernels(AttentionTile(16, 16, 4, 1)), device))


@pytest.mark.parametrize("tile", [AttentionTile(32, 16, 4, 1), AttentionTile(16, 32, 4, 1)], ids=str)
def test_blocks_of_queries_and_of_keys_may_differ(tile):
    case = replace(SMALL, heads=1, key_heads=1, queries=50, keys=45, causal=True, mask="qk", learned=True)
    case.assert_right(case.run(by_kernels(tile)))


@pytest.mark.parametrize(("causal", "tiles"), [(False, 16), (True, 10)])
def test_causal_kernels_skip_the_blocks_above_the_diagonal(causal, tiles):
    case = Case(samples=1, heads=1, key_heads=1, queries=64, keys=64, causal=causal)
    with mock.patch("torch.addmm", wraps=torch.addmm) as products:
        case.run(by_kernels(AttentionTile(16, 16, 4, 1)))
    assert products.call_count == (2 + 3 + 4) * tiles


def routes_of(case, **origin):
    routes = []

    def note(*arguments):
        call = call_of(*arguments)
        call.node.origin = replace(call.node.origin, **origin)
        routes.append(flash_attention_for(call))

    case.run(note)
    return [route and str(route) for route in routes]


def test_it_takes_only_what_the_library_cannot_do():
    ours = "flash kernel in Triton"
    assert routes_of(SMALL) == [ours, ours]
    assert routes_of(Case(mask="hqk", learned=True)) == routes_of(Case(), replica_axes=(0,)) == [None, ours]
    for case in Case(), replace(SMALL, dtype=torch.float64), replace(SMALL, size=264), replace(SMALL, samples=0):
        assert routes_of(case) == [None, None]


def test_float32_is_rounded_to_tf32_only_where_the_user_allows_it():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert routes_of(SMALL) == ["flash kernel in Triton, with TF32"] * 2
        assert routes_of(replace(SMALL, dtype=torch.float16)) == ["flash kernel in Triton"] * 2
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False

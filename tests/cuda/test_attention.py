"""Attention on cards: which kernel runs, what it gives, and how much memory it takes."""

import contextlib
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardwright as sw
from shardwright.ir.bindings import HINTS
from tests.cuda import rig
from tests.cuda.device import T4, Card, cards, counting
from tests.ops.attention_cases import Case, by_the_op, call_of

A100, RTX_4090 = Card(), Card("NVIDIA GeForce RTX 4090", (8, 9), 24 << 30, 99 << 10)
HALF = Case(torch.bfloat16)
LAYOUTS = "contiguous", "transposed", "offset", "broadcast"
ROUTES = [
    (HALF, A100, "flash"),
    (replace(HALF, dtype=torch.float16, causal=True, heads=6), A100, "flash"),
    (replace(HALF, size=13, key_heads=1), A100, "flash"),
    (replace(HALF, queries=1), A100, "flash"),
    (replace(HALF, size=256, scale=0.06), RTX_4090, "flash"),
    *((replace(HALF, layout=layout), A100, "flash") for layout in LAYOUTS),
    (replace(HALF, size=200, scale=0.06), RTX_4090, "efficient"),
    (replace(HALF, size=264, scale=0.06), A100, "efficient"),
    (replace(HALF, value_size=27), A100, "efficient"),
    (replace(HALF, causal=True, queries=7), A100, "efficient"),
    (replace(HALF, causal=True, keys=7), A100, "efficient"),
    (replace(HALF, dtype=torch.float16, causal=True, heads=4), T4, "efficient"),
    (replace(HALF, mask="bk"), T4, "efficient"),
    (Case(causal=True, heads=4, size=6), A100, "efficient"),
    (Case(queries=32, keys=32, mask="bk"), A100, "efficient"),
    (Case(samples=65537, heads=1, key_heads=1, queries=1, keys=2, size=8, mask="bk"), A100, "efficient"),
    *((replace(HALF, mask=mask, heads=4), A100, "efficient") for mask in ("bk", "qk", "bhqk", "bq")),
    *((Case(mask="bqk", layout=layout), A100, "efficient") for layout in LAYOUTS),
    (Case(mask="bqk", hidden=-math.inf), A100, "efficient"),
    (Case(torch.float64, causal=True, heads=4, queries=150, keys=140), A100, None),
    (Case(torch.float64, mask="bqk", hidden=-math.inf, queries=150, keys=140, learned=True), A100, None),
    (Case(dropout=0.3, mask="bk", learned=True, queries=150, keys=140), A100, None),
    (replace(HALF, dropout=0.3, layout="transposed", value_size=5), A100, None),
    (replace(HALF, causal=True, scale=-0.3), A100, None),
    (replace(HALF, causal=True, scale=0.0), A100, None),
]


def kernels_in(counts):
    return {name.split()[0] for name in counts.launches if name.startswith(("flash", "efficient"))}


def takes_route(case, card, kernel, rocm=False):
    counted = []

    def evaluate(*arguments):
        with counting() as counts:
            by_the_op(*arguments)
        counted.append(counts)

    with cards(card), mock.patch.object(torch.version, "hip", "6.4") if rocm else contextlib.nullcontext():
        results = case.run(evaluate, "cuda")
    case.assert_right(results)
    for counts in counted:
        assert kernels_in(counts) == {kernel} - {None}
        assert not counts.synchronizations


@pytest.mark.parametrize(("case", "card", "kernel"), ROUTES, ids=lambda x: getattr(x, "name", None) or str(x))
def test_the_kernel_follows_the_card_and_the_arguments(cuda_ranks, case, card, kernel):
    cuda_ranks(1).run(takes_route, case, card, kernel)


def test_rocm_does_not_pad_the_sums(cuda_ranks):
    cuda_ranks(1).run(takes_route, Case(mask="bk"), A100, "efficient", True)


def without_fused_kernels():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        takes_route(HALF, A100, None)


def test_a_build_without_fused_kernels_works_in_chunks(cuda_ranks):
    cuda_ranks(1).run(without_fused_kernels)


def gives_zeros(case):
    _, _, of_query, of_key, of_value = case.run(by_the_op, "cuda")
    assert not of_query.numel() and not of_key.any() and not of_value.any()


@pytest.mark.parametrize("empty", [{"samples": 0}, {"heads": 0}, {"heads": 0, "key_heads": 0}, {"queries": 0}], ids=str)
def test_an_empty_shard_has_gradients_of_zero(cuda_ranks, empty):
    cuda_ranks(1).run(gives_zeros, replace(HALF, **empty))


@contextlib.contextmanager
def measuring_memory(peaks):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    peaks.append(torch.cuda.max_memory_allocated() - before)


def holds_what_it_declares(case):
    held, declared = [], []

    def evaluate(*arguments):
        call = call_of(*arguments)
        declared.append(call.temporary_bytes(HINTS))
        with measuring_memory(held):
            by_the_op(*arguments)

    case.run(evaluate, "cuda")
    assert all(ours <= 1.05 * theirs for ours, theirs in zip(held, declared, strict=True)), (held, declared)
    assert max(held) > 0.5 * max(declared), (held, declared)


LONG = Case(torch.bfloat16, samples=1, heads=8, key_heads=8, queries=512, keys=512, size=64)


@pytest.mark.parametrize(
    "case",
    [
        replace(LONG, causal=True),
        replace(LONG, key_heads=2),
        replace(LONG, key_heads=2, mask="bk", keys=509),
        replace(LONG, dtype=torch.float32, mask="qk", keys=509),
        replace(LONG, dtype=torch.float64, causal=True),
        replace(LONG, dtype=torch.float64, dropout=0.1),
    ],
    ids=str,
)
def test_a_call_holds_no_more_than_the_estimate_counts(cuda_ranks, case):
    cuda_ranks(1).run(holds_what_it_declares, case)


def with_gradients(query, key, value, mask=None, **options):
    output = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
    learned = [x for x in (query, key, value, mask) if x is not None and x.requires_grad]
    return output.detach(), *torch.autograd.grad(output.float().square().sum(), learned)


def inputs_of(case, device):
    return [x.requires_grad_() for x in case.tensors(device)[0][:3]]


def holds_no_scores(form):
    case = replace(LONG, samples=2, heads=4, key_heads=2, queries=1001, keys=1001, size=16)
    padding = (torch.arange(case.keys) < torch.tensor([[case.keys], [700]])).view(2, 1, 1, -1)

    def step(query, key, value, padding):
        additive = torch.where(padding, 0, -math.inf).to(query.dtype)
        masks = {"causal": None, "padding": padding}
        masks |= {name: x.expand(*query.shape[:3], -1) for name, x in (("expanded", padding), ("additive", additive))}
        return with_gradients(query, key, value, masks[form], is_causal=form == "causal")

    inputs, peaks = [*inputs_of(case, "cuda"), padding.cuda()], []
    compiled = rig.decorator()(step)
    with measuring_memory(peaks):
        results = compiled(*inputs)
    [predicted] = compiled.lower(*inputs).plan.peak_memory
    assert peaks[0] <= predicted < 2 * 4 * 1001 * 1001, (peaks, predicted)
    expected = step(*inputs_of(case, "cpu"), padding)
    torch.testing.assert_close(results, expected, check_device=False, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("form", ["causal", "padding", "expanded", "additive"])
def test_a_step_holds_what_was_predicted_which_is_less_than_a_byte_for_each_score(cuda_ranks, form):
    cuda_ranks(1).run(holds_no_scores, form)


def dropping(query, key, value, mask):
    return with_gradients(query, key, value, mask, dropout_p=0.3)


def drops_what_the_cpu_does(backend, strategy):
    """Returns how many kernels of ours ran attention."""
    case = Case(samples=3, heads=2, key_heads=1, queries=9, keys=11, size=8, mask="hqk")
    results = []
    for device, step in {
        "cpu": sw.jit(dropping, backend="reference"),
        "cuda": rig.decorator(backend, **({"strategy": strategy} if strategy else {}))(dropping),
    }.items():
        inputs = *inputs_of(case, device), case.tensors(device)[1][0].requires_grad_()
        torch.manual_seed(5)
        results.append(step(*inputs))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)
    lowered = step.lower(*inputs)
    [shard] = (node.operands[0] for node in lowered._local.program.nodes if node.op.name == "attention")
    assert (shard.type.numel < inputs[0].numel()) == (dist.get_world_size() > 1)
    return str(lowered.schedule).count("as flash kernel in Triton")


@pytest.mark.parametrize(("ranks", "strategy"), [(1, None), (2, "data")])
@pytest.mark.parametrize(("backend", "calls"), [("triton", 2), ("reference", 0)])
def test_dropout_is_that_of_the_cpu_under_any_split(cuda_ranks, ranks, strategy, backend, calls):
    assert cuda_ranks(ranks).run(drops_what_the_cpu_does, backend, strategy) == [calls] * ranks


def compiles_once_and_before_it_runs():
    from shardwright.backends.triton.attention import FlashAttention

    first, built = Case(torch.float16, samples=1, queries=16, keys=32, size=24, mask="bk", dropout=0.2), {}

    def build(op, *tensors):
        built[op] = FlashAttention(op, tf32=False).build(call_of(op, *tensors))

    with counting() as counts:
        first.run(build, "cuda")
    assert (counts.compilations, counts.launches["triton"]) == (3, 0)
    for case in first, replace(first, samples=2, queries=1, keys=7), replace(first, queries=21, keys=17):
        with counting() as counts:
            results = case.run(lambda op, *tensors: built[op](*tensors), "cuda")
        case.assert_right(results)
        assert (counts.compilations, counts.launches["triton"]) == (0, 3)


def test_our_kernels_are_compiled_once_for_all_lengths(cuda_ranks):
    cuda_ranks(1).run(compiles_once_and_before_it_runs)


def replays_in_a_graph(case, ours):
    from shardwright.backends.triton.attention import FlashAttention

    def evaluate(op, operands, results):
        route, graph = FlashAttention(op, tf32=False) if ours else op, torch.cuda.CUDAGraph()
        assert route.is_asynchronous
        run = route.build(call_of(op, operands, results)) if ours else op.evaluate_into
        with torch.cuda.graph(graph):
            run(operands, results)
        assert results[0].isnan().all()
        graph.replay()

    case.assert_right(case.run(evaluate, "cuda"))


@pytest.mark.parametrize(
    ("case", "ours"),
    [(HALF, False), (Case(mask="bk"), False), (Case(dropout=0.2, causal=True), False), (Case(dropout=0.2), True)],
    ids=["flash", "efficient", "chunks", "triton"],
)
def test_each_route_can_be_captured_in_a_cuda_graph(cuda_ranks, case, ours):
    cuda_ranks(1).run(replays_in_a_graph, case, ours)


def launches_on(card):
    from shardwright.backends.triton.attention import FlashAttention
    from tests.cuda.triton_driver import really_compiling

    def evaluate(op, *tensors):
        route = FlashAttention(op, tf32=False)
        (route.build(call_of(op, *tensors)) if op == case.ops[0] else op.evaluate_into)(*tensors)

    case = Case(torch.float16, samples=1, size=32, dropout=0.2)
    with cards(card), really_compiling(), counting() as counts:
        results = case.run(evaluate, "cuda")
    case.assert_right(results)
    return counts.launches["triton"]


@pytest.mark.parametrize(("shared_memory", "launches"), [(6 << 10, 1), (64, 0)])
def test_a_small_card_gets_a_smaller_tile_or_else_chunks(cuda_ranks, shared_memory, launches):
    assert cuda_ranks(1).run(launches_on, Card(shared_memory=shared_memory)) == [launches]

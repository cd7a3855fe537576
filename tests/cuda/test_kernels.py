"""Triton kernels on cards: when they are compiled, what they are given, and cards or hosts that lack something."""

from unittest import mock

import pytest
import torch

import shardwright as sw
from shardwright import cache
from shardwright.backends import selection
from shardwright.backends.triton.backend import load
from shardwright.ops.contractions import multiply_into
from tests.cuda import rig
from tests.cuda.device import T4, Card, cards, counting
from tests.cuda.triton_driver import really_compiling
from tests.integration.loops.rig import batch, loss_of, network
from tests.oracle import assert_same, state_of


def trains_with_kernels():
    with counting() as counts:
        rig.assert_trains_as_eager(rig.decorator("triton"))
    assert counts.launches["triton"] > 10


@pytest.mark.parametrize("ranks", [rig.swept(1), 2])
def test_a_model_trains(cuda_ranks, ranks):
    cuda_ranks(ranks).run(trains_with_kernels)


def takes_slices_and_numbers():
    def scale(total, x, a, b, c):
        total += x * a + b
        return total * c

    step, pure = sw.jit(scale, tune=0), sw.jit(lambda x: x.t() * 2, tune=0)
    ours, theirs = (torch.arange(60.0, device="cuda:1") for _ in range(2))
    for start in range(5):
        with counting() as counts:
            results = [
                function(x[start : start + 6], x[30 + start :: 4][:6], start + 0.5, start + 1.5, start + 2.5)
                for function, x in ((step, ours), (scale, theirs))
            ]
            matrix = ours[start : start + 6].view(2, 3)
            torch.testing.assert_close(pure(matrix), matrix.t() * 2)
        torch.testing.assert_close(*results)
        assert torch.equal(ours, theirs)
        assert counts.launches["triton"] and not (start and counts.compilations)


def test_no_address_makes_triton_compile_again(cuda_ranks):
    cuda_ranks(1).run(takes_slices_and_numbers)


def builds_for(card, function):
    """Returns how many kernels were compiled."""
    load.cache_clear()
    x = torch.randn(64, 64, device="cuda")
    with cards(card), really_compiling(), counting() as counts:
        torch.testing.assert_close(sw.jit(function, tune=0)(x), function(x))
    return counts.compilations


def transposed(x):
    return (x.t() + 1).contiguous()


def refuses_before_any_write():
    load.cache_clear()
    x = torch.ones(64, device="cuda")
    with cards(Card(registers=64)), pytest.raises(sw.Error, match="needs more threads than cuda:0 has"):
        sw.jit(lambda x: x.add_(1).sum(), tune=0)(x)
    load.cache_clear()
    assert x.sum() == 64


def test_a_kernel_that_needs_too_much_is_found_when_it_is_built(cuda_ranks):
    assert cuda_ranks(1).run(builds_for, T4, transposed) == [1]
    for small in Card(shared_memory=2048), Card(registers=4096):
        assert cuda_ranks(1).run(builds_for, small, transposed) > [1]
    cuda_ranks(1).run(refuses_before_any_write)


def falls_back(lack):
    no_compiler = RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
    patches = {
        "ROCm": mock.patch.object(torch.version, "hip", "6.4"),
        "C compiler": mock.patch("tests.cuda.triton_driver._Driver.get_current_target", side_effect=no_compiler),
    }
    selection._warn_once.cache_clear()
    with patches[lack]:
        with pytest.warns(UserWarning, match=f"through PyTorch.*{lack}"):
            rig.assert_trains_as_eager(rig.decorator(None))
        with pytest.raises(sw.Error, match=lack):
            sw.jit(transposed, backend="triton")(torch.ones(2, 2, device="cuda"))


@pytest.mark.parametrize("lack", ["ROCm", "C compiler"])
def test_where_triton_cannot_run_pytorch_does(cuda_ranks, lack):
    cuda_ranks(1).run(falls_back, lack)


def gradients_in_bfloat16(decorate):
    @decorate
    def step(model, x, labels):
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model, x, labels)
        loss.backward()

    step(model := network(torch.float32).cuda(), *(x.cuda() for x in batch(0, dtype=torch.float32)))
    sw.gather(model)
    return state_of(model)


def lacks_bfloat16():
    with cards(Card(), T4):
        assert_same(gradients_in_bfloat16(rig.decorator()), gradients_in_bfloat16(rig.plain), 1e-2)
        x, wide = torch.full((1, 257), 1, dtype=torch.bfloat16, device="cuda"), torch.empty(1, 1, device="cuda")
        multiply_into(wide, x, x.t())
        assert wide.item() == 257


def test_a_card_without_bfloat16_takes_its_share(cuda_ranks):
    cuda_ranks(2).run(lacks_bfloat16)


def follows_tf32():
    step, x = sw.parallelize(lambda model, x: model(x).detach()), torch.ones(2, 6)
    model, product = network(torch.float32), mock.Mock(wraps=sw.Cluster.measure)
    step(model, x)
    try:
        torch.set_float32_matmul_precision("high")
        with mock.patch.object(sw.Cluster, "measure", product):
            step(model, x)
        assert (len(step._runners), product.call_count, torch.backends.cuda.matmul.allow_tf32) == (2, 1, True)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_tf32_is_guarded_and_the_card_is_measured_with_it(cuda_ranks):
    cuda_ranks(1).run(follows_tf32)


def tunes_for_each_setting():
    x, entries = torch.ones(1024, 1024, device="cuda"), []
    with (
        mock.patch(
            "shardwright.backends.tuning._measure", lambda _, __, others, *rest: dict.fromkeys(map(str, others))
        ),
        mock.patch("shardwright.backends.triton.backend.TritonBackend._bind", lambda *_: lambda: None),
    ):
        for precision in "high", "high", "highest":
            torch.set_float32_matmul_precision(precision)
            sw.jit(lambda x: x * x + 1)(x)
            entries.append(cache.usage()["tuning"].entries)
    return entries


def test_timings_with_tf32_are_kept_apart(cuda_ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path))
    assert cuda_ranks(1).run(tunes_for_each_setting) == [[1, 1, 2]]


def switches_tf32_within():
    def step(x):
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            return x @ x
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    with pytest.raises(sw.Error, match=r"test_kernels.py:\d+: .*TF32"):
        sw.jit(step, fullgraph=True)(torch.ones(2, 2, device="cuda"))
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_product_under_another_tf32_setting_than_the_call_is_refused(cuda_ranks):
    cuda_ranks(1).run(switches_tf32_within)

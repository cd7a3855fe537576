"""A step may branch on whether values are finite, and a GradScaler may skip an update."""

import math

import pytest
import torch
from torch import nn

import shardwright as sw
from tests.integration.loops.rig import UNEQUAL, batch, check, eager, loss_of, network
from tests.oracle import assert_same, cluster, state_of

jit = sw.jit(backend="reference", fullgraph=True)


def spoiled(number, bad, dtype=torch.float64, poison=math.nan):
    """The bad value is in the last row, which only the slowest rank sees."""
    x, labels = batch(number, dtype=dtype)
    x[-1, 0] = poison if number in bad else x[-1, 0]
    return x, labels


def guarded_step(model, optimizer, x, labels):
    loss = loss_of(model, x, labels)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    if finite := bool(torch.isfinite(norm)):
        optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), finite


def skipping(decorate, bad):
    model = nn.Sequential(network(), nn.Dropout(0.2))
    optimizer, step, results = torch.optim.AdamW(model.parameters(), lr=0.01), decorate(guarded_step), {}
    for number in range(5):
        results[f"loss {number}"], results[f"finite {number}"] = step(model, optimizer, *spoiled(number, bad))
    sw.gather(model, optimizer)
    return results | state_of(model, optimizer) | {"next draw": torch.rand(())}


def test_a_skipped_update_leaves_parameters_moments_and_counters_alone():
    assert check(skipping, (0, 3), backend="c")["0.0.weight.step"] == 3


def with_idle_ranks():
    slow = cluster([5, 8, 3], bandwidth="1 kB/s")
    return skipping(sw.parallelize(cluster=slow, backend="reference"), (2,))


def test_ranks_that_the_plan_leaves_idle_skip_too(ranks):
    for results in ranks(3).run(with_idle_ranks):
        torch.testing.assert_close(results, skipping(eager, (2,)), rtol=1e-9, atol=1e-9, equal_nan=True)


@pytest.mark.parametrize(
    "is_bad",
    [
        lambda x: not x.isfinite().all(),
        lambda x: x.isnan().any() or x.isinf().any(),
        lambda x: (x != x).sum() > 0,
        lambda x: not math.isfinite(x.sum()),
        lambda x: math.isnan(x.sum()),
        lambda x: torch.stack([row.half().isfinite().all() for row in x]).all().logical_not().item(),
        lambda x: any(torch.isposinf(row).any() for row in x),
    ],
)
def test_the_ways_to_ask(is_bad):
    def function(x):
        return x.nan_to_num(1, 2, 3) if is_bad(x) else x * 2

    compiled = jit(function)
    for poison in (0.5, math.nan, math.inf, 0.25, -math.inf):
        x, _ = spoiled(0, [0], poison=poison)
        torch.testing.assert_close(compiled(x), function(x), equal_nan=True)


def repairing(decorate):
    """The loss raises on NaN, so it must not run on the side that the step does not take."""

    @decorate
    def function(model, x):
        p = x.sigmoid()
        if not model(x).isfinite().all():
            p = p.nan_to_num(0.5)
        return nn.functional.binary_cross_entropy(p, torch.ones_like(p))

    model = network().requires_grad_(False)
    return {str(number): function(model, spoiled(number, [1])[0]) for number in range(3)}


def test_a_check_on_the_side_not_taken_does_not_raise(ranks):
    check(repairing, ranks=ranks)


def test_the_unusual_side_may_raise_and_then_nothing_has_changed():
    @jit
    def step(model, optimizer, x, labels):
        loss_of(model, x, labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step(model, optimizer, *batch(0))
    before = state_of(model)
    with pytest.raises(RuntimeError, match="non-finite"):
        step(model, optimizer, *spoiled(1, [1]))
    assert_same(state_of(model), before, tolerance=0)


@pytest.mark.parametrize("condition", [lambda x: x.sum() > 0, lambda x: (x.isfinite() & (x < 9)).all()])
def test_the_error_for_any_other_branch_says_how_to_skip(condition):
    with pytest.raises(sw.Error, match=r"test_skipping.py:\d+: .*if torch.isfinite\(x\).all\(\): optimizer.step\(\)"):
        jit(lambda x: x if condition(x) else -x)(batch(0)[0])


def test_an_effect_that_would_happen_twice_is_refused():
    @torch.library.custom_op("loops::note", mutates_args=())
    def note(x: torch.Tensor) -> None:
        pass

    note.register_fake(lambda x: None)
    with pytest.raises(sw.Error, match="effect twice"):
        jit(lambda x: note(x) or bool(x.isnan().any()))(batch(0)[0])


def scaled_step(model, optimizer, scaler, x, labels):
    with torch.autocast("cpu", torch.float16):  # It leaves float64 alone.
        loss = loss_of(model, x, labels)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss.detach()


def scaling(decorate, dtype, bad, first_scale, fused=False):
    model, step, results = network(dtype), decorate(scaled_step), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=fused)
    scaler = torch.amp.GradScaler("cpu", first_scale, backoff_factor=1 / 16, growth_interval=2)
    for number in range(7):
        results[f"loss {number}"] = step(model, optimizer, scaler, *spoiled(number, bad, dtype))
        results[f"scale {number}"] = scaler.get_scale()
    sw.gather(model, optimizer)
    return results | state_of(model, optimizer) | scaler.state_dict()


@pytest.mark.parametrize(("bad", "fused"), [((0, 4), False), ((3,), True)])
def test_a_scaler_grows_backs_off_and_skips_as_in_eager(bad, fused):
    check(scaling, torch.float64, bad, 1024.0, fused)


def test_a_real_overflow_in_float16_skips_the_update_on_all_ranks(ranks):
    expected = check(scaling, torch.float32, (), 2.0**22, ranks=ranks, tolerance=2e-3)
    assert expected["scale 0"] == 2.0**18 and expected["scale 6"] > 2.0**14


def test_a_skipped_step_runs_no_second_backward_pass():
    step, model = jit(scaled_step), network()
    step(model, torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu"), *spoiled(0, [0]))
    assert ["# backward" in str(entry.captured.program) for entry in step._runners] == [True, False]


def test_a_scaler_that_is_updated_elsewhere_is_refused():
    def step(model, optimizer, scaler, x, labels):
        scaler.scale(loss_of(model, x, labels)).backward()
        scaler.step(optimizer)

    model, scaler = network(), torch.amp.GradScaler("cpu")
    with pytest.raises(sw.Error, match=r"update\(\) in one compiled function"):
        sw.parallelize(step, cluster=UNEQUAL).lower(model, torch.optim.SGD(model.parameters()), scaler, *batch(0))
    assert vars(scaler) == vars(torch.amp.GradScaler("cpu"))

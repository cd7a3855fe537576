"""Training loops, optimizers, checkpoints and models give eager's results on cards."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from tests.checkpoint import training
from tests.cuda import rig
from tests.cuda.device import counting
from tests.integration.loops import test_optimizers, test_selections, test_shapes_of_loops, test_skipping
from tests.integration.loops.rig import batch, eager, loss_of, network, strictly, train_step
from tests.oracle import assert_same, our_generator, state_of


def run_script(script, args):
    with counting() as counts:
        results = strictly(script, rig.decorator(), *args)
    assert counts.launches["mm"] and bool(counts.launches["nccl"]) == (dist.get_world_size() > 1)
    return results


@pytest.mark.parametrize(
    ("ranks", "script", "args"),
    [
        rig.swept(1, test_shapes_of_loops.accumulating_inside, ()),
        (2, test_shapes_of_loops.accumulating_across, (False,)),
        rig.swept(2, test_shapes_of_loops.adversarial, ()),
        rig.swept(1, test_shapes_of_loops.averaging, ()),
        rig.swept(1, test_shapes_of_loops.recomputing, ()),
        rig.swept(2, test_selections.masked_training, ()),
        (1, test_skipping.skipping, ((1,),)),
        (1, test_optimizers.with_groups, ("ASGD", 2)),
        rig.swept(2, test_optimizers.with_groups, ("NAdam", 3)),
    ],
)
def test_a_loop_that_leaves_its_model_on_the_host(cuda_ranks, ranks, script, args):
    expected = rig.on_host(script(eager, *args))
    for results in cuda_ranks(ranks).run(run_script, script, args):
        assert_same(rig.on_host(results), expected)


OPTIMIZERS = {
    "plain": torch.optim.AdamW,
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "capturable": lambda parameters: torch.optim.AdamW(parameters, torch.tensor(0.01).cuda(), capturable=True),
    "rate on the card": lambda parameters: torch.optim.SGD(parameters, torch.tensor(0.01).cuda(), 0.9),
    "ASGD": functools.partial(torch.optim.ASGD, t0=1),
}


def with_optimizer(name):
    decorate = sw.jit(backend="reference") if dist.get_world_size() == 1 else rig.decorator()
    ours, theirs = (rig.train(each, "cuda", OPTIMIZERS[name]) for each in (decorate, rig.plain))
    assert_same(ours, theirs, 1e-6)  # A capturable optimizer works out its corrections in float32.


@pytest.mark.parametrize(("ranks", "name"), [*((1, name) for name in OPTIMIZERS), rig.swept(2, "capturable")])
def test_an_optimizer_on_the_card(cuda_ranks, ranks, name):
    cuda_ranks(ranks).run(with_optimizer, name)


def resumes(folder, name, home):
    step, devices = rig.decorator()(train_step), (home, "meta" if home == "cpu" else home)
    first, second = (
        {"model": (model := network().to(x)), "optimizer": OPTIMIZERS[name](model.parameters())} for x in devices
    )
    for number in range(2):
        step(*first.values(), *(x.to(home) for x in batch(number)))
    sw.save(folder, **first)
    sw.load(folder, **second)
    stalls = []
    for state in first, second:
        for number in range(2, 4):
            with counting() as counts:
                step(*state.values(), *(x.to(home) for x in batch(number)))
        stalls.append(counts.synchronizations)
        sw.gather(*state.values())
    assert_same(state_of(*second.values()), state_of(*first.values()), 0)
    assert (len(step._runners), stalls[1]) == (2, stalls[0])


@pytest.mark.parametrize(
    ("ranks", "name", "home"),
    [(1, "fused", "cuda"), (2, "capturable", "cuda"), (1, "fused", "cpu"), rig.swept(1, "plain", "cpu")],
)
def test_a_run_goes_on_from_a_checkpoint(cuda_ranks, tmp_path, ranks, name, home):
    cuda_ranks(ranks).run(resumes, tmp_path / "checkpoint", name, home)


def train_and_save(folder):
    state = training.set_up()
    training.train(rig.decorator()(training.train_step), state, 2)
    sw.save(folder, **state)


def load_and_train(folder):
    state = training.set_up(seed=1, device="meta")
    sw.load(folder, **state)
    training.train(rig.decorator()(training.train_step), state, 1)
    return training.whole_state(state)


def test_two_cards_save_and_one_resumes_from_the_meta_device(cuda_ranks, tmp_path):
    cuda_ranks(2).run(train_and_save, tmp_path / "checkpoint")
    [resumed] = cuda_ranks(1).run(load_and_train, tmp_path / "checkpoint")
    training.train(training.train_step, state := training.set_up(), 3, our_generator)
    assert_same(resumed, training.whole_state(state))


def scaled(decorate, home, outside):
    @decorate
    def step(model, optimizer, scaler, x, labels):
        with contextlib.nullcontext() if outside else torch.autocast("cuda", torch.float16):
            logits = model(x)
            loss = torch.nn.functional.cross_entropy(logits, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return logits.detach()

    model, scaler, results = network(torch.float32).to(home), torch.amp.GradScaler(init_scale=2.0**19), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(4):
        with torch.autocast("cuda", torch.float16, enabled=outside):
            results[f"logits {number}"] = step(
                model, optimizer, scaler, *(x.to(home) for x in batch(number, dtype=torch.float32))
            )
    sw.gather(model)
    return rig.on_host(results | state_of(model) | {"scale": scaler.get_scale()})


def mixes_precision(home, outside):
    expected = scaled(rig.plain, "cuda", outside)
    assert expected["logits 0"].dtype == torch.float16 and 2.0**15 < expected["scale"] < 2.0**19
    assert_same(scaled(rig.decorator(), home, outside), expected, 3e-3)


@pytest.mark.parametrize(
    ("ranks", "home", "outside"), [(1, "cpu", True), rig.swept(2, "cpu", False), (1, "cuda", False)]
)
def test_autocast_and_a_scaler_act_wherever_the_model_lies(cuda_ranks, ranks, home, outside):
    cuda_ranks(ranks).run(mixes_precision, home, outside)


def moves_its_batch():
    def decorate(function, decorator=rig.decorator()):  # noqa: B008
        step = decorator(lambda model, optimizer, x, labels: function(model, optimizer, x.cuda(), labels.cuda()))
        return lambda model, optimizer, x, labels: step(model, optimizer, x.cpu(), labels.cpu())

    rig.assert_trains_as_eager(decorate, "cuda")


def test_a_step_may_move_its_batch_to_its_model(cuda_ranks):
    cuda_ranks(2).run(moves_its_batch)


def deals_rows(mode):
    step, rank = rig.decorator(batch=mode)(train_step), dist.get_rank()
    rows = slice(*[(0, 2), (2, 7)][rank]) if mode == "local" else slice(7 - 3 * rank)

    def on_own_rows(model, optimizer, x, labels):
        return step(model, optimizer, x[rows], labels[rows])

    rig.assert_trains_as_eager(lambda _: on_own_rows, "cuda")


@pytest.mark.parametrize("mode", ["local", rig.swept("rank0")])
def test_ranks_pass_their_own_rows(cuda_ranks, mode):
    cuda_ranks(2).run(deals_rows, mode)


def differentiates_from_outside():
    model, (x, labels) = network().cuda(), (x.cuda() for x in batch(0))
    gradients = [
        torch.autograd.grad(function(model, x, labels), [*model.parameters()])
        for function in (sw.jit(loss_of, backend="reference"), loss_of)
    ]
    torch.testing.assert_close(*gradients)
    assert sw.verify(sw.jit(train_step, backend="reference"), model, torch.optim.Adam(model.parameters()), x, labels)


def test_backward_from_outside_and_verify(cuda_ranks):
    cuda_ranks(1).run(differentiates_from_outside)


def filled_row_by_row(h):
    rows = torch.zeros(h.shape, dtype=h.dtype)
    for number in range(2):
        rows[number] = h[number] * 2
    return (rows * h).sum()


def added_up(h):
    total, columns = torch.tensor(0.0, dtype=h.dtype), torch.zeros(5, dtype=h.dtype)
    total += h.sum()
    columns += h.sum(0)
    with torch.no_grad():
        count = torch.tensor(0)
        count += (h > 0).sum()
    return (total + (columns * h).sum() + columns.sum()) / count


def brought_back(h):
    h = h * torch.tensor([2.0], device=h.device)
    return (h.cpu() * h)[torch.arange(3), torch.tensor([0, 4, 1])].sum()


def assert_same_gradients(model, loss, *inputs):
    def step(model, *inputs):
        (result := loss(model, *inputs)).backward()
        return result.detach()

    twin = copy.deepcopy(model)
    torch.testing.assert_close(rig.decorator()(step)(model, *inputs), step(twin, *inputs))
    sw.gather(model)
    assert_same(state_of(model), state_of(twin))


def makes_host_tensors(loss):
    assert_same_gradients(network(), lambda model, x: loss(model(x)), batch(0)[0])


@pytest.mark.parametrize("loss", [filled_row_by_row, added_up, brought_back])
def test_a_step_for_a_model_on_the_host_may_make_tensors_there(cuda_ranks, loss):
    cuda_ranks(1).run(makes_host_tensors, loss)


def recurs(kind):
    x = torch.randn(3, 2, 4, dtype=torch.float64)
    assert_same_gradients(kind(4, 3).double(), lambda model, x: model(x)[0].square().sum(), x)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers(cuda_ranks, kind):
    cuda_ranks(1).run(recurs, kind)


def normalizes_as_with_cudnn(trains):
    """The stand-in has no cuDNN. On a real card, `torch.batch_norm` makes this call."""

    def loss(norm, x):
        arguments = x, norm.weight, norm.bias, norm.running_mean, norm.running_var, trains, 0.1, 1e-5
        return (torch.cudnn_batch_norm(*arguments)[0] if x.is_cuda else torch.batch_norm(*arguments, False)).cos().sum()

    assert_same_gradients(torch.nn.BatchNorm2d(3).double(), loss, torch.randn(2, 3, 4, 4, dtype=torch.float64))


@pytest.mark.parametrize("trains", [True, False])
def test_the_batch_norm_of_cudnn(cuda_ranks, trains):
    cuda_ranks(1).run(normalizes_as_with_cudnn, trains)

"""Loops as people write them: accumulation, mixed precision, two models, recomputation and generation."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from tests.integration.loops.rig import batch, check, compiled, eager, loss_of, network, train_step
from tests.oracle import no_narrowing, state_of


def accumulating_inside(decorate):
    @decorate
    def step(model, optimizer, x, labels):
        for part in zip(x.chunk(2), labels.chunk(2), strict=True):
            (loss_of(model, *part) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(2):
        step(model, optimizer, *batch(number, 11))
    sw.gather(model)
    return state_of(model)


def accumulating_across(decorate, scaled):
    """The run ends with gradients pending."""

    @decorate
    def accumulate(model, scaler, x, labels):
        scaler.scale(loss_of(model, x, labels) / 2).backward()

    @decorate
    def update(model, optimizer, scaler):
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return norm

    model, scaler, results = network(), torch.amp.GradScaler("cpu", enabled=scaled), {}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for number in range(7):
        x, labels = batch(number)
        accumulate(model, scaler, x / (number != 2 or not scaled), labels)
        if number % 2:
            results[f"norm {number}"] = update(model, optimizer, scaler)
            schedule.step()
    sw.gather(model, optimizer)
    return results | state_of(model, optimizer) | scaler.state_dict()


def test_accumulation_within_a_call():
    check(accumulating_inside)


def test_accumulation_with_the_update_in_a_second_function(ranks):
    check(accumulating_across, False, ranks=ranks, backend="c")


def test_an_overflow_in_one_part_skips_the_whole_update():
    assert check(accumulating_across, True)["0.weight.step"] == 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.norm, self.qkv, self.out = (
            nn.Conv1d(1, 4, 1),
            nn.LayerNorm(6),
            nn.Linear(6, 18),
            nn.Linear(24, 5),
        )

    def forward(self, x):
        x = self.mix(x[:, None])
        attended = F.scaled_dot_product_attention(*self.qkv(self.norm(x.float()))[:, None].chunk(3, -1), is_causal=True)
        return self.out(F.gelu(x + attended[:, 0]).flatten(1))


def mixed(decorate, dtype, outside):
    @decorate
    def step(model, x, labels):
        with contextlib.nullcontext() if outside else torch.autocast("cpu", dtype):
            logits = model(x)
            loss = F.cross_entropy(logits, labels)
        loss.backward()
        return {"logits": logits.detach(), "loss": loss.detach()}

    model = Block()
    with torch.autocast("cpu", dtype, enabled=outside):
        results = step(model, *batch(0, dtype=torch.float32))
    assert results["logits"].dtype == dtype
    sw.gather(model)
    return results | state_of(model)


@pytest.mark.parametrize(("dtype", "outside"), [(torch.bfloat16, False), (torch.float16, True)])
def test_autocast_gives_the_dtypes_of_eager_and_is_as_accurate(ranks, dtype, outside):
    model, (x, labels), theirs = Block().double(), batch(0), mixed(eager, dtype, outside)
    with no_narrowing():
        (loss := F.cross_entropy(logits := model(x), labels)).backward()
    exact = {"logits": logits.detach(), "loss": loss.detach()} | state_of(model)
    for ours in compiled(mixed, dtype, outside, ranks=None if outside else ranks):
        assert {name: x.dtype for name, x in ours.items()} == {name: x.dtype for name, x in theirs.items()}
        for name, x in exact.items():
            allowed = 2 * (theirs[name] - x).norm() + torch.finfo(dtype).eps * x.norm()
            assert (ours[name] - x).norm() <= allowed, name


def adversarial(decorate):
    @decorate
    def step(forger, critic, optimizers, noise, real):
        fake = forger(noise)
        (F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()).backward()
        optimizers[1].step()
        critic.requires_grad_(False)
        (loss := F.softplus(-critic(fake)).mean()).backward()
        critic.requires_grad_(True)
        optimizers[0].step()
        for optimizer in optimizers:
            optimizer.zero_grad()
        return loss.detach()

    forger, critic = network(), nn.Sequential(nn.Linear(5, 12), nn.LeakyReLU(), nn.Linear(12, 1)).double()
    optimizers = torch.optim.Adam(forger.parameters(), lr=0.01), torch.optim.SGD(critic.parameters(), 0.1, 0.9)
    losses = [step(forger, critic, optimizers, batch(number)[0], batch(9)[0][:, 1:]) for number in range(3)]
    sw.gather(forger, critic, optimizers)
    critics = {f"critic {name}": x for name, x in state_of(critic, optimizers[1]).items()}
    return state_of(forger, optimizers[0]) | critics | {"losses": torch.stack(losses)}


def test_two_models_and_two_optimizers(ranks):
    check(adversarial, ranks=ranks)


def averaging(decorate):
    @decorate
    def step(model, optimizer, teacher, x):
        with torch.no_grad():
            wanted = teacher(x.flip(0))
        F.mse_loss(model(x), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)([*teacher.parameters()], [*model.parameters()], None)

    model, teacher = network(), network(seed=1).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(3):
        step(model, optimizer, teacher, batch(number)[0])
    sw.gather(model, teacher)
    return state_of(nn.ModuleList([model, teacher]))


def test_a_teacher_that_is_a_moving_average():
    check(averaging, backend="c")


class Recomputing(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[2], checkpoint(self[1], self[0](x), use_reentrant=True), use_reentrant=False)


def recomputing(decorate):
    model, step = Recomputing(*network()), decorate(train_step)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(2):
        step(model, optimizer, *batch(number))
    sw.gather(model)
    return state_of(model)


def test_both_kinds_of_activation_checkpointing(ranks):
    check(recomputing, ranks=ranks, backend="c")


def generating(decorate):
    from transformers import GPT2Config, GPT2LMHeadModel

    @decorate
    def step(model, optimizer, tokens):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=13, n_positions=9, n_embd=6, n_layer=1, n_head=3, bos_token_id=0, eos_token_id=None)
    model, tokens = GPT2LMHeadModel(config).double(), torch.randint(13, (5, 4))
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9), {}
    for number in range(3):
        with no_narrowing():
            step(model, optimizer, tokens)
        sw.gather(model)
        if number == 2 or not dist.is_initialized() or dist.get_rank() == 0:
            results["text"] = model.eval().generate(tokens, attention_mask=tokens >= 0, max_new_tokens=3)
            model.train()
    assert decorate is eager or len(step._runners) == 2
    sw.gather(optimizer)
    return results | state_of(model, optimizer)


def test_generating_on_rank_0_alone_has_no_effect_on_later_steps(ranks):
    check(generating, ranks=ranks)

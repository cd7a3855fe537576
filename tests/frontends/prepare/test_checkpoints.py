"""A prepared model is saved, loaded and gathered like any split one, also if it fits on no rank."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardwright as sw
from tests.checkpoint import training
from tests.frontends.prepare.rig import preparing
from tests.frontends.prepare.test_models import llama, optimizer_for, tokens
from tests.integration.loops.rig import batch, network, train_step
from tests.oracle import assert_same, no_narrowing, our_generator


def prepared_state(ranks, **options):
    state = training.set_up(**options)
    preparing(ranks, shares=(5, 3, 2)[:ranks])(state["model"], state["optimizer"])
    return state


def train_and_save(folder):
    """A backward pass is still waiting when the checkpoint is taken."""
    state = prepared_state(3)
    training.train(training.train_step, state, 2)
    training.accumulate(state["model"], training.batch(state))
    sw.save(folder, **state)
    weights = sw.state_dict(state["model"])
    assert all(type(x) is torch.Tensor for x in weights.values()) and bool(weights) == (dist.get_rank() == 0)
    training.train(training.train_step, state, 2)
    sw.load(folder, **state)
    training.train(training.train_step, state, 1)
    return training.whole_state(state)


def test_a_load_rewinds_a_prepared_loop(tmp_path):
    model = network()
    model, optimizer = preparing()(model, torch.optim.SGD(model.parameters(), 0.1))
    train_step(model, optimizer, *batch(0))
    sw.save(tmp_path / "checkpoint", model=model, optimizer=optimizer)
    loss = train_step(model, optimizer, *batch(1))
    sw.load(tmp_path / "checkpoint", model=model, optimizer=optimizer)
    torch.testing.assert_close(train_step(model, optimizer, *batch(1)).item(), loss.item(), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_a_run_goes_on_from_a_checkpoint(ranks, tmp_path):
    everyone = ranks(3).run(train_and_save, tmp_path / "checkpoint")
    sw.load(tmp_path / "checkpoint", **(resumed := prepared_state(1, seed=1, device="meta")))
    training.train(training.train_step, resumed, 1)
    everyone.append(training.whole_state(resumed))

    training.train(training.train_step, state := training.set_up(), 2, our_generator)
    rows = training.batch(state)
    with our_generator():
        training.accumulate(state["model"], rows)
    training.train(training.train_step, state, 1, our_generator)
    for results in everyone:
        assert_same(results, training.whole_state(state))


def wide_network():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(256, 256, bias=False), nn.Tanh()))).double()


def accumulate_and_evaluate(model, optimizer):
    rows, log = torch.randn(5, 4, 256, dtype=torch.float64, generator=torch.Generator().manual_seed(0)), []
    with torch.no_grad():
        log.append(model(rows[4]).sum())
    for number in range(4):
        (loss := model(rows[number]).square().mean()).backward()
        log.append(loss.item())
        if number % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
    return torch.tensor(log, dtype=torch.float64)


def train_within(folder, memory):
    with torch.device("meta"):
        model = wide_network()
    model, optimizer = preparing(3, memory=memory, backend="c")(model, torch.optim.SGD(model.parameters(), 0.1))
    sw.load(folder, model=model)
    log = accumulate_and_evaluate(model, optimizer)
    for record in sw.loop_of(model)._history.programs.values():
        assert all(peak <= limit for peak, limit in zip(record.plan.peak_memory, memory, strict=True))
    return {"log": log, **sw.state_dict(model)}


@pytest.mark.slow
def test_a_model_that_fits_on_no_rank(ranks, tmp_path):
    sw.save(tmp_path / "weights", model=(model := wide_network()))
    size = sum(x.nbytes for x in model.parameters())
    results = ranks(3).run(train_within, tmp_path / "weights", [size - 1] * 3)[0]
    log = accumulate_and_evaluate(model, torch.optim.SGD(model.parameters(), 0.1))
    assert_same(results, {"log": log, **model.state_dict()})


def tune(model, prepare, load=lambda model: None):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)).double()
    optimizer = optimizer_for(model)
    prepare(model, optimizer)
    load(model)
    with no_narrowing():
        model(**tokens(0)).loss.backward()
    optimizer.step()
    return model


def tune_and_save(folder):
    with torch.device("meta"):
        base = llama()
    model = tune(base, preparing(3), lambda model: sw.load(folder / "adapter", model=model))
    sw.save_adapter(folder / "tuned", model)


@pytest.mark.slow
def test_an_adapter_is_loaded_tuned_and_saved(ranks, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    expected = tune(base, lambda model, _: model.save_pretrained(tmp_path / "adapter"))
    ranks(3).run(tune_and_save, tmp_path)
    tuned = llama()
    tuned = peft.get_peft_model(tuned, peft.LoraConfig(r=2)).double()
    sw.load(tmp_path / "tuned" / "adapter_model.safetensors", model=tuned)
    assert_same(tuned.state_dict(), expected.state_dict(), 1e-6)

"""Hugging Face models train in a prepared loop as they do in a plain one."""

import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.frontends.prepare.rig import check, programs_of, unprepared
from tests.oracle import no_narrowing
from tests.sampling import sample

VOCABULARY = 31


def llama(dtype=torch.float64, layers=1):
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 3, "num_hidden_layers": layers}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes)).to(dtype)


def optimizer_for(model):
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=3e-3, eps=1e-6)


def tokens(number, rows=5, length=6):
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(number))
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 3
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def wide(loop):
    @functools.wraps(loop)
    def in_float64(*args, **kwargs):
        with no_narrowing():
            return loop(*args, **kwargs)

    return in_float64


@wide
def with_varying_shapes(prepare):
    model = llama()
    model, optimizer = prepare(model, optimizer_for(model))
    log = []
    for number, shape in enumerate([(5, 6), (4, 7), (7, 9), (6, 5), (8, 11)]):
        outputs = model(**tokens(number, *shape))
        assert type(outputs) is transformers.modeling_outputs.CausalLMOutputWithPast
        outputs.loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        log += [outputs.loss.item(), norm.item(), outputs.logits.argmax(-1).tolist()]
    assert prepare is unprepared or [runs for holds, runs in programs_of(model) if holds] == [1, 4]
    model.eval()
    with torch.no_grad():
        outputs = model(**tokens(9))
    return [*log, outputs.loss, outputs.logits[:, -1].softmax(-1)], (model, optimizer)


def log_likelihoods(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"], use_cache=False).logits[:, :-1]
    chosen = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None]).squeeze(-1)
    return (chosen * batch["attention_mask"][:, 1:]).sum(-1)


@wide
def tuning_preferences(prepare, reentrant=False):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")).double()
    model, optimizer = prepare(model.train(), optimizer_for(model))
    log = []
    for number in range(3):
        batch = tokens(number, 6)
        policy = log_likelihoods(model, batch)
        with torch.no_grad(), model.disable_adapter():
            reference = log_likelihoods(model, batch)
        chosen, rejected = (policy - reference).chunk(2)
        (loss := -F.logsigmoid(chosen - rejected).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        log += [loss.item(), (chosen > rejected).sum().item()]
    assert prepare is unprepared or [runs for _, runs in programs_of(model)] == [1, 2]
    return log, (model, optimizer)


def with_reentrant_checkpointing(prepare):
    return tuning_preferences(prepare, reentrant=True)


@wide
def as_a_trainer_does(prepare):
    model = llama()
    model.gradient_checkpointing_enable()
    model, optimizer = prepare(model.train(), optimizer_for(model))
    total, log = torch.tensor(0.0, dtype=torch.float64), []
    model.zero_grad()
    for number in range(3):
        batches = [tokens(2 * number + part, 4, 5 + 2 * number + part) for part in range(2)]
        count = sum((batch["labels"] != -100).sum() for batch in batches)
        for batch in batches:
            (loss := model(**batch, num_items_in_batch=count, use_cache=False)["loss"]).backward()
            total = total if torch.isnan(loss.detach()) else total + loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        model.zero_grad()
        log += [total.item(), norm.item()]
    return log, (model, optimizer)


@wide
def distilling_and_generating(prepare):
    student, teacher = llama(), llama(layers=2).requires_grad_(False).eval()
    student, teacher, optimizer = prepare(student, teacher, optimizer_for(student))
    log = []
    for number in range(2):
        target = teacher(**tokens(number), output_hidden_states=True)
        outputs = student(**tokens(number), output_hidden_states=True)
        (loss := outputs[0] + F.mse_loss(outputs.hidden_states[-1], target.hidden_states[-1])).backward()
        optimizer.step()
        optimizer.zero_grad()
        log.append(loss.item())
    generated = student.eval().generate(tokens(0, 1)["input_ids"], max_new_tokens=4, do_sample=False)
    return [*log, generated], (student, optimizer)


LOOPS = [
    with_varying_shapes,
    tuning_preferences,
    with_reentrant_checkpointing,
    as_a_trainer_does,
    distilling_and_generating,
]


@pytest.mark.parametrize("loop", sample(LOOPS, [tuning_preferences]))
def test_in_one_process(loop):
    check(loop)


@pytest.mark.parametrize("loop", sample(LOOPS, []))
def test_on_unequal_ranks(ranks, loop):
    check(loop, ranks)


def under_autocast(prepare):
    model = llama(torch.float32)
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    log = []
    for number in range(2):
        batch = tokens(number)
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(batch["input_ids"]).logits
            loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log += [loss.item(), logits.element_size(), loss.element_size()]
    return log, (model, optimizer)


@pytest.mark.parametrize("on_ranks", sample([False, True], [False]))
def test_autocast(ranks, on_ranks):
    expected = check(under_autocast, ranks if on_ranks else None, tolerance=3e-3)
    assert (expected["log 1"], expected["log 2"]) == (2, 4)

"""Five unchanged models train on three unequal ranks as they do in eager PyTorch."""

import contextlib
import copy

import pytest
import torch
import transformers

import shardwright as sw
from benchmarks.models import VGG
from tests.oracle import assert_same, cluster, no_narrowing, our_generator, state_of
from tests.sampling import slow

ROWS, LENGTH, VOCABULARY = 7, 12, 61


def build(name, dropout):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6, "intermediate_size": 70}
    if name == "gpt2":
        rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=48, n_layer=2, n_head=6, **rates, **tokens))
    if name == "llama":
        config = transformers.LlamaConfig(num_key_value_heads=3, attention_dropout=dropout, **sizes, **tokens)
        return transformers.LlamaForCausalLM(config)
    if name == "bert":
        rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
        config = transformers.BertConfig(max_position_embeddings=32, **rates, **sizes, **tokens)
        return transformers.BertForMaskedLM(config)
    if name == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 24], depths=[1, 2], num_labels=5)
        model = transformers.ResNetForImageClassification(config)
        model.classifier.insert(1, torch.nn.Dropout(dropout))
        return model
    model = VGG(channels=(6, 10), hidden=40, image=16, classes=5)
    model.stages[0].append(torch.nn.Dropout(dropout))
    return model


def batch_for(name, step, dtype):
    """Rows are padded to different lengths, and the last ones, which a slow rank gets, are mostly ignored."""
    generator = torch.Generator().manual_seed(step)
    if name in ("resnet", "vgg"):
        labels = torch.randint(5, (ROWS,), generator=generator)
        labels[-2:] = -100
        return {
            "images" if name == "vgg" else "pixel_values": torch.randn(ROWS, 3, 16, 16, generator=generator).to(dtype),
            "labels": labels,
        }
    mask = torch.arange(LENGTH) < torch.tensor([12, 11, 12, 9, 7, 3, 2])[:, None]
    ids = torch.randint(1, VOCABULARY, (ROWS, LENGTH), generator=generator) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def train_step(model, optimizer, batch):
    loss = model(**batch)["loss"]
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), norm


def train(step, model, name, dtype, around=contextlib.nullcontext):
    model = copy.deepcopy(model).to(dtype)
    # Adam divides by the gradient's size. With a tiny epsilon, a gradient that is only rounding error would count.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1, eps=1e-6)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 / (1 + done))
    torch.manual_seed(5)
    results, facts = {}, {}
    with no_narrowing() if dtype == torch.float64 else contextlib.nullcontext():
        for number in range(3):
            with around():
                results[f"loss {number}"], results[f"norm {number}"] = step(
                    model, optimizer, batch_for(name, number, dtype)
                )
            schedule.step()
        if hasattr(step, "lower"):
            lowered = step.lower(model, optimizer, batch_for(name, 0, dtype))
            moments = [state["exp_avg"] for state in optimizer.state.values()]
            facts = {
                "flops": lowered.plan.flops,
                "whole": lowered.plan.report.whole,
                "kernels": len(lowered.kernels),
                "programs": len(step._runners),
                "stored": sum(x.shard.local.numel() for x in moments) / sum(x.numel() for x in moments),
            }
    sw.gather(model, optimizer)
    return results | state_of(model, optimizer), facts


def on_rank(name, dropout, dtype):
    torch.manual_seed(torch.distributed.get_rank())  # Rank 0's initial values win.
    return train(
        sw.parallelize(train_step, cluster=cluster([5, 3, 2]), fullgraph=True), build(name, dropout), name, dtype
    )


def largest_error(state, exact):
    return max(((state[name] - x).abs().max() / (x.abs().max() + 1e-3)).item() for name, x in exact.items())


EXACT, ROUNDED = (torch.float64, 0.2), (torch.float32, 0.0)
CASES = [
    ("llama", *EXACT),
    slow("llama", *ROUNDED),
    *(slow(name, *precision) for name in ("gpt2", "bert", "resnet", "vgg") for precision in (EXACT, ROUNDED)),
]


@pytest.mark.parametrize(("name", "dtype", "dropout"), CASES, ids=str)
def test_three_steps_on_three_unequal_ranks_match_eager(ranks, name, dropout, dtype):
    answers = ranks(3).run(on_rank, name, dropout, dtype)

    torch.manual_seed(0)
    model = build(name, dropout)
    exact, _ = train(train_step, model, name, torch.float64, our_generator)
    state, facts = answers[0]
    assert exact["norm 0"] > 0.1, "the clipping has to bite"
    if dtype == torch.float64:
        assert_same(state, exact)
    else:
        eager, _ = train(train_step, model, name, dtype, our_generator)
        assert state.keys() == exact.keys()
        assert largest_error(state, exact) < 4 * largest_error(eager, exact) + 1e-6
    for other, _ in answers[1:]:
        assert_same(other, state, tolerance=0)

    shares = [flops / sum(facts["flops"]) for flops in facts["flops"]]
    assert shares == pytest.approx([0.5, 0.3, 0.2], abs=0.08)
    assert facts["whole"] == ()
    assert facts["kernels"] > 10
    assert facts["programs"] == 2, "the first step and the steady one, whatever the schedule does"
    assert sum(facts["stored"] for _, facts in answers) < 1.2, "the optimizer's state is dealt out, not repeated"

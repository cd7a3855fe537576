"""Tiny Hugging Face folders, and models to load them into."""

import torch
import transformers

import shardwright as sw
from tests.checkpoint.training import message_of
from tests.oracle import assert_same, state_of

SIZES = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}


def saved(folder, kind, family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options, bos_token_id=None, eos_token_id=None)
    kind.from_config(config).save_pretrained(folder, max_shard_size="2KB")
    return folder


def on_meta(folder, kind=transformers.AutoModelForCausalLM, **changes):
    with torch.device("meta"):
        return kind.from_config(transformers.AutoConfig.from_pretrained(folder, **changes))


def whole(folder, kind=transformers.AutoModelForCausalLM, **changes):
    return kind.from_config(transformers.AutoConfig.from_pretrained(folder, **changes))


def refused(path, model):
    """The error, having checked that the load changed nothing."""
    before = state_of(model)
    message = message_of(lambda: sw.load(path, model=model))
    assert_same(state_of(model), before, tolerance=0)
    return message


def fine_tune(model, optimizer, tokens):
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


TOKENS = torch.arange(24).view(4, 6) % 11

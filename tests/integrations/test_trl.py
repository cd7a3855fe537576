"""TRL's trainers log on unequal ranks what they log in one process. `make test-slow` installs TRL."""

import random

import peft
import pytest
import tokenizers
import torch
import transformers

from tests.frontends.prepare.test_models import VOCABULARY, llama
from tests.integrations.rig import check
from tests.integrations.test_transformers import log_of, saved_weights, settings, trainer_for

pytestmark = pytest.mark.slow

WORDS = [f"w{number}" for number in range(VOCABULARY - 2)]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(["<pad>", "<end>", *WORDS])}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def dataset(count, *columns):
    import datasets

    draw = random.Random(count)
    texts = {x: [" " + " ".join(draw.choices(WORDS, k=draw.randint(2, 5))) for _ in range(count)] for x in columns}
    return datasets.Dataset.from_dict(texts)


def tuning(run, method, is_adapted):
    import trl

    columns = ("prompt", "completion") if method == "SFT" else ("prompt", "chosen", "rejected")
    options = {"gradient_accumulation_steps": 2, "bf16": False, "use_cpu": True, "max_steps": 2}
    options["pad_to_multiple_of"] = 16
    arguments = getattr(trl, f"{method}Config")(**settings(run, eval_strategy="steps", eval_steps=2, **options))
    parts = {
        "train_dataset": dataset(24, *columns),
        "eval_dataset": dataset(6, *columns),
        "processing_class": tokenizer(),
    }
    if is_adapted:
        parts["peft_config"] = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    elif method == "DPO":
        parts["ref_model"] = llama(torch.float32, layers=2)
    trainer = trainer_for(run, llama(torch.float32), arguments, getattr(trl, f"{method}Trainer"), **parts)
    trainer.train()
    return log_of(trainer), saved_weights(trainer, f"{'adapter_' * is_adapted}model.safetensors")


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_tuning(ranks, tmp_path, method, is_adapted):
    check(ranks, tuning, tmp_path, method, is_adapted, tolerance=1e-4)

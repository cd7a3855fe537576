"""Teach a small Llama to sort digits with Hugging Face's Trainer. Only the import of `Trainer` is Shardwright's.

torchrun --nproc-per-node 2 examples/with_trainer.py --out sorter

It goes on from the last checkpoint in that folder, on any number of ranks. Each rank makes only its share of a batch.
"""

import argparse
import os

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from shardwright.transformers import Trainer

DIGITS = 6


class Digits(torch.utils.data.Dataset):
    """Each row is some digits, and then the same digits in order. Only the second half is scored."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        digits = torch.randint(10, (DIGITS,), generator=torch.Generator().manual_seed(self.numbers[index]))
        ordered, unscored = digits.sort().values, torch.full_like(digits, -100)
        return {"input_ids": torch.cat([digits, ordered]), "labels": torch.cat([unscored, ordered])}


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, DIGITS - 1 : -1].argmax(-1), prediction.label_ids[:, DIGITS:]
    return {"accuracy": (guesses == labels).all(1).mean()}


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--out", required=True, help="a folder for checkpoints and the model")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--rows", type=int, default=24, help="of a batch, for each device")
options = parser.parse_args()

transformers.set_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=10, **sizes))
arguments = transformers.TrainingArguments(
    options.out,
    per_device_train_batch_size=options.rows,
    per_device_eval_batch_size=options.rows,
    max_steps=options.steps,
    learning_rate=3e-3,
    logging_steps=1 / 6,
    eval_strategy="steps",
    eval_steps=1 / 2,
    save_steps=1 / 2,
    disable_tqdm=True,
)
train, test = Digits(range(96, 50_000)), Digits(range(96))
trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=test, compute_metrics=accuracy)
trainer.train(os.path.isdir(options.out) and get_last_checkpoint(options.out))
trainer.save_model()

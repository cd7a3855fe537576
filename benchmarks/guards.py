"""What guards cost: in a steady call of a model with 300 parameters, and in a capture with a Trainer in reach."""

import argparse
import statistics
import tempfile
import time

import torch
import transformers

import shardwright as sw
from shardwright.capture import Frame


def llama(layers: int) -> tuple[torch.nn.Module, torch.optim.Optimizer, dict[str, torch.Tensor]]:
    """It is narrow, since only the number of its tensors and modules counts."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 32}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))
    tokens = torch.randint(32, (2, 4))
    return model, torch.optim.AdamW(model.parameters()), {"input_ids": tokens, "labels": tokens.clone()}


def train_step(model, optimizer, batch):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def steady(rounds: int) -> None:
    """Each round follows a real step and a scheduler's, which leave the processor's caches cold."""
    model, optimizer, batch = llama(33)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=rounds + 4)
    step, seconds = sw.jit(train_step, tune=0), {"after a step": [], "checked again": []}
    step(model, optimizer, batch)  # It creates the optimizer's state.
    for _ in range(rounds + 3):
        step(model, optimizer, batch)
        schedule.step()
        captured = step._runners[-1].captured
        arguments = {"model": model, "optimizer": optimizer, "batch": batch}
        for times in seconds.values():
            start = time.perf_counter()
            assert captured.is_for(Frame(train_step, arguments, policy=captured.spec))
            times.append(time.perf_counter() - start)
    for when, times in seconds.items():
        low, median, high = (1e3 * x for x in statistics.quantiles(times[3:]))
        print(f"Guards of {len([*model.parameters()])} parameters, {when}: {median:.2f} ms ({low:.2f}-{high:.2f})")


def capture_with_trainer(rounds: int) -> None:
    model, optimizer, batch = llama(2)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, report_to=[], use_cpu=True)
        rows = [{"input_ids": torch.ones(4, dtype=torch.long)} for _ in range(10_000)]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
    steps = (
        lambda batch: train_step(model, optimizer, batch),
        lambda batch: train_step(trainer.model, trainer.optimizer, batch),
    )

    def seconds(step) -> float:
        start = time.perf_counter()
        sw.jit(step).lower(batch)
        return time.perf_counter() - start

    times = [[seconds(step) for step in steps] for _ in range(rounds + 1)][1:]
    low, median, high = statistics.quantiles(through / plain for plain, through in times)
    print(f"A capture through a Trainer, over one without: {median:.2f} ({low:.2f}-{high:.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="of captures; there are five times as many steady calls")
    options = parser.parse_args()
    torch.set_num_threads(1)
    steady(5 * options.rounds)
    capture_with_trainer(options.rounds)

"""Teach a small Mixtral to sort digits, with a balancing loss and gradient accumulation.

torchrun --nproc-per-node 2 examples/experts.py
"""

import argparse
import os

import torch
import transformers

import shardwright as sw

DIGITS, EXPERTS, MICRO_BATCHES = 6, 8, 2


def draw_batch(rows):
    """Each row is some digits, and then the same digits in order. Only the second half is scored."""
    digits = torch.randint(10, (rows, DIGITS))
    ordered = digits.sort().values
    unscored = torch.full_like(digits, -100)
    return {"input_ids": torch.cat([digits, ordered], 1), "labels": torch.cat([unscored, ordered], 1)}


@sw.parallelize
def accumulate(model, batch):
    output = model(**batch, output_router_logits=True, use_cache=False)
    (output.loss / MICRO_BATCHES).backward()
    first_choices = torch.cat(output.router_logits).argmax(-1)
    return output.loss.detach(), torch.nn.functional.one_hot(first_choices, EXPERTS).float().mean(0)


@sw.parallelize
def update(model, optimizer):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    torch.manual_seed(0)  # on every rank, so that all draw the same batches
    config = transformers.MixtralConfig(
        vocab_size=10,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        router_aux_loss_coef=0.01,
        eos_token_id=None,
    )
    model = transformers.MixtralForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, options.steps // 10, options.steps)

    for step in range(1, options.steps + 1):
        for _ in range(MICRO_BATCHES):
            loss, load = accumulate(model, draw_batch(32))
        update(model, optimizer)
        scheduler.step()
        if step % 20 == 0 or step == options.steps:
            say(f"step {step:4}  loss {loss:.3f}  tokens by expert {' '.join(f'{share:4.0%}' for share in load)}")

    sw.gather(model)
    digits = torch.randint(10, (1, DIGITS))
    answer = model.eval().generate(digits, max_new_tokens=DIGITS)[0, DIGITS:]
    say(f"The model sorts {digits[0].tolist()} into {answer.tolist()}")


def say(message):
    if os.environ.get("RANK", "0") == "0":
        print(message, flush=True)


if __name__ == "__main__":
    main()

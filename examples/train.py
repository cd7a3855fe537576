"""Train a language model on a text, split over however many ranks it is launched on.

    torchrun --nproc-per-node 2 examples/train.py
    torchrun --nproc-per-node 2 examples/train.py --model distilbert/distilgpt2 --text book.txt
    torchrun --nproc-per-node 2 examples/train.py --out run     # again to resume, on any number of ranks
    SHARDWRIGHT_DISABLE=1 python examples/train.py     # the same training in eager PyTorch

It is an ordinary single-device script, apart from the lines that mention `sw` and the one that shows the plan.
"""

import argparse
import io
import json
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import shardwright as sw

IS_FIRST_RANK = os.environ.get("RANK", "0") == "0"
IS_COMPILED = os.environ.get("SHARDWRIGHT_DISABLE") != "1"
PROMPT_TOKENS, SAMPLE_TOKENS = 16, 100


def main():
    options = parse_options()
    text = read_text(options.text)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(options.seed)
    model, tokenizer = load_pretrained(options.model) if options.model else (small_llama(options), ByteTokenizer())
    tokens = torch.tensor(tokenizer.encode(text))
    if len(tokens) < 2 * options.seq:
        sys.exit(f"error: the text has {len(tokens)} tokens, but --seq {options.seq} needs {2 * options.seq}")
    if options.seq > context_length(model):
        sys.exit(f"error: --seq is {options.seq}, but the model takes at most {context_length(model)} tokens")
    tokens, held_out = tokens.tensor_split([-max(len(tokens) // 20, options.seq)])
    say(f"Training {model.num_parameters():,} parameters on {len(tokens):,} tokens")

    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr or (5e-5 if options.model else 1e-3))
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, options.steps // 10, options.steps)
    order = torch.Generator().manual_seed(options.seed)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "order": order}
    checkpoint, done = options.out and options.out / "checkpoint", 0
    if checkpoint and checkpoint.exists():
        done = sw.load(checkpoint, **state)["step"]
        say(f"Resuming after step {done}")

    parallelize = sw.parallelize(cluster=options.cluster)

    @parallelize
    def train_step(model, optimizer, batch):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    @parallelize
    @torch.no_grad()
    def evaluate(model, batch):
        return model(**batch, use_cache=False).loss

    for step in range(done + 1, options.steps + 1):
        batch = draw_batch(tokens, options, order)
        if step == done + 1 and IS_COMPILED:
            say("Planning")
            say(train_step.lower(model.train(), optimizer, batch).plan)  # every rank lowers, and one prints
        start = time.perf_counter()
        loss = train_step(model.train(), optimizer, batch).item()
        scheduler.step()
        if step in (1, options.steps) or step % max(1, options.steps // 20) == 0:
            say(f"step {step:4}/{options.steps}  loss {loss:.4f}  {time.perf_counter() - start:.3f} s")
        if step % options.every == 0 or step == options.steps:
            same_rows = torch.Generator().manual_seed(0)
            losses = [evaluate(model.eval(), draw_batch(held_out, options, same_rows)) for _ in range(4)]
            say(f"held-out loss {sum(losses) / len(losses):.4f}")
            if checkpoint:
                sw.save(checkpoint, **state, step=step)

    sw.gather(model)
    if IS_FIRST_RANK:
        if options.out:
            model.save_pretrained(options.out / "model")
            if options.model:
                tokenizer.save_pretrained(options.out / "model")
            say(f"Saved the model in {options.out / 'model'}")
        say(f"\nSample:\n{sample(model, tokenizer, tokens[:PROMPT_TOKENS])}")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a Hugging Face name or folder (default: a small new Llama that reads bytes)")
    parser.add_argument("--layers", type=int, default=4, help="of that Llama (default: %(default)s)")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=200, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--batch", type=int, default=16, help="rows a step, over all ranks (default: %(default)s)")
    parser.add_argument("--seq", type=int, default=64, help="tokens a row (default: %(default)s)")
    parser.add_argument("--lr", type=float, help="peak learning rate (default: 1e-3, or 5e-5 with --model)")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="for the checkpoint and the trained model")
    parser.add_argument("--every", type=int, default=100, help="steps between evaluations and saves (default: 100)")
    parser.add_argument("--cluster", type=Path, metavar="FILE", help="a cluster file (default: measure the ranks)")
    parser.add_argument("--seed", type=int, default=0, help="for weights, batches and dropout (default: %(default)s)")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.every, options.layers) < 1 or options.seq < 2:
        parser.error("--steps, --batch, --every and --layers must be at least 1, and --seq at least 2")
    if options.lr is not None and not options.lr > 0:
        parser.error("--lr must be positive")
    return options


def read_text(path):
    if path is None:
        return "\n".join(topics.values())
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()  # UTF-8 or UTF-16
    except OSError as error:
        sys.exit(f"error: cannot read --text {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: --text {path} is not valid text at byte {error.start}; save it as UTF-8")


class ByteTokenizer:
    """Every byte is a token, so there is no vocabulary to download."""

    def encode(self, text):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")


def small_llama(options):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=options.layers,
        num_attention_heads=4,
        max_position_embeddings=max(options.seq, PROMPT_TOKENS + SAMPLE_TOKENS),
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def load_pretrained(name):
    transformers.logging.set_verbosity_error()  # the whole text is longer than the model's context, and that is fine
    say(f"Loading {name}")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load --model {name}: {error}")


def context_length(model):
    return getattr(model.config, "max_position_embeddings", sys.maxsize)


def draw_batch(tokens, options, generator):
    """Random windows of the text. Every rank draws the same whole batch."""
    windows = tokens.unfold(0, options.seq, 1)
    rows = windows[torch.randint(len(windows), (options.batch,), generator=generator)]
    return {"input_ids": rows, "labels": rows.clone()}


def sample(model, tokenizer, prompt):
    prompt = prompt[None].to(model.device)
    length = min(prompt.shape[1] + SAMPLE_TOKENS, context_length(model))
    generated = model.eval().generate(
        prompt, attention_mask=torch.ones_like(prompt), max_length=length, do_sample=True, temperature=0.7
    )
    return tokenizer.decode(generated[0].tolist())


def say(message):
    if IS_FIRST_RANK:
        print(message, flush=True)


if __name__ == "__main__":
    try:
        main()
    except sw.Error as error:
        sys.exit(f"error: {error}")

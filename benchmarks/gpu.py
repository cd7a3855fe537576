"""Race eager PyTorch, torch.compile and Shardwright on one GPU, in bfloat16.

python -m benchmarks.gpu
python -m benchmarks.gpu --model gpt2 --systems compile shardwright --minutes 3
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw
from benchmarks.workloads import Batch, token_batch
from shardwright.timing import wait_for

_ROOT = Path(__file__).resolve().parent.parent
_WARM_UP, _STEPS = 5, 10
_TOLERANCE = 0.05
"""How far a last loss may be from eager's, as a part of how far that fell."""


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    batch: Callable[[int], Batch]
    gibibytes_per_row: float
    """Of the card's memory. It sets the default batch, which eager PyTorch has to have room for."""


def _llama(**sizes: int) -> nn.Module:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False))


def _gpt2(**sizes: int) -> nn.Module:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))


def _resnet(**sizes: Any) -> nn.Module:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, num_labels=1000))
    return model.to(memory_format=torch.channels_last)


def _images(rows: int, side: int) -> Batch:
    images = torch.randn(rows, 3, side, side).contiguous(memory_format=torch.channels_last)
    return {"pixel_values": images, "labels": torch.randint(1000, (rows,))}


def _llama_sizes(width: int, layers: int, heads: int, vocabulary: int) -> dict[str, int]:
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return shape | {"num_attention_heads": heads, "num_key_value_heads": heads // 4, "vocab_size": vocabulary}


MODELS = {
    "llama-1b": Model(
        partial(_llama, **_llama_sizes(2048, 16, 32, 128256)), partial(token_batch, length=1024, vocabulary=128256), 16
    ),
    "gpt2": Model(_gpt2, partial(token_batch, length=1024, vocabulary=50257), 3),
    "resnet-50": Model(_resnet, partial(_images, side=224), 0.3),
}
TINY = {
    "llama-1b": Model(partial(_llama, **_llama_sizes(64, 1, 4, 64)), partial(token_batch, length=8, vocabulary=64), 0),
    "gpt2": Model(
        partial(_gpt2, n_embd=32, n_layer=1, n_head=2, vocab_size=64), partial(token_batch, length=8, vocabulary=64), 0
    ),
    "resnet-50": Model(partial(_resnet, embedding_size=8, hidden_sizes=[8], depths=[1]), partial(_images, side=16), 0),
}
SYSTEMS = ("eager", "shardwright", "compile", "max-autotune")
"""In the order in which they run, which leaves the one that is slowest to compile whatever time remains."""


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> Tensor:
    with torch.autocast(batch["labels"].device.type, torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def measure(name: str, system: str, options: argparse.Namespace) -> dict[str, Any]:
    """Trains one model under one system, in this process."""
    device, model = torch.device(options.device), (TINY if options.tiny else MODELS)[name]
    on_gpu, rows = device.type == "cuda", options.rows or 2
    if on_gpu and not (options.rows or options.tiny):
        rows = max(1, int(torch.cuda.get_device_properties(device).total_memory / 2**30 / model.gibibytes_per_row))
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    with device:
        network = model.build().train()
    batch = {key: tensor.to(device) for key, tensor in model.batch(rows).items()}
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4, fused=True)
    if system in ("compile", "max-autotune"):
        network = torch.compile(network, dynamic=False, mode=None if system == "compile" else system)
    step = partial(sw.parallelize(_step) if system == "shardwright" else _step, network, optimizer, batch)

    start = time.perf_counter()
    losses = [step().item() for _ in range(_WARM_UP)]
    warm_up, seconds = time.perf_counter() - start, []
    for _ in range(_STEPS):
        start = time.perf_counter()
        losses.append(step().item())
        seconds.append(time.perf_counter() - start)
    result = {"rows": rows, "seconds": statistics.median(seconds), "warm_up": warm_up, "losses": losses}
    if on_gpu:  # A graph's memory counts as reserved, but not as allocated. Tuning's is given back first.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        step()
        result["memory"] = torch.cuda.max_memory_reserved(device)
    if system == "eager":
        with FlopCounterMode(display=False) as counter:
            step()
        result |= {"flops": counter.get_total_flops(), "peak": _peak_rate(device, 64 if options.tiny else 8192)}
    return result


def _peak_rate(device: torch.device, side: int) -> float:
    square, seconds = torch.randn(side, side, dtype=torch.bfloat16, device=device), []
    for _ in range(10):
        wait_for(device)
        start = time.perf_counter()
        torch.mm(square, square)
        wait_for(device)
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def _in_own_process(name: str, system: str, arguments: Sequence[str], seconds: float) -> dict[str, Any]:
    """So that no system finds another's memory or graphs, and one that fails does not end the race."""
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments, "--run", name, system]
    try:
        done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return {"failure": f"not done after {max(seconds, 0):.0f} s"}
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        return {"failure": "out of memory" if "out of memory" in done.stderr else f"status {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def table_of(name: str, results: dict[str, dict[str, Any]], peak: float | None) -> Table:
    eager = results.get("eager", {})
    table = Table("System", "Step", "Against eager", "Share of peak", "Peak memory", "Warm-up", title=name)
    for system, result in results.items():
        if "failure" in result or strays(result, eager):
            table.add_row(system, result.get("failure", "its loss strays from eager's"))
            continue
        seconds, rate = result["seconds"], peak or eager.get("peak")
        table.title = f"{name}, {result['rows']} rows" + (f", peak {rate / 1e12:.3g} TFLOP/s" if rate else "")
        table.add_row(
            system,
            f"{1e3 * seconds:.4g} ms",
            f"{eager['seconds'] / seconds:.2f}x" if "seconds" in eager else "",
            f"{eager['flops'] / seconds / rate:.1%}" if "flops" in eager else "",
            f"{result['memory'] / 2**30:.2f} GiB" if "memory" in result else "",
            f"{result['warm_up']:.0f} s",
        )
    return table


def strays(result: dict[str, Any], eager: dict[str, Any]) -> bool:
    if "losses" not in result or "losses" not in eager:
        return False
    first, last = eager["losses"][0], eager["losses"][-1]
    return not abs(result["losses"][-1] - last) <= _TOLERANCE * (first - last) + 0.01 * last


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, nargs="+", default=[*MODELS], help="default: all")
    parser.add_argument("--systems", choices=SYSTEMS, nargs="+", default=SYSTEMS, help="eager always runs")
    parser.add_argument("--rows", type=int, help="in a batch (default: by the card's memory)")
    parser.add_argument("--minutes", type=float, default=9.5, help="for the whole race (default: %(default)s)")
    parser.add_argument("--peak", type=float, metavar="TFLOPS", help="the card's (default: that of a large product)")
    parser.add_argument("--device", default="cuda", help="default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the benchmark itself")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. To try the benchmark itself, pass --device cpu --tiny.")
    if options.run:
        print(json.dumps(measure(*options.run, options)))
        return 0
    deadline, console = time.monotonic() + 60 * options.minutes, Console(highlight=False)
    results: dict[str, dict[str, Any]] = {name: {} for name in options.model}
    runs = [(name, system) for system in SYSTEMS if system in ("eager", *options.systems) for name in results]
    for number, (name, system) in enumerate(runs):
        console.print(f"Running {name} under {system}")
        share = min(1, 3 / (len(runs) - number))  # No run may starve all later ones.
        results[name][system] = _in_own_process(name, system, arguments, share * (deadline - time.monotonic()))
    for name, row in results.items():
        console.print(table_of(name, row, options.peak and 1e12 * options.peak))
    ours = [(row["shardwright"], row["eager"]) for row in results.values() if "shardwright" in row]
    return int(any("failure" in result or strays(result, eager) for result, eager in ours))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

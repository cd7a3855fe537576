"""Train unchanged models on three unequal ranks, and compare them with eager PyTorch.

python -m benchmarks.zoo
python -m benchmarks.zoo --varying
python -m benchmarks.zoo llama mixtral --dtype float32
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardwright as sw
from benchmarks.zoo_oracle import Oracle, default_dtype, forward, largest_error, tensors_of
from benchmarks.zoo_table import MODELS, VARYING, Batch, Sizes
from shardwright.cluster.group import WORLD
from shardwright.ir import Program
from tests.oracle import cluster, state_of
from tests.ranks import RankPool

SPEEDS, LAYERS, STEPS = (5, 3, 2), 2, 3
TOLERANCE, LEAST_SPLIT = 1e-9, 0.95


@dataclass(frozen=True)
class Outcome:
    error: float
    allowed: float
    splittable: float
    repeated: float
    """The operations that all ranks together perform, over those of one device."""
    seconds: float
    cpu_seconds: float
    """What the busiest rank and its compilers spent on the first step. Other work on the machine hardly changes it."""
    programs: int
    """Besides that of the first step, which creates the optimizer's state."""

    @property
    def matches(self) -> bool:
        return self.error <= self.allowed


def splittable_share(program: Program) -> float:
    """Of all the operations in the step, the part that lies in ops with a loop to deal out."""
    return sum(node.flops for node in program.nodes if node.signature.splittable) / _flops(program)


def _flops(program: Program) -> float:
    return sum(node.flops for node in program.nodes)


def example(
    name: str, layers: int, dtype: torch.dtype, count: int, varying: bool = False
) -> tuple[nn.Module, list[Batch]]:
    """The same model and batches on every call, whatever the dtype."""
    torch.manual_seed(0)
    sizes = itertools.cycle(VARYING if varying else [Sizes()])
    model, batches = MODELS[name].build(layers).to(dtype), [MODELS[name].batch(next(sizes)) for _ in range(count)]
    for batch in batches:
        batch.update({key: x.to(dtype) for key, x in batch.items() if isinstance(x, Tensor) and x.is_floating_point()})
    return model, batches


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> Any:
    output = forward(model, batch)
    output["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return output, norm


def _train(step: Callable[..., Any], name: str, dtype: torch.dtype, varying: bool) -> tuple[dict[str, Tensor], Any]:
    """Gives all that the steps returned and the final state, and the arguments of one more step."""
    model, batches = example(name, LAYERS, dtype, STEPS + varying, varying)
    # Adam divides by the gradient's size. With a tiny epsilon, a gradient that is only rounding error would count.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1, eps=1e-6)
    with default_dtype(dtype):
        results = [step(model, optimizer, batch) for batch in batches]
        sw.gather(model, optimizer)
    return tensors_of(results, "steps") | state_of(model, optimizer), (model, optimizer, batches[0])


def _eager(name: str, dtype: torch.dtype, compiled_dtype: torch.dtype, varying: bool) -> dict[str, Tensor]:
    def step(*args: Any) -> Any:
        with Oracle(compiled_dtype):
            return train_step(*args)

    return _train(step, name, dtype, varying)[0]


def _on_rank(name: str, dtype: torch.dtype, varying: bool) -> tuple[dict[str, Tensor], Any]:
    compiled, seconds = sw.parallelize(train_step, cluster=cluster(SPEEDS), tune=0, dynamic=varying, fullgraph=True), []

    def step(*args: Any) -> Any:
        dist.barrier()
        start, spent = time.perf_counter(), sum(os.times()[:4])
        result = compiled(*args)
        seconds.append((time.perf_counter() - start, max(WORLD.all_gather(sum(os.times()[:4]) - spent))))
        return result

    state, arguments = _train(step, name, dtype, varying)
    if dist.get_rank():
        return state, None
    with default_dtype(dtype):
        lowered = compiled.lower(*arguments)
    repeated = sum(lowered.plan.flops) / _flops(lowered.program)
    return state, (splittable_share(lowered.program), repeated, *seconds[0], len(compiled._runners) - 1)


def examine(ranks: RankPool, name: str, dtype: torch.dtype, varying: bool = False) -> Outcome:
    """Float32 is judged by eager's own error against float64. Ranks that differ in a single bit do not match."""
    (state, facts), *others = ranks.run(_on_rank, name, dtype, varying, timeout=900)
    exact = _eager(name, torch.float64, dtype, varying)
    allowed = (
        TOLERANCE if dtype == torch.float64 else 4 * largest_error(_eager(name, dtype, dtype, varying), exact) + 1e-6
    )
    agree = all(largest_error(other, state) == 0 for other, _ in others)
    return Outcome(largest_error(state, exact) if agree else float("inf"), allowed, *facts)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--varying", action="store_true", help="train at three sizes, from one symbolic capture")
    options = parser.parse_args(argv)
    for name in set(options.models) - MODELS.keys():
        parser.error(f"there is no model {name!r}")

    print(
        "| Model | Matches eager | Error | Splittable FLOPs | Work of all ranks | First step | In CPU time | Programs |"
    )
    print("|---" * 8 + "|")
    failed = False
    with contextlib.closing(RankPool(len(SPEEDS))) as ranks:
        for name in options.models or MODELS:
            with tempfile.TemporaryDirectory(prefix="zoo-") as os.environ["SHARDWRIGHT_CACHE"]:
                try:
                    outcome = examine(ranks, name, getattr(torch, options.dtype), options.varying)
                except sw.Error as error:
                    print(f"| `{name}` | refused: {error} | | | | | | |", flush=True)
                    failed = True
                    continue
            changed = "".join(f", `{option}={value}`" for option, value in MODELS[name].changed.items())
            print(
                f"| `{name}`{changed} | {'yes' if outcome.matches else 'NO'} | {outcome.error:.0e} "
                f"| {outcome.splittable:.2%} | {outcome.repeated:.2f} | {outcome.seconds:.0f} s "
                f"| {outcome.cpu_seconds:.0f} s | {outcome.programs} |",
                flush=True,
            )
            failed |= not outcome.matches or outcome.splittable < LEAST_SPLIT or outcome.programs > 1
    return int(failed)


if __name__ == "__main__":
    from benchmarks import zoo  # Ranks find their function by the name of its module.

    sys.exit(zoo.main())

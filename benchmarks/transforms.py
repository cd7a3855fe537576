"""Time per-sample gradients, a Hessian-vector product and a tiny call, beside eager torch.func, torch.compile and JAX.

python -m benchmarks.transforms
"""

import argparse
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import torch

import shardwright as sw
from benchmarks.kernels import Run, check, interleave, keep_freed_memory, to_jax

Function = Callable[..., Sequence[Any]]
WIDTHS = (256, 512, 512, 10)
_TINY_CALLS = 200
_TORCH = SimpleNamespace(
    grad=torch.func.grad,
    jvp=torch.func.jvp,
    vmap=torch.func.vmap,
    tanh=torch.tanh,
    log_softmax=functools.partial(torch.log_softmax, dim=-1),
)
_JAX = SimpleNamespace(grad=jax.grad, jvp=jax.jvp, vmap=jax.vmap, tanh=jax.numpy.tanh, log_softmax=jax.nn.log_softmax)


def _loss(library: Any, weights: Sequence[Any], x: Any, targets: Any) -> Any:
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = library.tanh(x @ weight + bias)
    return -(library.log_softmax(x @ weights[-2] + weights[-1]) * targets).sum()


def per_sample_gradients(library: Any) -> Function:
    gradients = library.vmap(library.grad(functools.partial(_loss, library)), (None, 0, 0))
    return lambda x, targets, *weights: gradients(weights, x, targets)


def clipped_gradient(library: Any) -> Function:
    """The sum of the per-sample gradients, each scaled to a norm of at most one, as in private training."""
    per_sample = per_sample_gradients(library)

    def clipped(x: Any, *others: Any) -> Sequence[Any]:
        gradients = [each.reshape(len(x), -1) for each in per_sample(x, *others)]
        scale = 1 / (1 + sum((each * each).sum(1) for each in gradients)) ** 0.5
        return [scale @ each for each in gradients]

    return clipped


def hessian_vector_product(library: Any) -> Function:
    def product(x: Any, targets: Any, *both: Any) -> Sequence[Any]:
        gradient = library.grad(lambda weights: _loss(library, weights, x, targets))
        return library.jvp(gradient, (both[: len(both) // 2],), (both[len(both) // 2 :],))[1]

    return product


def tiny_function(library: Any) -> Function:
    tanh = library.tanh
    return lambda x, y: [tanh(x * y) + 1]


def _classifier(rows: int, copies: int = 1) -> list[torch.Tensor]:
    shapes = [shape for pair in itertools.pairwise(WIDTHS) for shape in (pair, pair[1:])]
    weights = [torch.randn(shape) / shape[0] ** 0.5 for shape in shapes * copies]
    return [torch.randn(rows, WIDTHS[0]), torch.randn(rows, WIDTHS[-1]).softmax(-1), *weights]


def _runs(program: Callable[[Any], Function], inputs: Sequence[torch.Tensor]) -> dict[str, Run]:
    function, jitted, arrays = program(_TORCH), jax.jit(program(_JAX)), [to_jax(jax, x) for x in inputs]
    systems = {"shardwright": sw.jit(function), "eager": function, "compile": torch.compile(function, dynamic=False)}
    runs = {name: functools.partial(system, *inputs) for name, system in systems.items()}
    return runs | {"jax": lambda: jax.block_until_ready(jitted(*arrays))}


def _repeated(run: Run, calls: int) -> Run:
    return lambda: [run() for _ in range(calls)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transforms", description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=41, help="timed runs of each system (default: %(default)s)")
    options = parser.parse_args(argv)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_memory()
    cases = [
        (per_sample_gradients, _classifier(64), 1),
        (clipped_gradient, _classifier(64), 1),
        (hessian_vector_product, _classifier(64, copies=2), 1),
        (tiny_function, [torch.randn(8, 8), torch.randn(8, 8)], _TINY_CALLS),
    ]
    print("Median microseconds a call, on one thread.\n")
    print(f"| program | shardwright | eager | compile | jax | over eager | over compile |\n{'|---' * 7}|")
    for program, inputs, calls in cases:
        torch.compiler.reset()
        runs = _runs(program, inputs)
        for _ in range(3):
            check({name: run() for name, run in runs.items()})
        seconds = interleave({name: _repeated(run, calls) for name, run in runs.items()}, options.rounds)
        times = " | ".join(f"{each / calls * 1e6:,.0f}" for each in seconds.values())
        ratios = " | ".join(f"{seconds[peer] / seconds['shardwright']:.2f}" for peer in ("eager", "compile"))
        print(f"| {program.__name__.replace('_', ' ')} | {times} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()

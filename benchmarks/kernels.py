"""Time memory-bound programs and their gradients under Shardwright, eager PyTorch, torch.compile and jax.jit.

python -m benchmarks.kernels --threads 1
"""

import argparse
import ctypes
import functools
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor

import shardwright as sw
from benchmarks.programs import PROGRAMS, SIZES, Program

Run = Callable[[], Sequence[Any]]
SYSTEMS = ("shardwright", "eager", "compile", "jax")
_WARMUP = 3


def to_jax(jax: Any, x: Tensor) -> Any:
    """JAX has no memory formats, so a channels-last image gets its channels as the last dimension."""
    return jax.numpy.array((x.permute(0, 2, 3, 1) if x.dim() == 4 and x.stride(1) == 1 else x).detach().numpy())


def with_gradients(program: Program, size: tuple[int, int], system: str) -> Run:
    """The result and the gradients. Each compiler gets forward and backward as one graph."""
    torch.manual_seed(0)
    inputs, count = program.inputs(*size), program.differentiated
    cotangent = torch.randn_like(program.in_torch(*inputs))

    def by_autograd(cotangent: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        result = program.in_torch(*inputs)
        return result.detach(), *torch.autograd.grad(result, inputs[:count], cotangent)

    def by_vjp(vjp: Any, function: Any, cotangent: Any, *inputs: Any) -> Sequence[Any]:
        result, pull_back = vjp(lambda *varied: function(*varied, *inputs[count:]), *inputs[:count])
        return result, *pull_back(cotangent)

    if system == "jax":
        import jax

        jitted = jax.jit(functools.partial(by_vjp, jax.vjp, functools.partial(program.in_jax, jax)))
        arrays = [to_jax(jax, x) for x in (cotangent, *inputs)]
        return lambda: jax.block_until_ready(jitted(*arrays))
    if system == "compile":
        compiled = torch.compile(by_vjp, fullgraph=True, dynamic=False)
        return functools.partial(compiled, torch.func.vjp, program.in_torch, cotangent, *inputs)
    inputs = [x.requires_grad_(position < count) for position, x in enumerate(inputs)]
    return functools.partial(by_autograd if system == "eager" else sw.jit(by_autograd), cotangent, *inputs)


def adam(size: tuple[int, int], system: str) -> Run:
    """One update in place. Eager's is PyTorch's fused kernel."""
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(size))
    weight.grad = torch.randn(size)
    if system == "jax":
        return _adam_in_jax(weight, weight.grad)
    optimizer = torch.optim.Adam([weight], fused=system == "eager")

    def step(optimizer: torch.optim.Adam) -> None:
        optimizer.step()

    chosen = {"eager": step, "compile": torch.compile(step), "shardwright": sw.jit(step)}[system]
    return lambda: chosen(optimizer) or [weight.detach()]


def _adam_in_jax(weight: Tensor, gradient: Tensor) -> Run:
    import jax

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, gradient: Any) -> Any:
        weight, first, second, count = state
        first, second, count = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2, count + 1
        change = first / (1 - 0.9**count) / (jax.numpy.sqrt(second / (1 - 0.999**count)) + 1e-8)
        return [weight - 1e-3 * change, first, second, count]

    state = [to_jax(jax, x) for x in (weight, weight * 0, weight * 0, torch.zeros(()))]
    given = to_jax(jax, gradient)

    def run() -> Sequence[Any]:
        state[:] = jax.block_until_ready(update(state, given))
        return state[:1]

    return run


def check(results: Mapping[str, Sequence[Any]]) -> None:
    """A system that computes something else has no time worth reporting."""
    for system, found in results.items():
        for actual, expected in zip(found, results["eager"], strict=True):
            if system == "jax":
                import jax

                actual, expected = torch.from_dlpack(actual).clone(), torch.from_dlpack(to_jax(jax, expected))
            error = (actual - expected).norm() / expected.norm()
            if not error < 1e-3:
                raise SystemExit(f"error: {system} differs from eager by {error:.2g}")


def interleave(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """Median seconds. Every round runs each system once, so drift in the machine's speed falls on all alike.

    The order is shuffled, since a system inherits the caches and the unfinished clean-up of the one before it.
    """
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    order, chance = list(runs), random.Random(0)
    for _ in range(rounds):
        for name in order:
            start = time.perf_counter()
            runs[name]()
            seconds[name].append(time.perf_counter() - start)
        chance.shuffle(order)
    return {name: median(times) for name, times in seconds.items()}


def measure(name: str, size: tuple[int, int], systems: Sequence[str], rounds: int) -> dict[str, float]:
    """Seconds for each system, and for copying a matrix of `size` into memory that is kept."""
    torch.compiler.reset()
    runs = {s: adam(size, s) if name == "adam" else with_gradients(PROGRAMS[name], size, s) for s in systems}
    for _ in range(_WARMUP):
        check({system: run() for system, run in runs.items()})
    source, target = torch.randn(size), torch.zeros(size)
    return interleave(runs | {"copy": lambda: [target.copy_(source)]}, rounds)


def keep_freed_memory() -> None:
    """Otherwise glibc returns large blocks to the system, and whoever allocates next pays for the page faults."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def main(argv: Sequence[str] | None = None) -> None:
    names = [*PROGRAMS, "adam"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--programs", choices=names, nargs="+", default=names)
    parser.add_argument("--sizes", choices=SIZES, nargs="+", default=list(SIZES))
    parser.add_argument("--systems", choices=SYSTEMS[2:], nargs="*", default=SYSTEMS[2:], help="peers besides eager")
    parser.add_argument("--rounds", type=int, default=31, help="timed runs of each system (default: %(default)s)")
    options = parser.parse_args(argv)
    # XLA takes its number of threads from the cores that the process may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    torch.set_num_threads(options.threads)
    keep_freed_memory()

    systems, speedups = [*SYSTEMS[:2], *options.systems], []
    print(f"Median milliseconds on {options.threads} thread(s). Speed-up is over the faster of eager and compile.\n")
    print(f"| program | size | {' | '.join(systems)} | speed-up | copy, GB/s |\n{'|---' * (len(systems) + 4)}|")
    for name in options.programs:
        for label in options.sizes:
            rows, columns = SIZES[label]
            seconds = measure(name, (rows, columns), systems, options.rounds)
            speedups.append(min(seconds["eager"], seconds.get("compile", torch.inf)) / seconds["shardwright"])
            times = " | ".join(f"{seconds[system] * 1e3:.1f}" for system in systems)
            bandwidth = 2 * 4 * rows * columns / seconds["copy"] / 1e9
            print(f"| {name} | {label} | {times} | {speedups[-1]:.2f} | {bandwidth:.1f} |", flush=True)
    print(f"\nSpeed-up: geometric mean {geometric_mean(speedups):.2f}, least {min(speedups):.2f}")


if __name__ == "__main__":
    main()

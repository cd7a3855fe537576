"""`shardwright check`: trains small models here, compiled and in eager PyTorch, and reports how the two compare."""

import copy
import functools
import platform
import statistics
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from importlib import metadata
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.backends import backend_for
from shardwright.cluster import local_device
from shardwright.cluster.group import WORLD
from shardwright.cluster.rendezvous import join
from shardwright.cluster.units import format_bytes
from shardwright.command.check_models import ConvNet, LanguageModel
from shardwright.errors import Error
from shardwright.frontends.decorators import parallelize
from shardwright.timing import wait_for
from shardwright.verification.comparison import verify

_WIDTHS = {"cpu": 128, "cuda": 1024}
_ROWS = 8
"""For each rank."""
_UNTIMED = 4
"""The first two steps compile, and on a GPU the next two are recorded as graphs."""


class _Case(NamedTuple):
    name: str
    build: Callable[[int], LanguageModel | ConvNet]
    strategy: Literal["auto", "data", "zero"]
    """Between them, the cases use every kind of collective, even where so small a model is not worth splitting."""
    is_mixed: bool = False
    tolerance: float | None = 0.01
    """How far a loss may be from eager's, as a part of how far those fell. Dropout masks differ, and so have none."""


_CASES = (
    _Case("transformer", LanguageModel, "zero"),
    _Case("transformer with dropout", functools.partial(LanguageModel, dropout=0.1), "auto", True, None),
    _Case("convolutional network", ConvNet, "data"),
)


def run(options: Namespace) -> None:
    if options.width is not None and options.width % 32:
        raise Error(f"--width is a multiple of 32, not {options.width}.")
    join()
    device = torch.device("cpu") if options.device == "cpu" else local_device()
    if options.device == "cuda" and device.type != "cuda":
        raise Error("--device is cuda, but there is no GPU for this rank.")
    _say(_software())
    for rank, hardware in enumerate(WORLD.all_gather(_hardware(device))):
        _say(f"Rank {rank}: {hardware}")
    width = options.width or min(WORLD.all_gather(_WIDTHS[device.type]))
    half = torch.bfloat16 if all(WORLD.all_gather(_has_bfloat16(device))) else torch.float16
    failed = []
    for case in _CASES:
        dtype = half if case.is_mixed else torch.float32
        _say(f"\n{case.name}, width {width}, {str(dtype).removeprefix('torch.')}")
        try:
            agrees, lines = _compare(case, width, dtype, device, options.steps)
        except Exception:  # The report is for a bug, so it gets the whole trace. The other cases may still work.
            agrees, lines = False, traceback.format_exc().splitlines()
        _say("\n".join(f"  {line}" for line in lines))
        failed += [] if agrees else [case.name]
    if failed:
        raise Error(f"these failed: {', '.join(failed)}. Please put the lines above into a bug report.")
    _say("\nAll models match eager PyTorch.")


def _say(text: str) -> None:
    if WORLD.rank == 0:
        print(text, flush=True)


def _software() -> str:
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    parts = [f"Shardwright {installed['shardwright']}", f"PyTorch {torch.__version__}"]
    parts += [f"{name} {version}" for name, version in installed.items() if "triton" in name]
    parts += [f"CUDA {torch.version.cuda}"] if torch.version.cuda else []
    parts += [f"ROCm {torch.version.hip}"] if torch.version.hip else []
    return ", ".join([*parts, f"Python {platform.python_version()}", platform.platform()])


def _hardware(device: torch.device) -> str:
    backend = backend_for(device)
    kernels = f"{type(backend).__name__.removesuffix('Backend')} kernels" if backend else "PyTorch's kernels only"
    if device.type == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, {kernels}"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} ({device}, capability {card.major}.{card.minor}), {format_bytes(card.total_memory)}, {kernels}"


def _has_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        loss = F.cross_entropy(model(x), labels)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


class _Training:
    """Each step has a new batch and a new learning rate, so that a value which a program has frozen shows."""

    def __init__(self, step: Callable[..., Tensor], model: nn.Module, device: torch.device) -> None:
        self.step, self.model, self._device = step, copy.deepcopy(model).to(device), device
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def advance(self, *arguments: object) -> None:
        self.optimizer.param_groups[0]["lr"] = 1e-3 / (1 + len(self.losses) / 8)
        wait_for(self._device)
        start = time.perf_counter()
        self.losses.append(self.step(self.model, self.optimizer, *arguments).item())
        self.seconds.append(time.perf_counter() - start)


def _compare(case: _Case, width: int, dtype: torch.dtype, device: torch.device, steps: int) -> tuple[bool, list[str]]:
    """Collective. Eager PyTorch trains on the whole batch on rank 0, between the compiled steps."""
    torch.manual_seed(0)
    model, generator = case.build(width), torch.Generator().manual_seed(0)
    ours = _Training(parallelize(_step, device=device, strategy=case.strategy, tune=0.5), model, device)
    eager = _Training(_step, model, device)
    for _ in range(_UNTIMED + steps):
        arguments = *(x.to(device) for x in model.batch(_ROWS * WORLD.size, generator)), dtype
        ours.advance(*arguments)
        WORLD.run_on_first(functools.partial(eager.advance, *arguments))
    verification = verify(ours.step, ours.model, ours.optimizer, *arguments)
    expected, eager_seconds = WORLD.run_on_first(lambda: (eager.losses, eager.seconds))
    gaps = [abs(a - b) for a, b in zip(ours.losses, expected, strict=True)]
    fall = max(expected) - min(expected)
    follows = case.tolerance is None or all(gap <= case.tolerance * fall for gap in gaps)
    compiled, plain = (statistics.median(seconds[_UNTIMED:]) for seconds in (ours.seconds, eager_seconds))
    return bool(verification) and follows, [
        *str(verification).splitlines()[: 1 if verification else None],
        f"Loss over {len(expected)} steps: {ours.losses[0]:.4f} to {ours.losses[-1]:.4f}, "
        f"in eager {expected[0]:.4f} to {expected[-1]:.4f}"
        + ("" if follows else f", which DIFFERS by up to {max(gaps):.2g}"),
        f"A step takes {1e3 * compiled:.3g} ms, in eager {1e3 * plain:.3g} ms ({plain / compiled:.2f}x). "
        f"Compiling took {sum(ours.seconds[:_UNTIMED]):.1f} s.",
    ]

"""Timed loops that find how fast this rank computes, copies and communicates.

Every figure is work over wall-clock time for a whole window, with all ranks busy at once. The best of several short
trials would report a shared core at full speed, since a single trial often fits inside one scheduler time slice.
"""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.cluster.group import WORLD
from shardwright.cluster.hardware import Link
from shardwright.timing import wait_for

_MAIN_WINDOW = 0.6  # seconds, for float32, which decides which devices count as equal
_WINDOW = 0.2
_LONG_ROUND = 0.02
_STRETCH = 0.01
_TURNS = 5
_SMALLEST_PAYLOAD = 2**18
_LARGEST_PAYLOAD = {"cpu": 2**24, "cuda": 2**28}
_STREAM_BYTES = {"cpu": 2**25, "cuda": 2**29}

T = TypeVar("T")


def from_all_ranks(value: T) -> list[T]:
    """Every rank's `value`, in rank order. No rank returns before all have called."""
    if not dist.is_available() or not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def compute_rates(device: torch.device, memory: int) -> tuple[dict[str, float], float]:
    """FLOP/s by dtype, and bytes read plus written per second. Collective. `memory` bounds the buffers."""
    windows = {"float32": _MAIN_WINDOW, "float64": _WINDOW}
    if device.type == "cuda":
        windows["float16"] = _WINDOW
        if torch.cuda.is_bf16_supported(including_emulation=False):
            windows["bfloat16"] = _WINDOW
    side = product_side(device)
    products = {name: _matrix_product(side, getattr(torch, name), device) for name in windows}
    stream, streamed = stream_probe(device, memory)

    from_all_ranks(None)
    bandwidth = streamed * _calls_per_second(stream, device, _WINDOW)
    flops = {name: 2 * side**3 * _calls_per_second(products[name], device, windows[name]) for name in windows}
    return flops, bandwidth


def product_side(device: torch.device) -> int:
    """The side of the square product that stands for a device's peak rate."""
    return 4096 if device.type == "cuda" else 128 * round(4 * math.cbrt(torch.get_num_threads()))


def stream_probe(device: torch.device, memory: int) -> tuple[Callable[[], object], int]:
    """An addition in place between two kept buffers, and the bytes that it reads and writes."""
    source = torch.ones(min(_STREAM_BYTES[device.type], memory // 4) // 4, dtype=torch.float32, device=device)
    target = torch.zeros_like(source)
    return lambda: target.add_(source), 3 * source.nbytes


def _matrix_product(side: int, dtype: torch.dtype, device: torch.device) -> Callable[[], object]:
    generator = torch.Generator(device).manual_seed(0)
    left, right, result = torch.randn(3, side, side, generator=generator, dtype=dtype, device=device)
    torch.mm(left, right, out=result)
    return lambda: torch.mm(left, right, out=result)


def _calls_per_second(work: Callable[[], object], device: torch.device, window: float) -> float:
    wait_for(device)
    calls, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < window:
        work()
        wait_for(device)
        calls, elapsed = calls + 1, time.perf_counter() - start
    return calls / elapsed


def link_to(peers: Sequence[int], device: torch.device) -> Link:
    """How this rank communicates with all of `peers` at once.

    Collective: a rank without peers takes part too, and its figures mean nothing. Each rank's peers must list it.
    """
    counts = from_all_ranks(len(peers))
    most_peers = max(counts)
    ping = _exchange(peers, 1, device)
    _, slowest = _seconds_per_round(ping, 4, device)
    latency, longest_latency = _seconds_per_round(ping, math.ceil(_WINDOW / 2 / slowest), device)

    # A fixed payload would take too long on a slow link or measure only latency on a fast one. It grows until latency
    # is a small part of a round. Subtracting latency instead overstates the rate, because some of it overlaps.
    long_round = max(_LONG_ROUND, 10 * longest_latency)
    if device.type == "cpu":
        latency = max(latency, _lost_in_meeting(ping, device))
    payload = _SMALLEST_PAYLOAD
    while True:
        piece = math.ceil(payload / most_peers)
        transfer = _exchange(peers, piece, device)
        _, slowest = _seconds_per_round(transfer, 1, device)
        if slowest >= long_round or payload >= _LARGEST_PAYLOAD[device.type]:
            break
        payload *= 4
    seconds, slowest = _seconds_per_round(transfer, math.ceil(_WINDOW / slowest), device)
    overlap, times = _overlap(transfer, slowest, device), {"all_to_all": seconds}
    # The library's own rings are timed where that needs no new group.
    for name, ring in _rings(len(counts), piece, device).items() if min(counts) == len(counts) - 1 else ():
        times[name], _ = _seconds_per_round(ring, math.ceil(_WINDOW / 4 / slowest), device)
    return Link(tuple((name, piece * len(peers) / each) for name, each in times.items()), latency, overlap)


def _rings(members: int, piece: int, device: torch.device) -> dict[str, Callable[[], object]]:
    own, *parts = torch.zeros(1 + members, piece // 4, dtype=torch.float32, device=device)
    return {
        "all_gather": lambda: dist.all_gather(parts, own),
        "reduce_scatter": lambda: dist.reduce_scatter(own, parts),
    }


def _lost_in_meeting(ping: Callable[[], None], device: torch.device) -> float:
    """What an exchange costs in the midst of computing. A rank that shares its core may then have to wait its turn."""
    compute = _computing_for(_STRETCH, device)

    def meet() -> None:
        compute()
        ping()

    return _surplus(meet, compute, _STRETCH, device)


def _surplus(more: Callable[[], object], less: Callable[[], object], seconds: float, device: torch.device) -> float:
    """How much longer `more` takes than `less`, which takes about `seconds`. They take turns, since speeds drift."""
    rounds = math.ceil(_WINDOW / seconds / _TURNS)
    turns = ([_seconds_per_round(each, rounds, device)[1] for each in (more, less)] for _ in range(_TURNS))
    return median(longer - shorter for longer, shorter in turns)


def _computing_for(seconds: float, device: torch.device) -> Callable[[], None]:
    product = _matrix_product(2048 if device.type == "cuda" else 192, torch.float32, device)
    count = math.ceil(seconds * _calls_per_second(product, device, _WINDOW / 2))

    def compute() -> None:
        for _ in range(count):
            product()

    return compute


def _overlap(transfer: Callable[..., None], seconds: float, device: torch.device) -> float:
    """Times matrix products that last as long as a transfer, alone and during one."""
    compute = _computing_for(seconds, device)
    exposed = _surplus(lambda: transfer(compute), compute, seconds, device)
    return round(min(max(1 - exposed / seconds, 0.0), 1.0), 1)


def _exchange(peers: Sequence[int], piece: int, device: torch.device) -> Callable[..., None]:
    """One round of sending `piece` bytes to each peer and receiving as much, which is how collectives are run."""
    outgoing, incoming = torch.zeros(2, len(peers), piece, dtype=torch.uint8, device=device)
    receives, sends = list(zip(incoming, peers, strict=True)), list(zip(outgoing, peers, strict=True))

    def one_round(meanwhile: Callable[[], None] = lambda: None) -> None:
        requests = WORLD.post(receives, sends)
        meanwhile()
        for request in requests:
            request.wait()

    return one_round


def _seconds_per_round(one_round: Callable[[], object], rounds: int, device: torch.device) -> tuple[float, float]:
    """This rank's time, and the slowest rank's, from which all ranks derive the same next step."""
    one_round()  # opens the connections, and lines this rank up with its peers
    wait_for(device)
    start = time.perf_counter()
    for _ in range(rounds):
        one_round()
    wait_for(device)
    seconds = max(time.perf_counter() - start, 1e-9) / rounds
    return seconds, max(from_all_ranks(seconds))

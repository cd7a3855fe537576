"""Timed loops that find how fast this rank computes, copies and communicates.

Every figure is work over wall-clock time for a whole window, with all ranks busy at once. The best of several short
trials would report a shared core at full speed, since a single trial often fits inside one scheduler time slice.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_MAIN_WINDOW = 0.6  # seconds, for float32, which decides which devices count as equal
_WINDOW = 0.2
_LONG_ROUND = 0.02
_SMALLEST_PAYLOAD = 2**18
_LARGEST_PAYLOAD = {"cpu": 2**24, "cuda": 2**28}
_COPY_BYTES = {"cpu": 2**26, "cuda": 2**29}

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
    side = 4096 if device.type == "cuda" else 128 * round(4 * torch.get_num_threads() ** (1 / 3))
    products = {name: _matrix_product(side, getattr(torch, name), device) for name in windows}
    source = torch.ones(min(_COPY_BYTES[device.type], memory // 4), dtype=torch.uint8, device=device)
    target = torch.zeros_like(source)

    from_all_ranks(None)
    bandwidth = 2 * source.nbytes * _calls_per_second(lambda: target.copy_(source), device, _WINDOW)
    flops = {name: 2 * side**3 * _calls_per_second(products[name], device, windows[name]) for name in windows}
    return flops, bandwidth


def _matrix_product(side: int, dtype: torch.dtype, device: torch.device) -> Callable[[], object]:
    generator = torch.Generator(device).manual_seed(0)
    left, right, result = torch.randn(3, side, side, generator=generator, dtype=dtype, device=device)
    torch.mm(left, right, out=result)
    return lambda: torch.mm(left, right, out=result)


def _calls_per_second(work: Callable[[], object], device: torch.device, window: float) -> float:
    _wait_for(device)
    calls, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < window:
        work()
        _wait_for(device)
        calls, elapsed = calls + 1, time.perf_counter() - start
    return calls / elapsed


def exchange_rates(peers: Sequence[int], device: torch.device) -> tuple[float, float]:
    """The latency of one round of transfers with all of `peers`, and the bytes per second that this rank sends.

    Collective: a rank without peers takes part too, and its figures mean nothing. Each rank's peers must list it.
    """
    most_peers = max(from_all_ranks(len(peers)))
    ping = _exchange(peers, 1, device)
    _, slowest = _seconds_per_round(ping, 4, device)
    latency, longest_latency = _seconds_per_round(ping, math.ceil(_WINDOW / 2 / slowest), device)

    # A fixed payload would take too long on a slow link or measure only latency on a fast one. It grows until latency
    # is a small part of a round. Subtracting latency instead overstates the rate, because some of it overlaps.
    long_round = max(_LONG_ROUND, 10 * longest_latency)
    payload = _SMALLEST_PAYLOAD
    while True:
        piece = math.ceil(payload / most_peers)
        transfer = _exchange(peers, piece, device)
        _, slowest = _seconds_per_round(transfer, 1, device)
        if slowest >= long_round or payload >= _LARGEST_PAYLOAD[device.type]:
            break
        payload *= 4
    seconds, _ = _seconds_per_round(transfer, math.ceil(_WINDOW / slowest), device)
    return latency, piece * len(peers) / seconds


def _exchange(peers: Sequence[int], piece: int, device: torch.device) -> Callable[[], None]:
    """One round of sending `piece` bytes to each peer and receiving as much, which is how collectives are run."""
    outgoing, incoming = torch.zeros(2, len(peers), piece, dtype=torch.uint8, device=device)
    transfers = [dist.P2POp(dist.irecv, buffer, peer) for buffer, peer in zip(incoming, peers, strict=True)]
    transfers += [dist.P2POp(dist.isend, buffer, peer) for buffer, peer in zip(outgoing, peers, strict=True)]

    def one_round() -> None:
        for request in dist.batch_isend_irecv(transfers) if transfers else ():
            request.wait()

    return one_round


def _seconds_per_round(one_round: Callable[[], None], rounds: int, device: torch.device) -> tuple[float, float]:
    """This rank's time, and the slowest rank's, from which all ranks derive the same next step."""
    one_round()  # opens the connections, and lines this rank up with its peers
    _wait_for(device)
    start = time.perf_counter()
    for _ in range(rounds):
        one_round()
    _wait_for(device)
    seconds = max(time.perf_counter() - start, 1e-9) / rounds
    return seconds, max(from_all_ranks(seconds))


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

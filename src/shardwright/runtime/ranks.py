"""How the ranks of a job stay of one mind: they compare notes, and whatever stops one stops all."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.cluster.posting import post
from shardwright.errors import Error
from shardwright.ops.checks import Surprise

T = TypeVar("T")

_FIELDS = 6
_HOST = torch.device("cpu")
_mixed_jobs: set[Any] = set()


def world() -> tuple[int, int]:
    """This rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def compare_devices(device: torch.device) -> None:
    """Collective. Notes whether some ranks compute on CPUs and others on GPUs."""
    if len(set(from_all(device.type))) > 1:
        if dist.get_backend() == "nccl":
            raise Error('CPU and GPU ranks talk over Gloo. Start the process group with "cpu:gloo,cuda:nccl".')
        _mixed_jobs.add(dist.group.WORLD)


def is_mixed() -> bool:
    return world()[1] > 1 and dist.group.WORLD in _mixed_jobs


def carrier(device: torch.device) -> torch.device:
    """Where a tensor of `device` has to be to travel. A group that was started with NCCL alone carries no others."""
    if is_mixed():
        return _HOST
    only_gpus = world()[1] > 1 and dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if only_gpus and device.type == "cpu" else device


def from_all(item: T) -> list[T]:
    items: list[Any] = [item] * world()[1]
    if len(items) > 1:
        with in_contact("while comparing notes"):
            dist.all_gather_object(items, item)
    return items


def together(work: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
    """Does `work`, which gives something to keep and something to tell. Returns the first, and what all have told.

    If it fails on any rank, all raise.
    """
    kept, told, failure = None, None, None
    try:
        kept, told = work()
    except Exception as error:
        failure = error
    reports = from_all((told, _describe(failure)))
    _raise_any(failure, [problem for _, problem in reports])
    return kept, [told for told, _ in reports]  # type: ignore[return-value]


def jointly(work: Callable[[], object]) -> None:
    """`together`, for work that has nothing to keep or tell."""
    together(lambda: (work(), None))


def roll_call(purpose: str, numbers: Sequence[int], failure: Exception | None = None) -> list[list[int]]:
    """The one small exchange with which every collective call begins. Returns each rank's `numbers`."""
    rows = _tell_all([zlib.crc32(purpose.encode()), failure is not None, *numbers], f"at the start of {purpose}")
    if len({row[0] for row in rows}) > 1:
        calls = ", ".join(f"rank {number} called {what}" for number, what in enumerate(from_all(purpose)))
        raise Error(f"The ranks are out of step: {calls}. Every rank has to make the same calls, in the same order.")
    if any(row[1] for row in rows):
        _raise_any(failure, from_all(_describe(failure)))
    return [row[2 : 2 + len(numbers)] for row in rows]


def conclude(failure: Exception | None, progress: int, overwrote: bool) -> tuple[Exception | None, bool]:
    """The exchange that ends a step. Gives what this rank has to raise, and whether any rank has written state.

    A rank that fails goes on sending zeros, on which others may fail in turn. So the cause is the failure with the
    least `progress`. A `Surprise` starts the call again, so either all ranks get it or none does.
    """
    rows = _tell_all([failure is not None, progress, overwrote], "at the end of a step")
    written = any(row[2] for row in rows)
    failures = [(row[1], rank) for rank, row in enumerate(rows) if row[0]]
    if not failures:
        return None, written
    surprised, (least, first) = isinstance(failure, Surprise), min(failures)
    cause = from_all(failure if surprised else _describe(failure))[first]
    if isinstance(cause, Surprise):
        return cause, written
    return failure if failure and progress == least and not surprised else Error(f"On rank {first}: {cause}"), written


def _tell_all(numbers: Sequence[int], when: str) -> list[list[int]]:
    rank, size = world()
    table = torch.tensor([[*numbers, *[0] * (_FIELDS - len(numbers))]] * size, dtype=torch.int64, device=carrier(_HOST))
    peers = [peer for peer in range(size) if peer != rank]
    with in_contact(when):
        posts = [dist.P2POp(dist.irecv, table[peer], peer) for peer in peers]
        posts += [dist.P2POp(dist.isend, table[rank], peer) for peer in peers]
        for work in post(posts):
            work.wait()
    rows: list[list[int]] = table.tolist()
    return rows


@contextlib.contextmanager
def in_contact(when: str) -> Iterator[None]:
    """Around messages. The back ends report a dead peer, and a time-out, as a bare `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        raise lost_contact(when, error) from error


def lost_contact(when: str, error: Exception) -> Error:
    return Error(f"Rank {world()[0]} lost contact with the others {when}: {error}")


def _describe(failure: Exception | None) -> str | None:
    if failure is None:
        return None
    return str(failure) if isinstance(failure, Error) else f"{type(failure).__name__}: {failure}"


def _raise_any(failure: Exception | None, problems: Sequence[str | None]) -> None:
    if failure is not None:
        raise failure
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise Error(f"On rank {rank}: {problem}")


def relay(working: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
    """Gives a step's results to the ranks that its plan leaves idle."""
    rank, size = world()
    idle = [peer for peer in range(size) if peer not in working]
    for tensor in tensors:
        if rank == working[0]:
            for peer in idle:
                dist.send(as_bytes(tensor.detach().to(carrier(_HOST)).contiguous()), peer)
        elif rank in idle:
            arrived = torch.empty(tensor.shape, dtype=tensor.dtype, device=carrier(_HOST))
            dist.recv(as_bytes(arrived), working[0])
            tensor.detach().copy_(arrived)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor that any back end can carry, whatever the dtype."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)

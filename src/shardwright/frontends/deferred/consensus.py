"""Makes the ranks agree on what to run, though one may ask for a value sooner than another, or keep more of them."""

import gc
from collections.abc import Callable, Sequence

from shardwright.cluster.group import Group
from shardwright.errors import Error
from shardwright.frontends.deferred.engine import Compiled, Engine
from shardwright.frontends.deferred.tasks import Task
from shardwright.frontends.deferred.wiring import Kept, Wiring, crc

_PURPOSE = "a prepared model's step"
SAME_ON_ALL_RANKS = (
    "Every rank has to call the model, and to compute with its parameters, gradients and large outputs, in the same "
    "way. Compute on all ranks, and keep only the printing on one. To save, call sw.save or sw.state_dict on all."
)


def agree(
    engine: Engine, tasks: Sequence[Task], wire: Callable[[Sequence[Task]], tuple[Wiring, Kept]]
) -> tuple[Wiring, Kept, Compiled | None]:
    """Collective. Gives the longest run of first tasks that all ranks have, and its program if all have that too.

    The run keeps each value that any rank holds. Where the ranks are alike, it takes one handshake.
    """
    group, (wiring, kept) = engine.group, wire(tasks)
    found = engine.find(wiring, wiring.key(kept))
    if found is None and engine.is_new(wiring):
        gc.collect()  # A capture leaves cycles, whose tensors the program would keep.
        wiring, kept = wire(tasks)
    if group.size == 1:
        return wiring, kept, found
    digests, seeds = wiring.digests(), [task.seed.value if task.seed else None for task in tasks]
    status = [crc((digests, seeds, sorted(kept))), found.runner.number if found else -1]
    if all(row == status for row in group.handshake(_PURPOSE, status, hint=SAME_ON_ALL_RANKS)):
        return wiring, kept, found
    count = _common_count(group, tasks, digests)
    wiring, own = wire(tasks[:count])
    everyone = group.all_gather((own, seeds[:count]))
    for task, seed in zip(tasks, everyone[0][1], strict=False):
        if task.seed and seed is not None:
            task.seed.value = seed
    kept = {wire: state for theirs, _ in reversed(everyone) for wire, state in theirs.items()}
    found = engine.find(wiring, wiring.key(kept))
    numbers = group.all_gather(found.runner.number if found else -1)
    return wiring, kept, found if len(set(numbers)) == 1 else None


def _common_count(group: Group, tasks: Sequence[Task], digests: Sequence[tuple[int, int]]) -> int:
    everyone = group.all_gather([(*digest, task.line) for digest, task in zip(digests, tasks, strict=True)])
    for count, told in enumerate(zip(*everyone, strict=False)):
        rank = next((rank for rank, theirs in enumerate(told) if theirs[:2] != told[0][:2]), None)
        if rank is None:
            continue
        if count:
            return count
        if told[rank][0] == told[0][0]:
            raise Error(
                f"{told[0][2]}: this was given other tensors or numbers on rank {rank} than on rank 0. Every rank has "
                "to pass the same whole batch and the same hyperparameters, so seed shuffling alike."
            )
        lines = f"rank 0 ran {told[0][2]}, and rank {rank} ran {told[rank][2]}"
        raise Error(f"The ranks are out of step: {lines}. {SAME_ON_ALL_RANKS}")
    return min(map(len, everyone))

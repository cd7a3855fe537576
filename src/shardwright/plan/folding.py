"""Shortens long lists for people: ranks as ranges, and repeated layers that fare alike as one name."""

import itertools
from collections.abc import Iterable


def spans(numbers: Iterable[int]) -> str:
    """Such as "0-3,8". Numbers at even distances are written as "0,8,...,56"."""
    ordered = sorted(set(numbers))
    steps = {later - earlier for earlier, later in itertools.pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]},...,{ordered[-1]}"
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"

"""Shortens long lists for people: ranks as ranges, and repeated layers that fare alike as one name."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence


def spans(numbers: Iterable[int]) -> str:
    """Such as "0-3,8". Numbers at even distances are written as "0,8,...,56"."""
    ordered = sorted(set(numbers))
    steps = {later - earlier for earlier, later in itertools.pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]},...,{ordered[-1]}"
    present = set(ordered)
    firsts = [number for number in ordered if number - 1 not in present]
    lasts = [number for number in ordered if number + 1 not in present]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def fold(items: Sequence[tuple[str, Hashable]]) -> list[tuple[str, list[int]]]:
    """Joins items whose dotted names differ only in their numbers, and whose second halves are equal.

    Returns each joint name, such as "layers.0-31.mlp", with the positions of its items, in order of appearance.
    """
    groups = [(tuple(name.split(".")), [position]) for position, (name, _) in enumerate(items)]
    for place in reversed(range(max((len(parts) for parts, _ in groups), default=0))):
        alike = defaultdict(list)
        for parts, positions in groups:
            pattern = (*parts[:place], None, *parts[place + 1 :]) if _is_numbered(parts, place) else parts
            alike[pattern, items[positions[0]][1]].append((parts, positions))
        groups = [_joined(members, place) for members in alike.values()]
    return [(".".join(parts), positions) for parts, positions in groups]


def _is_numbered(parts: tuple[str, ...], place: int) -> bool:
    return place < len(parts) and parts[place].isdecimal() and len(parts[place]) < 10


def _joined(members: list[tuple[tuple[str, ...], list[int]]], place: int) -> tuple[tuple[str, ...], list[int]]:
    parts = members[0][0]
    if len(members) > 1 and _is_numbered(parts, place):
        numbers = spans(int(each[place]) for each, _ in members)
        parts = (*parts[:place], f"{{{numbers}}}" if "," in numbers else numbers, *parts[place + 1 :])
    return parts, [position for _, positions in members for position in positions]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"

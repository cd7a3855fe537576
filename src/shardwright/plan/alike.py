"""Groups the devices that fare alike in one program, so that a prediction's size does not grow with the cluster."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from shardwright.plan.costs import Costs
from shardwright.sharding.placement import Floats


class Alike:
    """Two members of an axis are alike if their slices of the mesh have equal devices with equal parts of everything.

    The first of each class form a smaller mesh of the given `shape`. Each of its devices is a *column*.
    """

    def __init__(self, costs: Costs, placements: Iterable[tuple[Any, ...]]) -> None:
        """`placements` has all the program's placements and strategies."""
        mesh, held = costs.mesh.shape, {placement: costs.held(placement) for placement in set(placements)}
        distinct = {id(parts): parts for parts in held.values()}.values()
        traits = np.stack([costs.kinds, *distinct], axis=1).reshape(*mesh, -1)
        firsts, classes = [], []
        for axis in range(len(mesh)):
            seen: dict[bytes, int] = {}
            like = [seen.setdefault(own.tobytes(), member) for member, own in enumerate(np.moveaxis(traits, axis, 0))]
            firsts.append(list(seen.values()))
            classes.append(np.searchsorted(firsts[-1], like))
        self.shape = tuple(map(len, firsts))
        self.devices = np.arange(len(costs.devices)).reshape(mesh)[np.ix_(*firsts)].ravel()
        """For each column, its position in the mesh."""
        self.columns = np.arange(len(self.devices)).reshape(self.shape)[np.ix_(*classes)].ravel()
        """For each position in the mesh, its column."""
        self.held: dict[tuple[Any, ...], Floats] = {placement: parts[self.devices] for placement, parts in held.items()}

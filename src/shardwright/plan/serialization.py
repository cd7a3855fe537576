"""Plans as versioned JSON. docs/formats.md describes the format."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from shardwright.cluster import Cluster, Mesh, mesh_on
from shardwright.cluster.mesh import MOST_AXES
from shardwright.errors import Error
from shardwright.files import replace_file
from shardwright.ir import Type
from shardwright.plan.plan import Decisions, Plan
from shardwright.plan.report.summary import Report
from shardwright.schema import typed
from shardwright.sharding.placement import ONE_DEVICE, Partial, Placement, Shares, Split, is_valid_for
from shardwright.sharding.strategies import Linear

FORMAT, VERSION = "shardwright-plan", 1
LARGEST_FILE = 64 << 20

T = TypeVar("T")
Numbers = tuple[int, ...]


@dataclass(frozen=True)
class _Grid:
    shape: Numbers
    ranks: Numbers


@dataclass(frozen=True)
class _Tensor:
    shape: Numbers
    dtype: str
    placement: int


@dataclass(frozen=True)
class _Entry:
    """What a placement does on one axis. A `split` is a dimension (none for one device), and two of its factors."""

    split: tuple[int | None, int, int] | None = None
    shares: int = 0
    partial: str | None = None
    linear: Numbers | None = None


@dataclass(frozen=True)
class _Document:
    """The keys of a file. Placements and shares are listed once each, and referred to by their positions."""

    cluster: dict[str, Any]
    mesh: _Grid
    shares: tuple[tuple[float, ...], ...]
    placements: tuple[tuple[Any, ...], ...]
    state: dict[str, _Tensor]
    work_shares: Numbers
    program: str
    recomputed: int
    budget: float
    inputs: Numbers
    strategies: Numbers
    held: tuple[tuple[int, int], ...]
    outputs: Numbers
    report: Report


def save(plan: Plan, path: str | os.PathLike[str]) -> None:
    replace_file(Path(path), to_json(plan), "plan", _is_plan)


def _is_plan(path: Path) -> bool:
    """Of any version, and even if it has been cut short."""
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE)
    try:
        members = json.loads(data)
    except (ValueError, RecursionError):
        return data.startswith(f'{{\n "format": "{FORMAT}"'.encode())
    return isinstance(members, dict) and members.get("format") == FORMAT


def load(path: str | os.PathLike[str]) -> Plan:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise Error(f"is over the limit of {LARGEST_FILE >> 20} MiB for a plan")
        return from_json(data)
    except OSError as error:
        raise Error(f"{os.fspath(path)}: cannot read the plan: {error.strerror}") from error
    except Error as error:
        raise Error(f"{os.fspath(path)}: {error}") from None


def to_json(plan: Plan) -> str:
    """One key to a line, so that `diff` shows which parts of two plans differ."""
    members = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(_document_of(plan))}
    return "{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in members.items()) + "\n}\n"


def from_json(text: str | bytes) -> Plan:
    try:
        members = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"not a plan, or one that is damaged or cut short: {error}") from None
    if not isinstance(members, dict) or members.get("format") != FORMAT:
        raise Error(f'not a plan: it lacks "format": "{FORMAT}"')
    version = members.get("version")
    if type(version) is int and version > VERSION:
        raise Error(f"the plan has version {version}, and this release reads up to {VERSION}. Upgrade Shardwright.")
    try:
        _require(type(version) is int and version > 0, "version is not a positive whole number")
        return _plan_of(typed(_Document, members, ""))
    except Error as error:
        raise Error(f"the plan is damaged: {error}") from None


def _document_of(plan: Plan) -> _Document:
    decisions = plan.decisions
    shares: dict[Shares, int] = {}
    placements: dict[tuple[Any, ...], int] = {}

    def number(placement: tuple[Any, ...]) -> int:
        return placements.setdefault(placement, len(placements))

    def written(entry: Split | Partial | Linear | None) -> dict[str, Any] | None:
        if isinstance(entry, Split):
            dim = None if entry.dim == ONE_DEVICE else entry.dim
            return {"split": [dim, entry.outer, entry.size], "shares": shares.setdefault(entry.shares, len(shares))}
        if isinstance(entry, Partial):
            return {"partial": entry.reduction}
        return None if entry is None else {"linear": sorted(entry.operands)}

    return _Document(
        cluster=plan.cluster.to_dict(),
        mesh=_Grid(plan.mesh.shape, plan.mesh.ranks),
        state={
            name: _Tensor(type_.shape, str(type_.dtype).removeprefix("torch."), number(placement))
            for name, (type_, placement) in decisions.state.items()
        },
        work_shares=tuple(shares.setdefault(axis, len(shares)) for axis in decisions.shares),
        program=decisions.program,
        recomputed=decisions.recomputed,
        budget=decisions.budget,
        inputs=tuple(map(number, decisions.inputs)),
        strategies=tuple(map(number, decisions.strategies)),
        held=tuple((value, number(placement)) for value, placement in decisions.held.items()),
        outputs=tuple(map(number, decisions.outputs)),
        # The two tables are complete only now.
        placements=tuple(tuple(map(written, placement)) for placement in placements),
        shares=tuple(each.fractions for each in shares),
        report=plan.report,
    )


def _plan_of(document: _Document) -> Plan:
    cluster = Cluster.from_dict(document.cluster)
    mesh = _mesh_of(document.mesh, cluster)
    _check_report(document.report, cluster, mesh)
    tables = _Tables(document, mesh)
    _require(len(document.work_shares) == len(mesh.shape), "work_shares needs an entry for each axis of the mesh")
    decisions = Decisions(
        program=document.program,
        state={name: tables.tensor(name, tensor) for name, tensor in document.state.items()},
        shares=tuple(tables.shares(number, axis) for axis, number in enumerate(document.work_shares)),
        recomputed=document.recomputed,
        budget=document.budget,
        inputs=tuple(map(tables.placement, document.inputs)),
        strategies=tuple(map(tables.strategy, document.strategies)),
        held={value: tables.placement(number) for value, number in document.held},
        outputs=tuple(map(tables.placement, document.outputs)),
    )
    return Plan(cluster, mesh, decisions, document.report)


def _mesh_of(grid: _Grid, cluster: Cluster) -> Mesh:
    distinct = len({rank for rank in grid.ranks if rank < len(cluster)})
    _require(0 < len(grid.shape) <= MOST_AXES, f"mesh.shape needs 1 to {MOST_AXES} axes")
    _require(0 < math.prod(grid.shape) == len(grid.ranks) == distinct, "the mesh does not suit the cluster")
    return mesh_on(cluster, grid.ranks, grid.shape)


def _check_report(report: Report, cluster: Cluster, mesh: Mesh) -> None:
    same = (report.mesh, report.ranks, len(report.devices)) == (mesh.shape, mesh.ranks, len(cluster))
    _require(same, "the report is of another mesh or cluster")
    for track in report.tracks:
        _require(len(track.busy) == len(track.phases) == len(track.memory), "a track's lists differ in length")
    for layer in report.layers:
        phrases = [tensor.placement for tensor in layer.state] + ([layer.work] if layer.work else [])
        _require(all(len(each) == len(mesh.shape) for each in phrases), "a layer in the report does not suit the mesh")


class _Tables:
    """Resolves the numbers by which a document refers to its shares and placements."""

    def __init__(self, document: _Document, mesh: Mesh) -> None:
        self._shape = mesh.shape
        for number, fractions in enumerate(document.shares):
            _require(abs(sum(fractions) - 1) < 0.01, f"shares[{number}] does not add up to 1")
        self._shares = [Shares.of(fractions) for fractions in document.shares]
        self._rows = [self._row(row, f"placements[{number}]") for number, row in enumerate(document.placements)]

    def shares(self, number: int, axis: int) -> Shares:
        shares = _item(self._shares, number, "shares")
        _require(len(shares.fractions) == self._shape[axis], f"shares[{number}] does not suit axis {axis} of the mesh")
        return shares

    def strategy(self, number: int) -> tuple[Any, ...]:
        return _item(self._rows, number, "placements")

    def placement(self, number: int) -> Placement:
        row = self.strategy(number)
        _require(not any(isinstance(entry, Linear) for entry in row), f"placements[{number}] cannot place a tensor")
        return row

    def tensor(self, name: str, tensor: _Tensor) -> tuple[Type, Placement]:
        dtype, placement = vars(torch).get(tensor.dtype), self.placement(tensor.placement)
        if not isinstance(dtype, torch.dtype):
            raise Error(f"the dtype of {name!r} is unknown")
        _require(is_valid_for(tensor.shape, placement), f"the placement of {name!r} does not suit its shape")
        return Type(tensor.shape, dtype), placement

    def _row(self, row: tuple[Any, ...], where: str) -> tuple[Any, ...]:
        _require(len(row) == len(self._shape), f"{where} needs an entry for each axis of the mesh")
        return tuple(self._entry(item, axis, f"{where}[{axis}]") for axis, item in enumerate(row))

    def _entry(self, item: Any, axis: int, where: str) -> Split | Partial | Linear | None:
        if item is None:
            return None
        entry: _Entry = typed(_Entry, item, where)
        if entry.split is not None:
            dim, outer, size = entry.split
            _require(outer * size > 0, f"{where} splits an empty factor")
            return Split(ONE_DEVICE if dim is None else dim, outer, size, self.shares(entry.shares, axis))
        if entry.linear is not None:
            return Linear(frozenset(entry.linear))
        if entry.partial not in ("sum", "max", "min"):
            raise Error(f"{where} is not a known kind of placement")
        return Partial(entry.partial)


def _item(table: Sequence[T], number: int, name: str) -> T:
    _require(number < len(table), f"{name}[{number}] is referred to, but missing")
    return table[number]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Error(problem)

"""Plans as versioned JSON. docs/formats.md describes the format."""

import dataclasses
import json
import math
import os
import typing
from pathlib import Path
from typing import Any

import torch

from shardwright.cluster import Cluster, mesh_on
from shardwright.errors import Error
from shardwright.ir import Type
from shardwright.plan.placement import Partial, Shares, Split
from shardwright.plan.plan import Decisions, Plan, suits
from shardwright.plan.report import Report
from shardwright.plan.strategies import Linear

FORMAT, VERSION = "shardwright-plan", 1
LARGEST_FILE = 256 << 20


def to_json(plan: Plan) -> str:
    decisions = plan._decisions
    shares: dict[Shares, int] = {}
    placements: dict[Any, int] = {}

    def number(placement: Any) -> int:
        return placements.setdefault(placement, len(placements))

    def entry(item: Any) -> Any:
        if isinstance(item, Split):
            return {"split": [*item.factor], "shares": shares.setdefault(item.shares, len(shares))}
        return item and (
            {"partial": item.reduction} if isinstance(item, Partial) else {"linear": sorted(item.operands)}
        )

    document = {
        "format": FORMAT,
        "version": VERSION,
        "cluster": plan._cluster.to_dict(),
        "mesh": {"shape": plan._mesh.shape, "ranks": plan._mesh.ranks},
        "program": decisions.program,
        "state": {
            name: {
                "shape": type_.shape,
                "dtype": str(type_.dtype).removeprefix("torch."),
                "placement": number(placement),
            }
            for name, (type_, placement) in decisions.state.items()
        },
        "work_shares": [shares.setdefault(axis, len(shares)) for axis in decisions.shares],
        "recomputed": decisions.recomputed,
        "budget": decisions.budget,
        "inputs": [*map(number, decisions.inputs)],
        "strategies": [*map(number, decisions.strategies)],
        "held": [[value, number(placement)] for value, placement in decisions.held.items()],
        "outputs": [*map(number, decisions.outputs)],
        "placements": [[*map(entry, placement)] for placement in placements],
        "shares": [each.fractions for each in shares],
        "report": dataclasses.asdict(plan._report),
    }
    return "{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items()) + "\n}\n"


def from_json(text: str | bytes) -> Plan:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"not a plan, or a damaged one: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Error(f'not a plan: it lacks "format": "{FORMAT}"')
    if document.get("version") != VERSION:
        raise Error(
            f"the plan has version {document.get('version')!r}, and this release reads version {VERSION}. Upgrade Shardwright."
        )
    try:
        return _read(document)
    except KeyError as error:
        raise Error(f"the plan is damaged: it lacks {error}") from None
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise Error(f"the plan is damaged: {error}") from None


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _typed(kind: Any, value: Any) -> Any:
    """Builds a value of the annotated `kind` from JSON, or raises."""
    arguments = typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return kind(**{name: _typed(field, value[name]) for name, field in typing.get_type_hints(kind).items()})  # type: ignore[operator]
    if typing.get_origin(kind) is tuple:
        _require(isinstance(value, list), f"{value!r:.40} is not a list")
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(_typed(each, item) for each, item in zip(kinds, value, strict=True))
    if kind is float and type(value) in (int, float):
        _require(0 <= value < math.inf, f"{value} is out of range")
        return float(value)
    _require(type(value) in (arguments or (kind,)), f"{value!r:.40} is not of type {getattr(kind, '__name__', kind)}")
    return value


def _read(document: dict[str, Any]) -> Plan:
    whole_numbers = tuple[int, ...]
    cluster = Cluster.from_dict(document["cluster"])
    shape, ranks = (_typed(whole_numbers, document["mesh"][key]) for key in ("shape", "ranks"))
    distinct = len(set(ranks) & set(range(len(cluster))))
    _require(
        0 < len(shape) <= 3 and min(shape) > 0 and math.prod(shape) == len(ranks) == distinct,
        "the mesh does not suit the cluster",
    )
    weights = _typed(tuple[tuple[float, ...], ...], document["shares"])
    _require(all(map(any, weights)), "some shares are all zero")
    shares = dict(enumerate(map(Shares.of, weights)))

    def shares_on(axis: int, number: int) -> Shares:
        _require(len(shares[number].fractions) == shape[axis], "some shares do not suit the mesh")
        return shares[number]

    def entry(axis: int, item: Any) -> Any:
        if item is None:
            return None
        if "split" in item:
            dim, outer, size = _typed(whole_numbers, item["split"])
            _require(outer > 0 and size > 0, "a split has an empty factor")
            return Split(dim, outer, size, shares_on(axis, item["shares"]))
        if "linear" in item:
            return Linear(frozenset(_typed(whole_numbers, item["linear"])))
        _require(item["partial"] in ("sum", "max", "min"), "a reduction is unknown")
        return Partial(item["partial"])

    _require(
        all(len(row) == len(shape) for row in [*document["placements"], document["work_shares"]]),
        "a placement does not suit the mesh",
    )
    table = {
        n: tuple(entry(axis, item) for axis, item in enumerate(row)) for n, row in enumerate(document["placements"])
    }

    def placement(number: int) -> Any:
        _require(not any(isinstance(item, Linear) for item in table[number]), "a tensor is placed as only an op can be")
        return table[number]

    state = {}
    for name, item in document["state"].items():
        type_ = Type(_typed(whole_numbers, item["shape"]), getattr(torch, item["dtype"]))
        _require(
            isinstance(type_.dtype, torch.dtype) and suits(type_.shape, placement(item["placement"])),
            f"{name} is misplaced",
        )
        state[name] = type_, placement(item["placement"])
    decisions = Decisions(
        _typed(str, document["program"]),
        state,
        tuple(shares_on(axis, number) for axis, number in enumerate(document["work_shares"])),
        _typed(int, document["recomputed"]),
        _typed(float, document["budget"]),
        tuple(map(placement, document["inputs"])),
        tuple(table[number] for number in document["strategies"]),
        {_typed(int, value): placement(number) for value, number in document["held"]},
        tuple(map(placement, document["outputs"])),
    )
    return Plan(cluster, mesh_on(cluster, ranks, shape), decisions, _typed(Report, document["report"]))


def save(plan: Plan, path: str | os.PathLike[str]) -> None:
    target = Path(path)
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        temporary.write_text(to_json(plan), encoding="utf-8")
        temporary.replace(target)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise Error(f"cannot write the plan to {target}: {error.strerror}") from error


def load(path: str | os.PathLike[str]) -> Plan:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise Error(f"a plan has at most {LARGEST_FILE >> 20} MiB")
        return from_json(data)
    except OSError as error:
        raise Error(f"cannot read the plan {os.fspath(path)}: {error.strerror}") from error
    except Error as error:
        raise Error(f"{os.fspath(path)}: {error}") from None

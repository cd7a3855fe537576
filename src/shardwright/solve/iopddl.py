"""Problems in the JSON format of the IOPDDL contest on intra-operator parallelism, plain or gzipped."""

import gzip
import io
import json
import math
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated

import msgspec
import numpy as np

from shardwright.errors import Error
from shardwright.schema import Mismatch
from shardwright.solve.problem import Edge, Floats, Problem, Usage

FORBIDDEN = 10**18
"""The format's cost for a choice that may not be taken."""

MAX_BYTES = 2**29
MAX_NODES = 1_000_000
MAX_EDGES = 4_000_000
MAX_NUMBERS = 50_000_000
MAX_USAGE = 2**53
"""Up to here, float64 adds whole numbers exactly."""

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 2**22

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Rows = list[list[_Int64]]


class _NodesObject(msgspec.Struct, forbid_unknown_fields=True):
    intervals: Rows
    costs: Rows
    usages: Rows


class _EdgesObject(msgspec.Struct, forbid_unknown_fields=True):
    nodes: Rows
    costs: Rows


class _ProblemObject(msgspec.Struct, forbid_unknown_fields=True):
    nodes: _NodesObject
    edges: _EdgesObject
    name: object = None
    usage_limit: _Int64 | None = None


class _TopObject(msgspec.Struct, forbid_unknown_fields=True):
    problem: _ProblemObject


_OBJECTS = {"the top level": _TopObject, "problem": _ProblemObject, "nodes": _NodesObject, "edges": _EdgesObject}


@dataclass(frozen=True)
class Instance:
    """A problem to solve, and its costs as whole numbers, since float64 rounds the format's large totals."""

    name: str
    problem: Problem
    node_costs: Rows
    edge_costs: Rows

    def total(self, choices: Sequence[int]) -> int:
        """The exact cost of `choices`, as the contest counts it."""
        total = sum(costs[choice] for costs, choice in zip(self.node_costs, choices, strict=True))
        for edge, costs in zip(self.problem.edges, self.edge_costs, strict=True):
            total += costs[choices[edge.source] * len(self.node_costs[edge.target]) + choices[edge.target]]
        return total


def read(path: str | os.PathLike[str]) -> Instance:
    """Read a file, or raise an `Error` that names it and says what is wrong, and where."""
    try:
        return _instance(_parse(_contents(path)))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Error(f"{path}: the gzip data is damaged or cut short ({error}).") from None
    except OSError as error:
        raise Error(f"{path}: cannot be read: {error.strerror or error}.") from None
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _contents(path: str | os.PathLike[str]) -> bytes:
    """The unpacked bytes. They are measured as they arrive, so that reading stops at the first limit."""
    chunks: list[bytes] = []
    size = commas = containers = 0
    with open(path, "rb") as file:
        stream: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        stored = os.fstat(file.fileno()).st_size
        while chunk := stream.read(_CHUNK):
            chunks.append(chunk)
            size += len(chunk)
            codes = np.frombuffer(chunk, dtype=np.uint8)
            commas += int(np.count_nonzero(codes == ord(",")))
            containers += int(np.count_nonzero((codes == ord("[")) | (codes == ord("{"))))
            if max(size, stored) > MAX_BYTES:
                raise Error(f"the file holds more than {MAX_BYTES:,} bytes of text, which is the limit.")
            if commas > MAX_NUMBERS:
                raise Error(f"the file holds more than {MAX_NUMBERS:,} numbers, which is the limit.")
            if containers > 4 * MAX_NODES + 2 * MAX_EDGES:
                raise Error(f"the file holds more than the limit of {MAX_NODES:,} nodes and {MAX_EDGES:,} edges.")
    return b"".join(chunks)


def _parse(contents: bytes) -> _ProblemObject:
    if not contents or contents.isspace():
        raise Error("the file is empty.")
    try:
        document = json.loads(contents, object_pairs_hook=_without_repeats, parse_float=_int_if_whole)
    except json.JSONDecodeError as error:
        raise Error(f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except UnicodeDecodeError as error:
        raise Error(f"byte {error.start} is not {error.encoding} text. Save the file as UTF-8.") from None
    except RecursionError:
        raise Error("the JSON is nested too deeply.") from None
    except ValueError:
        raise Error("a number has too many digits.") from None
    try:
        return msgspec.convert(document, _TopObject).problem
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Error(_describe(Mismatch.of(error), document)) from None


def _int_if_whole(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise Error(f"the key {_show(key)} appears more than once in one object.")
    return result


def _describe(mismatch: Mismatch, document: object) -> str:
    where, value = (
        mismatch.path.removeprefix(".").removeprefix("problem.") or "the top level",
        mismatch.value_in(document),
    )
    if mismatch.missing_key:
        return f"{where} lacks the key {_show(mismatch.missing_key)}."
    if where in _OBJECTS:
        known = ", ".join(map(_show, _OBJECTS[where].__struct_fields__))
        if mismatch.unknown_key is not None:
            return f"{where} has the unknown key {_show(mismatch.unknown_key)}. It may have {known}."
        return f"{where} must be an object with the keys {known}, but is {_show(value)}."
    if mismatch.problem.startswith("Expected `array`"):
        return f"{where} must be a list, but is {_show(value)}."
    if type(value) is int:
        return f"{where} is {_show(value)}, which does not fit in 64 bits."
    return f"{where} must be a whole number, but is {_show(value)}."


def _instance(body: _ProblemObject) -> Instance:
    nodes, edges = body.nodes, body.edges
    for where, rows, most in [("nodes.costs", nodes.costs, MAX_NODES), ("edges.nodes", edges.nodes, MAX_EDGES)]:
        if len(rows) > most:
            raise Error(f"{where} has {len(rows):,} entries, and the limit is {most:,}.")
    sizes = [len(costs) for costs in nodes.costs]
    if 0 in sizes:
        raise Error(f"nodes.costs[{sizes.index(0)}] is empty, but every node needs a strategy.")
    _check_lengths(nodes.intervals, "nodes.intervals", [2] * len(sizes))
    _check_lengths(nodes.usages, "nodes.usages", sizes)
    for index, ((start, stop), amounts) in enumerate(zip(nodes.intervals, nodes.usages, strict=True)):
        if start > stop:
            raise Error(f"nodes.intervals[{index}] is [{start}, {stop}], which ends before it starts.")
        if min(amounts) < 0:
            raise Error(f"nodes.usages[{index}] holds {min(amounts)}, but a usage cannot be negative.")
    for index, pair in enumerate(edges.nodes):
        if len(pair) != 2 or not all(0 <= node < len(sizes) for node in pair):
            raise Error(f"edges.nodes[{index}] is {_show(pair)}, but must be two nodes from 0 to {len(sizes) - 1}.")
    _check_lengths(edges.costs, "edges.costs", [sizes[source] * sizes[target] for source, target in edges.nodes])
    tables = [
        Edge(source, target, costs.reshape(sizes[source], sizes[target]))
        for (source, target), costs in zip(edges.nodes, _arrays(edges.costs, FORBIDDEN), strict=True)
    ]
    usages, limits = _usages(body.usage_limit, nodes.intervals, nodes.usages)
    problem = Problem(_arrays(nodes.costs, FORBIDDEN), tables, usages, limits)
    return Instance(str(body.name or ""), problem, nodes.costs, edges.costs)


def _check_lengths(rows: Rows, where: str, lengths: list[int]) -> None:
    if len(rows) != len(lengths):
        raise Error(f"{where} has {len(rows)} entries, but needs {len(lengths)}.")
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        if len(row) != length:
            raise Error(f"{where}[{index}] has {len(row)} entries, but needs {length}.")


def _usages(limit: int | None, intervals: Rows, amounts: Rows) -> tuple[list[Usage], Floats]:
    if limit is None:
        return [], np.zeros(0)
    if limit < 0:
        raise Error(f"usage_limit is {limit}, but cannot be negative.")
    if sum(map(max, amounts)) > MAX_USAGE:
        raise Error(f"the nodes' largest usages add up to more than {MAX_USAGE:,}, which is the limit.")
    arrays = _arrays(amounts, math.inf)
    usages = [Usage(node, start, stop, arrays[node][:, None]) for node, (start, stop) in enumerate(intervals)]
    return usages, np.array([limit], dtype=np.float64)


def _arrays(rows: Rows, forbidden: float) -> list[Floats]:
    """Each row as floats, with infinity for values from `forbidden` up."""
    whole = np.fromiter(chain.from_iterable(rows), dtype=np.int64)
    values = np.where(whole >= forbidden, np.inf, whole)
    stops = np.cumsum([len(row) for row in rows]).tolist()
    return [values[stop - len(row) : stop] for row, stop in zip(rows, stops, strict=True)]


def _show(value: object) -> str:
    if isinstance(value, dict) or (isinstance(value, list) and not all(type(item) is int for item in value[:9])):
        return "an object" if isinstance(value, dict) else "a list"
    text = json.dumps(value[:9] if isinstance(value, list) else value)
    return text if len(text) <= 40 else text[:40] + "..."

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
from typing import Any

import numpy as np

from shardwright.errors import Error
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

Rows = list[list[int]]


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


def _parse(contents: bytes) -> Any:
    if not contents or contents.isspace():
        raise Error("the file is empty.")
    try:
        return json.loads(contents, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise Error(f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except UnicodeDecodeError as error:
        raise Error(f"byte {error.start} is not {error.encoding} text. Save the file as UTF-8.") from None
    except RecursionError:
        raise Error("the JSON is nested too deeply.") from None
    except ValueError:
        raise Error("a number has too many digits.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise Error(f"the key {_show(key)} appears more than once in one object.")
    return result


def _instance(document: Any) -> Instance:
    body = _object(document, "the top level", ["problem"])["problem"]
    body = _object(body, "problem", ["nodes", "edges"], optional=["name", "usage_limit"])
    nodes = _object(body["nodes"], "nodes", ["intervals", "costs", "usages"])
    edges = _object(body["edges"], "edges", ["nodes", "costs"])

    node_costs = _rows(nodes["costs"], "nodes.costs", MAX_NODES)
    sizes = [len(costs) for costs in node_costs]
    if 0 in sizes:
        raise Error(f"nodes.costs[{sizes.index(0)}] is empty, but every node needs a strategy.")
    intervals = _rows(nodes["intervals"], "nodes.intervals", MAX_NODES, [2] * len(sizes))
    amounts = _rows(nodes["usages"], "nodes.usages", MAX_NODES, sizes)
    for index, (start, stop) in enumerate(intervals):
        if start > stop:
            raise Error(f"nodes.intervals[{index}] is [{start}, {stop}], which ends before it starts.")
    for index, row in enumerate(amounts):
        if min(row) < 0:
            raise Error(f"nodes.usages[{index}] holds {min(row)}, but a usage cannot be negative.")

    ends = _rows(edges["nodes"], "edges.nodes", MAX_EDGES)
    for index, pair in enumerate(ends):
        if len(pair) != 2 or not all(0 <= node < len(sizes) for node in pair):
            raise Error(f"edges.nodes[{index}] is {_show(pair)}, but must be two nodes from 0 to {len(sizes) - 1}.")
    edge_costs = _rows(edges["costs"], "edges.costs", MAX_EDGES, [sizes[one] * sizes[two] for one, two in ends])
    tables = [
        Edge(source, target, costs.reshape(sizes[source], sizes[target]))
        for (source, target), costs in zip(ends, _arrays(edge_costs, FORBIDDEN), strict=True)
    ]
    usages, limits = _usages(body.get("usage_limit"), intervals, amounts)
    problem = Problem(_arrays(node_costs, FORBIDDEN), tables, usages, limits)
    return Instance(str(body.get("name") or ""), problem, node_costs, edge_costs)


def _usages(limit: Any, intervals: Rows, amounts: Rows) -> tuple[list[Usage], Floats]:
    if limit is None:
        return [], np.zeros(0)
    limit = _whole(limit, "usage_limit")
    if limit < 0:
        raise Error(f"usage_limit is {limit}, but cannot be negative.")
    if sum(map(max, amounts)) > MAX_USAGE:
        raise Error(f"the nodes' largest usages add up to more than {MAX_USAGE:,}, which is the limit.")
    arrays = _arrays(amounts, math.inf)
    usages = [Usage(node, start, stop, arrays[node][:, None]) for node, (start, stop) in enumerate(intervals)]
    return usages, np.array([limit], dtype=np.float64)


def _object(value: Any, where: str, required: list[str], optional: Sequence[str] = ()) -> dict[str, Any]:
    known = ", ".join(_show(key) for key in [*required, *optional])
    if not isinstance(value, dict):
        raise Error(f"{where} must be an object with the keys {known}, but is {_show(value)}.")
    for key in value:
        if key not in required and key not in optional:
            raise Error(f"{where} has the unknown key {_show(key)}. It may have {known}.")
    for key in required:
        if key not in value:
            raise Error(f"{where} lacks the key {_show(key)}.")
    return value


def _rows(value: Any, where: str, most: int, lengths: list[int] | None = None) -> Rows:
    """A list of at most `most` lists of whole numbers, of the given lengths."""
    if not isinstance(value, list):
        raise Error(f"{where} must be a list of lists, but is {_show(value)}.")
    if len(value) > most:
        raise Error(f"{where} has {len(value):,} entries, and the limit is {most:,}.")
    if lengths is not None and len(value) != len(lengths):
        raise Error(f"{where} has {len(value)} entries, but needs {len(lengths)}.")
    for index, row in enumerate(value):
        if not isinstance(row, list):
            raise Error(f"{where}[{index}] must be a list, but is {_show(row)}.")
        if lengths is not None and len(row) != lengths[index]:
            raise Error(f"{where}[{index}] has {len(row)} entries, but needs {lengths[index]}.")
        if row and not (set(map(type, row)) == {int} and min(row) >= -(2**63) and max(row) < 2**63):
            value[index] = [_whole(number, f"{where}[{index}][{place}]") for place, number in enumerate(row)]
    return value


def _whole(value: Any, where: str) -> int:
    if type(value) is not int and not (type(value) is float and value.is_integer()):
        raise Error(f"{where} must be a whole number, but is {_show(value)}.")
    if not -(2**63) <= value < 2**63:
        raise Error(f"{where} is {_show(value)}, which does not fit in 64 bits.")
    return int(value)


def _arrays(rows: Rows, forbidden: float) -> list[Floats]:
    """Each row as floats, with infinity for values from `forbidden` up."""
    whole = np.fromiter(chain.from_iterable(rows), dtype=np.int64)
    values = np.where(whole >= forbidden, np.inf, whole)
    stops = np.cumsum([len(row) for row in rows]).tolist()
    return [values[stop - len(row) : stop] for row, stop in zip(rows, stops, strict=True)]


def _show(value: Any) -> str:
    if isinstance(value, dict) or (isinstance(value, list) and not all(type(item) is int for item in value[:9])):
        return "an object" if isinstance(value, dict) else "a list"
    text = json.dumps(value[:9] if isinstance(value, list) else value)
    return text if len(text) <= 40 else text[:40] + "..."

"""Reading the contest's format."""

import gzip
import json

import pytest

from shardwright.errors import Error
from shardwright.solve import iopddl, solve

TEXT = """{"problem": {"name": "small", "usage_limit": 10,
  "nodes": {"intervals": [[0, 2], [1, 3], [3, 3]], "costs": [[1, 7], [2, 5, 9], [4]],
            "usages": [[8, 3], [6, 4, 1], [99]]},
  "edges": {"nodes": [[0, 1], [1, 2]], "costs": [[0, 0, 1000000000000000000, 3, 1, 0], [1, 1, 1]]}}}
"""


def read(tmp_path, contents):
    path = tmp_path / "problem.json"
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return iopddl.read(path)


@pytest.mark.parametrize(
    "contents",
    [
        TEXT,
        gzip.compress(TEXT.encode(), mtime=0),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-16"),
        TEXT.replace("[1, 7]", "[1.0, 7e0]"),
    ],
    ids=["plain", "gzip", "bom-crlf", "utf-16", "floats"],
)
def test_the_forms_of_one_file_give_one_answer(tmp_path, contents):
    instance = read(tmp_path, contents)
    choices = solve(instance.problem, time_limit=60).choices
    assert (instance.name, choices, instance.total(choices)) == ("small", (1, 0, 0), 17)


def test_the_limit_is_optional(tmp_path):
    instance = read(tmp_path, TEXT.replace('"usage_limit": 10,', ""))
    assert solve(instance.problem, time_limit=60).choices == (0, 0, 0)


def test_totals_are_exact_beyond_64_bits(tmp_path):
    nodes = {"intervals": [[0, 1]] * 11, "costs": [[10**18 - 1]] * 11, "usages": [[0]] * 11}
    instance = read(tmp_path, json.dumps({"problem": {"nodes": nodes, "edges": {"nodes": [], "costs": []}}}))
    assert solve(instance.problem, time_limit=60).feasible
    assert instance.total([0] * 11) == 11 * (10**18 - 1)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (TEXT, " \n", "the file is empty"),
        (TEXT, "[" * 100_000, "nested too deeply"),
        (TEXT, "[]", "the top level must be an object"),
        ("[1, 7]", "[1 7]", "not valid JSON at line 2"),
        ("usage_limit", "usage-limit", 'unknown key "usage-limit"'),
        ('"name"', '"usage_limit"', 'the key "usage_limit" appears more than once'),
        ('"nodes": [[0, 1], [1, 2]], ', "", 'edges lacks the key "nodes"'),
        ("[1, 7]", "[1, 7.5]", r"nodes.costs\[0\]\[1\] must be a whole number, but is 7.5"),
        ("[1, 7]", "[1, true]", "must be a whole number, but is true"),
        ("[1, 7]", "[1, NaN]", "must be a whole number, but is NaN"),
        ("[1, 7]", f"[1, {2**63}]", "does not fit in 64 bits"),
        ("[1, 7]", "7", r"nodes.costs\[0\] must be a list"),
        ("[4]]", "[]]", r"nodes.costs\[2\] is empty"),
        ("[8, 3]", "[8]", r"nodes.usages\[0\] has 1 entries, but needs 2"),
        ("[8, 3]", "[8, -3]", "a usage cannot be negative"),
        ("[8, 3]", f"[8, {2**53}]", "largest usages add up to more than"),
        ("[0, 2]", "[2, 0]", "ends before it starts"),
        ("[1, 2]]", "[1, 3]]", "must be two nodes from 0 to 2"),
        ("[1, 1, 1]", "[1, 1]", r"edges.costs\[1\] has 2 entries, but needs 3"),
        (": 10,", ': "10",', "usage_limit must be a whole number"),
        (": 10,", ": -1,", "usage_limit is -1"),
    ],
    ids=lambda text: text[:12],
)
def test_a_malformed_file_is_refused_with_the_place(tmp_path, before, after, message):
    with pytest.raises(Error, match=f"problem.json: .*{message}"):
        read(tmp_path, TEXT.replace(before, after))


def test_unreadable_files_are_refused(tmp_path):
    with pytest.raises(Error, match="cannot be read"):
        iopddl.read(tmp_path / "absent.json")
    with pytest.raises(Error, match="cut short"):
        read(tmp_path, gzip.compress(TEXT.encode())[:-9])
    with pytest.raises(Error, match="Save the file as UTF-8"):
        read(tmp_path, TEXT.replace("small", "smäll").encode("latin-1"))


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_NUMBERS", "MAX_NODES", "MAX_EDGES"])
def test_each_size_limit_holds_after_unpacking(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(iopddl, limit, 1)
    with pytest.raises(Error, match="limit"):
        read(tmp_path, gzip.compress(TEXT.encode()))

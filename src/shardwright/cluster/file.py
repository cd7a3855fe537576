"""TOML on disk: read as editors save it, and written atomically."""

import codecs
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwright.cluster.schema import MOST_DEVICES
from shardwright.cluster.units import format_bytes
from shardwright.errors import Error
from shardwright.files import replace_file

LARGEST_FILE = 16 * 2**20

_NO_BREAK_SPACE = "\xa0"  # comes with text copied from a web page, and looks like a space

# The parser's memory grows by a kilobyte for each table, and with the square of a dotted key's length.
_MOST_MARKS = 16 * MOST_DEVICES
_MOST_KEY_PARTS = 8
_LONGEST_WORD = 1000
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?|'''
    r"""'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
_WORDS = re.compile(r"[^\s=,\[\]{}][^\n=,\[\]{}]*+")


def read_toml(path: Path) -> dict[str, Any]:
    """The caller adds the file's name to errors."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise Error(f"cannot read the cluster file: {error.strerror}") from error
    if len(data) > LARGEST_FILE:
        raise Error(f"is over the limit of {format_bytes(LARGEST_FILE)} for a cluster file")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        text = text.replace(_NO_BREAK_SPACE, " ")
        _require_modest(text)
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"line {line} is not valid text; save the file as UTF-8") from None
    except ValueError as error:
        raise Error(f'is not valid TOML: {error}. Quantities go in straight quotes, as in memory = "80 GiB"') from None
    except RecursionError:
        raise Error("is nested too deeply to be a cluster file") from None


def _require_modest(text: str) -> None:
    bare = _STRING_OR_COMMENT.sub(lambda match: "" if match[0][0] == "#" else "s", text)
    for word in (match[0].rstrip() for match in _WORDS.finditer(bare)):
        if word.count(".") >= _MOST_KEY_PARTS or len(word) > _LONGEST_WORD:
            raise Error(f"has a key or a number that is too long for a cluster file, starting {word[:40]!r}")
    if sum(map(bare.count, "[{.")) > _MOST_MARKS:
        raise Error(f"has more tables and lists than a cluster of {MOST_DEVICES:,} devices needs")


def write_toml(path: Path, tables: Mapping[str, Any]) -> None:
    replace_file(path, _document(tables), "cluster file", _has_hosts)


def _has_hosts(path: Path) -> bool:
    """A cluster file with a slip in one of its keys is still one."""
    try:
        hosts = read_toml(path).get("hosts")
    except Error:
        return False
    return isinstance(hosts, list) and any(isinstance(host, dict) and "flops" in host for host in hosts)


def _document(tables: Mapping[str, Any]) -> str:
    """Plain values must come before tables in `tables`, as they do in TOML."""
    sections = []
    for key, value in tables.items():
        if isinstance(value, list):
            sections += [f"[[{key}]]\n{_assignments(table)}" for table in value]
        elif isinstance(value, Mapping):
            sections.append(f"[{key}]\n{_assignments(value)}")
        else:
            sections.append(_assignments({key: value}))
    return "\n".join(sections)


def _assignments(table: Mapping[str, Any]) -> str:
    return "".join(f"{key} = {_value(value)}\n" for key, value in table.items())


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[\n" + "".join(f"    {_value(item)},\n" for item in value) + "]"
    return json.dumps(value, ensure_ascii=False).replace(_NO_BREAK_SPACE, r"\u00a0")

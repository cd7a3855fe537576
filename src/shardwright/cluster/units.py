"""Quantities with units: read as people type them, and written either exactly or for reports."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from shardwright.errors import Error

_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_BINARY = {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40, "pi": 2**50}
_SPELLED = {"kilo": 10**3, "mega": 10**6, "giga": 10**9, "tera": 10**12, "peta": 10**15}
_PREFIXES = _DECIMAL | _BINARY | _SPELLED
_PREFIX = f"(?P<prefix>{'|'.join(_PREFIXES)})"
_PARTS_OF_A_SECOND = {"": 1, "m": 10**3, "milli": 10**3, "u": 10**6, "μ": 10**6, "micro": 10**6, "n": 10**9}

_QUANTITY = re.compile(r"(?P<number>[+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)(?P<unit>.*)", re.I | re.S)
_LONGEST_QUANTITY = 100
_SMALLEST, _LARGEST = Fraction(1, 10**15), 10**24


class _AmbiguousUnit(Exception):
    """A unit with two readings. The message gives both."""


def _match(pattern: str, unit: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, unit, re.IGNORECASE | re.ASCII)


def _size_scale(unit: str) -> Fraction | None:
    """Sizes are never given in bits, so the case of the "b" does not matter."""
    if _match("[kmgtp]", unit):
        raise _AmbiguousUnit(f"write {unit.upper()}B for powers of 1000 or {unit.upper()}iB for powers of 1024")
    match = _match(f"{_PREFIX}(?:b|bytes?)", unit) or _match("(?P<prefix>[kmgtp]i)", unit)
    return Fraction(_PREFIXES[match["prefix"].lower()]) if match else None


def _bandwidth_scale(unit: str) -> Fraction | None:
    match = _match(f"{_PREFIX}(?P<base>b|bits?|bytes?)(?P<per>ps|/s|/sec|/second|persecond)", unit)
    if match is None:
        return None
    prefix, base = match["prefix"], match["base"]
    # "gb/s" may be "GB/s" typed in lower case, and "GBPS" may be "Gbps" typed in upper case.
    lowered = unit.islower() and match["per"] != "ps" and prefix not in _BINARY
    raised = unit.isupper() and match["per"] == "PS"
    if len(base) == 1 and (lowered or raised):
        raise _AmbiguousUnit(f"write {prefix.upper()}B/s for bytes or {prefix.upper()}bit/s for bits")
    bits = base.lower().startswith("bit") or (base == "b" and prefix.lower() not in _BINARY)
    return Fraction(_PREFIXES[prefix.lower()], 8 if bits else 1)


def _memory_bandwidth_scale(unit: str) -> Fraction | None:
    """Memory bandwidth is quoted in bytes, so a unit typed all in one case is not ambiguous."""
    match = _match(f"{_PREFIX}b(?:ps|/s|/sec)", unit)
    if match is None or "B" in unit:
        return Fraction(_PREFIXES[match["prefix"].lower()]) if match else _bandwidth_scale(unit)
    if unit.islower() and "/" in unit:
        return Fraction(_PREFIXES[match["prefix"]])
    raise _AmbiguousUnit(f"write {match['prefix'].title()}B/s for bytes or {match['prefix'].title()}bit/s for bits")


def _flops_scale(unit: str) -> Fraction | None:
    match = _match(f"{_PREFIX}flops?(?:/s|/sec|/second|persecond)?", unit)
    return Fraction(_PREFIXES[match["prefix"].lower()]) if match else None


def _time_scale(unit: str) -> Fraction | None:
    match = re.fullmatch(f"({'|'.join(_PARTS_OF_A_SECOND)})(?:s|secs?|seconds?)", unit.lower())
    return Fraction(1, _PARTS_OF_A_SECOND[match[1]]) if match else None


@dataclass(frozen=True)
class Quantity:
    """A kind of quantity: how to read its units, and the decimal units that it is written in, smallest first."""

    scale: Callable[[str], Fraction | None]
    example: str
    units: tuple[tuple[str, int], ...]

    def parse(self, value: object, what: str) -> Fraction:
        """`value` in base units, exactly. Errors begin with `what`."""
        advice = f'write a number and a unit, such as "{self.example}"'
        if isinstance(value, int | float) and not isinstance(value, bool):
            raise Error(f"{what}: {value} has no unit; {advice}")
        if not isinstance(value, str) or len(value) > _LONGEST_QUANTITY:
            raise Error(f"{what}: {advice}")
        match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", value).strip())
        if match is None:
            raise Error(f"{what}: {value!r} does not start with a number; {advice}")
        unit = "".join(match["unit"].split())
        if not unit:
            raise Error(f"{what}: {value!r} has no unit; {advice}")
        if unit[0] in ",.'" or unit[0].isdigit():
            raise Error(f"{what}: the number in {value!r} is ambiguous; use a decimal point and no thousands separator")
        try:
            scale = self.scale(unit)
        except _AmbiguousUnit as readings:
            raise Error(f"{what}: the unit of {value!r} is ambiguous; {readings}") from None
        if scale is None:
            raise Error(f"{what}: {value!r} has an unknown unit; {advice}")
        amount = Fraction(Decimal(match["number"])) * scale
        if amount <= 0:
            raise Error(f"{what}: {value!r} must be positive")
        if not _SMALLEST <= amount <= _LARGEST:
            raise Error(f"{what}: {value!r} is out of range; {advice}")
        return amount

    def exact(self, amount: float) -> str:
        """Text that parses back to the very same number."""
        return self._write(Decimal(repr(amount)))

    def rounded(self, amount: float) -> str:
        """Three significant digits."""
        return self._write(Decimal(f"{amount:.3g}"))

    def _write(self, amount: Decimal) -> str:
        fitting = [unit for unit in self.units if unit[1] <= amount.adjusted()]
        name, exponent = fitting[-1] if fitting else self.units[0]
        return f"{amount.scaleb(-exponent).normalize():f} {name}"


def _multiples(unit: str) -> tuple[tuple[str, int], ...]:
    return tuple((prefix + unit, 3 * index) for index, prefix in enumerate(["", "k", "M", "G", "T", "P"]))


SIZE = Quantity(_size_scale, "80 GiB", _multiples("B"))
BANDWIDTH = Quantity(_bandwidth_scale, "100 Gbit/s", _multiples("B/s"))
MEMORY_BANDWIDTH = Quantity(_memory_bandwidth_scale, "900 GB/s", _multiples("B/s"))
FLOPS = Quantity(_flops_scale, "312 TFLOP/s", _multiples("FLOP/s"))
TIME = Quantity(_time_scale, "20 us", (("ns", -9), ("us", -6), ("ms", -3), ("s", 0)))


def parse_bytes(value: str | int, what: str) -> int:
    """A positive size, from a count of bytes or from text such as "80 GiB". Errors begin with `what`."""
    is_count = isinstance(value, int) and not isinstance(value, bool)
    size = int(value if is_count else SIZE.parse(value, what))
    if size < 1:
        raise Error(f"{what}: {value!r} must be positive, and at least one byte")
    return size


def exact_bytes(size: int) -> str:
    """Text that `parse_bytes` reads back as the very same size."""
    binary = [f"{size // scale} {prefix.title()}B" for prefix, scale in _BINARY.items() if size % scale == 0]
    return min([*binary, SIZE.exact(size)], key=len)


def format_bytes(size: float) -> str:
    """A size in binary units, to about three digits: "1.5 GiB"."""
    unit = "B"
    for prefix in _BINARY:
        if abs(size) < 999.5:
            break
        size, unit = size / 1024, f"{prefix.title()}B"
    return f"{size:.3g} {unit}"


def format_seconds(seconds: float) -> str:
    """A duration to three digits: "12.3 ms"."""
    return TIME.rounded(seconds)

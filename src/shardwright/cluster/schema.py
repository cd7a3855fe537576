"""The tables of a cluster file, checked and turned into devices and links, and back."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from shardwright.cluster.hardware import (
    BYTES_BY_DTYPE,
    COLLECTIVES,
    FAMILIES,
    USUAL_OVERLAP,
    Calibration,
    Device,
    Link,
    Rates,
    Weights,
)
from shardwright.cluster.units import BANDWIDTH, FLOPS, MEMORY_BANDWIDTH, SIZE, TIME, Quantity, exact_bytes, parse_bytes
from shardwright.errors import Error

VERSION = 1
MOST_DEVICES = 16_384
"""The planner holds several numbers for each op on each device."""
LONGEST_NAME = 256

_REQUIRED_HOST_KEYS = ("flops", "memory", "memory_bandwidth")
_HOST_KEYS = ("name", "count", "devices", *_REQUIRED_HOST_KEYS, "calibration", "link")
_HEAVIEST = 1_000_000
_LINK_KEYS = ("bandwidth", "latency")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

T = TypeVar("T")


class Topology(NamedTuple):
    """The fields of a `Cluster`."""

    devices: tuple[Device, ...]
    links: tuple[Link | None, ...]
    network: Link | None


def from_tables(tables: object) -> Topology:
    """Errors name the offending key, as in `hosts[1].link.latency`."""
    if isinstance(tables, Mapping):
        # A newer file may have keys that we do not know, and its version is the better thing to complain about.
        version = _read_count(tables.get("version", VERSION), "version")
        if version > VERSION:
            raise Error(f"version: this is format {version}, and only {VERSION} can be read; upgrade shardwright")
    top = _read_table(tables, "", ("version", "hosts", "network"), required=("hosts",))
    if not isinstance(top["hosts"], list | tuple) or not top["hosts"]:
        raise Error("hosts: expected one or more tables, each headed [[hosts]]")
    network = _read_link(top["network"], "network") if "network" in top else None

    devices: list[Device] = []
    links: list[Link | None] = []
    for index, entry in enumerate(top["hosts"]):
        where = f"hosts[{index}]"
        host = _read_table(entry, where, _HOST_KEYS, required=_REQUIRED_HOST_KEYS)
        count = _read_count(host.get("count", 1), f"{where}.count")
        size = _read_count(host.get("devices", 1), f"{where}.devices")
        if len(devices) + count * size > MOST_DEVICES:
            raise Error(f"{where}: count and devices take the cluster over the limit of {MOST_DEVICES:,} devices")
        link = _read_link(host["link"], f"{where}.link") if "link" in host else None
        if size > 1 and link is None and network is None:
            raise Error(f"{where}.link: missing; a host with {size} devices needs a link, or a [network] table")
        figures = list(_read_devices(host, size, where, default_name=f"host{index}"))
        for _ in range(count):
            devices += [Device(name, len(links), *rest) for name, *rest in figures]
            links.append(link)
    if len(links) > 1 and network is None:
        raise Error(f"network: missing; {len(links)} hosts need a [network] table with bandwidth and latency")
    return Topology(tuple(devices), tuple(links), network)


def _read_devices(host: Mapping[str, Any], size: int, where: str, default_name: str) -> Iterator[tuple[Any, ...]]:
    return zip(
        _per_device(host.get("name", default_name), size, f"{where}.name", _read_name),
        _per_device(host["flops"], size, f"{where}.flops", _read_flops),
        _per_device(host["memory"], size, f"{where}.memory", _read_memory),
        _per_device(host["memory_bandwidth"], size, f"{where}.memory_bandwidth", _read_memory_bandwidth),
        _per_device(host.get("calibration", {}), size, f"{where}.calibration", _read_calibration),
        strict=True,
    )


def _per_device(value: object, size: int, where: str, read: Callable[[object, str], T]) -> list[T]:
    if not isinstance(value, list | tuple):
        return [read(value, where)] * size
    if len(value) != size:
        raise Error(f"{where}: lists {len(value)} values, but the host has devices = {size}")
    return [read(item, f"{where}[{index}]") for index, item in enumerate(value)]


def _read_table(value: object, where: str, known: Collection[str], required: Collection[str] = ()) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Error(f"{where or 'the top level'}: expected a table with the keys {', '.join(known)}")
    prefix = f"{where}." if where else ""
    for key in value:
        if key not in known:
            shown = str(key)[:LONGEST_NAME]
            close = difflib.get_close_matches(shown.lower(), known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(known)}"
            raise Error(f"{prefix}{shown}: unknown key; {advice}")
    for key in required:
        if key not in value:
            raise Error(f"{prefix}{key}: missing, and required")
    return value


def _read_count(value: object, where: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise Error(f"{where}: must be a positive whole number, without quotes; got {value!r:.40}")
    return value


def _read_name(value: object, where: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= LONGEST_NAME or _UNPRINTABLE.search(value):
        raise Error(f"{where}: must be printable text in quotes, of 1 to {LONGEST_NAME} characters")
    return value


def _read_flops(value: object, where: str) -> Rates:
    return _read_rates(value, where, FLOPS, BYTES_BY_DTYPE)


def _read_memory(value: object, where: str) -> int:
    # Unlike the `memory=` option, a file gives no bare counts: `memory = 80` does not mean 80 bytes.
    return parse_bytes(int(SIZE.parse(value, where)), where)


def _read_memory_bandwidth(value: object, where: str) -> float:
    return float(MEMORY_BANDWIDTH.parse(value, where))


def _read_number(value: Any, where: str, least: float, most: float) -> float:
    if type(value) not in (int, float) or not least <= value <= most:
        raise Error(f"{where}: must be a number from {least} to {most}, without quotes; got {value!r:.40}")
    return float(value)


def _read_calibration(value: object, where: str) -> Calibration:
    return tuple(
        (family, _read_weights(x, f"{where}.{family}")) for family, x in _read_table(value, where, FAMILIES).items()
    )


def _read_weights(value: object, where: str) -> Weights:
    table = _read_table(value, where, Weights._fields, required=Weights._fields)
    compute = _read_number(table["compute"], f"{where}.compute", 0.01, _HEAVIEST)
    return Weights(compute, _read_number(table["traffic"], f"{where}.traffic", 0, _HEAVIEST))


def _read_link(value: object, where: str) -> Link:
    table = _read_table(value, where, (*_LINK_KEYS, "overlap"), required=_LINK_KEYS)
    bandwidth = _read_rates(table["bandwidth"], f"{where}.bandwidth", BANDWIDTH, COLLECTIVES)
    overlap = _read_number(table.get("overlap", USUAL_OVERLAP), f"{where}.overlap", 0, 1)
    return Link(bandwidth, float(TIME.parse(table["latency"], f"{where}.latency")), overlap)


def _read_rates(value: object, where: str, quantity: Quantity, cases: Collection[str]) -> Rates:
    if not isinstance(value, Mapping) or not value:
        return float(quantity.parse(value, where))
    table = _read_table(value, where, cases)
    return tuple((case, float(quantity.parse(rate, f"{where}.{case}"))) for case, rate in table.items())


def to_tables(topology: Topology) -> dict[str, Any]:
    """The inverse of `from_tables`. Neighbouring hosts that are identical share one table."""
    hosts = [
        _write_host(list(devices), topology.links[host])
        for host, devices in groupby(topology.devices, key=lambda device: device.host)
    ]
    tables: dict[str, Any] = {"version": VERSION, "hosts": []}
    for host, identical in groupby(hosts):
        tables["hosts"].append({"name": host["name"], "count": len(list(identical))} | host)
    if topology.network is not None:
        tables["network"] = _write_link(topology.network)
    return tables


def _write_host(devices: Sequence[Device], link: Link | None) -> dict[str, Any]:
    host: dict[str, Any] = {
        "name": _one_or_each([device.name for device in devices]),
        "devices": len(devices),
        "flops": _one_or_each([_write_rates(device.flops, FLOPS) for device in devices]),
        "memory": _one_or_each([exact_bytes(device.memory) for device in devices]),
        "memory_bandwidth": _one_or_each([MEMORY_BANDWIDTH.exact(device.memory_bandwidth) for device in devices]),
    }
    if any(device.calibration for device in devices):
        host["calibration"] = _one_or_each([{k: w._asdict() for k, w in device.calibration} for device in devices])
    return host if link is None else host | {"link": _write_link(link)}


def _one_or_each(values: list[T]) -> T | list[T]:
    return values[0] if all(value == values[0] for value in values) else values


def _write_link(link: Link) -> dict[str, Any]:
    table = {"bandwidth": _write_rates(link.bandwidth, BANDWIDTH), "latency": TIME.exact(link.latency)}
    return table if link.overlap == USUAL_OVERLAP else table | {"overlap": link.overlap}


def _write_rates(rates: Rates, quantity: Quantity) -> str | dict[str, str]:
    return {case: quantity.exact(rate) for case, rate in rates} if isinstance(rates, tuple) else quantity.exact(rates)

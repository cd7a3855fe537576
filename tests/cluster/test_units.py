"""Quantities as people type them."""

import random

import pytest

from shardwright.cluster import format_bytes, format_seconds, parse_bytes
from shardwright.cluster.units import BANDWIDTH, FLOPS, MEMORY_BANDWIDTH, SIZE, TIME, exact_bytes
from shardwright.errors import Error

SPELLINGS = [
    (SIZE, 80e9, ["80 GB", "80gb", " 80  G B ", "80 Gb", "80 gigabytes", "8e4 MB", "80_000 MB", ".08 TB", "80\xa0GB"]),
    (SIZE, 3 * 2**29, ["1.5 GiB", "1.5gib", "1.5 GIB", "1536Mi"]),
    (BANDWIDTH, 12.5e9, ["100 Gbps", "100gbps", "100 Gbit/s", "100 GBIT / S", "100 Gb/s", "100 gigabits per second"]),
    (BANDWIDTH, 12.5e9, ["12.5 GB/s", "12.5 GBps", "12.5GB/S", "12.5 gbyte/sec"]),
    (BANDWIDTH, 2**30, ["1 GiB/s", "1 gib/s"]),
    (MEMORY_BANDWIDTH, 2e12, ["2 TB/s", "2 tb/s", "2 TBPS", "16 Tbit/s"]),
    (FLOPS, 312e12, ["312 TFLOP/s", "312 TFLOPS", "312tflops", "312 TFlops/s", "312 teraFLOPS", "0.312 PFLOPs"]),
    (TIME, 5e-6, ["5 us", "5US", "5 \xb5s", "5 \u03bcs", "5 usec", "0.005 ms", "5000 ns", "5 microseconds", "5e-6 s"]),
]


@pytest.mark.parametrize(("quantity", "expected", "spellings"), SPELLINGS)
def test_spellings_agree(quantity, expected, spellings):
    read = {text: float(quantity.parse(text, "key")) for text in spellings}
    assert read == dict.fromkeys(spellings, expected)


@pytest.mark.parametrize(
    ("quantity", "value", "message"),
    [
        (SIZE, 80, "no unit"),
        (SIZE, "80", "no unit"),
        (SIZE, "80G", "GB for powers of 1000 or GiB"),
        (SIZE, "1,5 GB", "ambiguous"),
        (SIZE, "1 000 GB", "ambiguous"),
        (SIZE, "80 GB/s", "unknown unit"),
        (SIZE, "0 GB", "positive"),
        (SIZE, "-1 GB", "positive"),
        (SIZE, "1e999 GB", "out of range"),
        (SIZE, "nan GB", "does not start with a number"),
        (SIZE, "9" * 5000 + " GB", "a number and a unit"),
        (SIZE, True, "a number and a unit"),
        (BANDWIDTH, "100 gb/s", "GB/s for bytes or Gbit/s for bits"),
        (BANDWIDTH, "100 GBPS", "ambiguous"),
        (BANDWIDTH, "100 GB", "unknown unit"),
        (MEMORY_BANDWIDTH, "900 Gb/s", "ambiguous"),
        (TIME, "5 m", "unknown unit"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_refusals_name_the_key(quantity, value, message):
    with pytest.raises(Error, match=f"^key: .*{message}"):
        quantity.parse(value, "key")


def test_exact_text_reads_back_to_the_same_number():
    generator = random.Random(0)
    for _ in range(200):
        number = 10 ** generator.uniform(-10, 18)
        for quantity in (BANDWIDTH, MEMORY_BANDWIDTH, FLOPS, TIME):
            assert float(quantity.parse(quantity.exact(number), "key")) == number
        size = generator.randrange(1, 10**6) << generator.randrange(40)
        assert parse_bytes(exact_bytes(size), "key") == size


def test_an_option_may_be_a_plain_count_of_bytes():
    assert parse_bytes(1234, "memory") == 1234
    for value in (0, -5, "0.1 B", 1.5, None):
        with pytest.raises(Error, match=r"^memory: "):
            parse_bytes(value, "memory")


def test_figures_for_reports():
    sizes = [0, 999, 1000, 3 * 2**29, 80 * 2**30]
    assert [format_bytes(size) for size in sizes] == ["0 B", "999 B", "0.977 KiB", "1.5 GiB", "80 GiB"]
    times = [0, 2e-5, 0.01234, 0.9999, 75.0]
    assert [format_seconds(seconds) for seconds in times] == ["0 s", "20 us", "12.3 ms", "1 s", "75 s"]

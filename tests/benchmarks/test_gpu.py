"""The race on one GPU, tried on the CPU with tiny models."""

from argparse import Namespace

import pytest
from rich.console import Console

from benchmarks import gpu

OPTIONS = Namespace(device="cpu", tiny=True, rows=None)


def printed(results, peak=None):
    console = Console(width=200)
    with console.capture() as text:
        console.print(gpu.table_of("model", results, peak))
    return text.get()


@pytest.mark.parametrize("name", gpu.MODELS)
def test_each_model_learns_and_has_its_work_counted(name):
    result = gpu.measure(name, "eager", OPTIONS)
    assert result["losses"][-1] < result["losses"][0] and result["flops"] > 0
    assert "1.00x" in printed({"eager": result})


def test_the_table_gives_no_time_to_a_system_that_failed_or_strayed():
    eager = {"rows": 2, "seconds": 0.2, "warm_up": 1, "losses": [5, 3], "flops": 1e13, "peak": 2e14, "memory": 2**31}
    results = {"eager": eager, "ours": eager | {"seconds": 0.1}, "wrong": eager | {"losses": [5, 4], "seconds": 0.05}}
    text = printed(results | {"slow": {"failure": "not done"}})
    assert all(part in text for part in ("2.00x", "50.0%", "2.00 GiB", "strays", "not done")) and "4.00x" not in text
    assert "100.0%" in printed(results, peak=1e14)


def test_a_run_that_is_out_of_time_is_ended_and_fails_the_race(capsys):
    assert gpu.main(["--device", "cpu", "--tiny", "--model", "gpt2", "--minutes", "0.0001"]) == 1
    assert capsys.readouterr().out.count("not done") == 4

"""`shardwright solve`."""

import gzip
import json

from shardwright.command import main
from shardwright.solve import driver


def problem(folder, limit):
    """The cheapest choices, [0, 0], use 20. Within 15 the best is [1, 0], at 5 + 1 + 2."""
    nodes = {"intervals": [[0, 2], [1, 3]], "costs": [[1, 5], [1, 9]], "usages": [[10, 5], [10, 5]]}
    body = {"nodes": nodes, "edges": {"nodes": [[0, 1]], "costs": [[0, 1, 2, 3]]}, "usage_limit": limit}
    path = folder / "problem.json.gz"
    path.write_bytes(gzip.compress(json.dumps({"problem": body}).encode()))
    return str(path)


def test_the_choices_are_the_last_line_and_progress_goes_to_stderr(capsys, tmp_path):
    assert main(["solve", problem(tmp_path, 15), "--time-limit", "60"]) == 0
    output = capsys.readouterr()
    assert output.out == "Cost 8, lower bound 8\n[1, 0]\n"
    assert "lower bound" in output.err


def test_an_impossible_problem_gives_an_empty_list_and_fails(capsys, tmp_path):
    assert main(["solve", problem(tmp_path, 9)]) == 1
    output = capsys.readouterr()
    assert output.out == "[]\n"
    assert output.err.endswith("no choices are both allowed and within the usage limit.\n")


def test_ctrl_c_gives_the_best_so_far(capsys, monkeypatch, tmp_path):
    def interrupt(*_, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(driver, "presolve", interrupt)
    assert main(["solve", problem(tmp_path, 15)]) == 130
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) in ([1, 0], [0, 1], [1, 1])


def test_a_bad_file_gives_one_message(capsys, tmp_path):
    (tmp_path / "bad.json").write_text("{")
    assert main(["solve", str(tmp_path / "bad.json")]) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.startswith(f"shardwright solve: {tmp_path / 'bad.json'}: not valid JSON")
    assert output.err.count("\n") == 1

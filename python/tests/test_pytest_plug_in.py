"""The pytest plug-in. test_installing.py sees that pytest finds it in an installed package."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

TESTS = """
    import pytest
    SMALL = {"where": {"q_len": range(1, 9), "heads": 1, "batch": 1, "head_dim": 8}}

    @pytest.mark.parametrize("name", ["../a b", "../a/b", "long" * 100])
    def test_twice(name, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        attncheck.gate("cpu", cases=50, seed=1, **SMALL)
        attncheck.fuzz("cpu", time="1h", **SMALL)

    def test_wrong():
        open("case.json", "w").write('{"q_len": 3, "head_dim": 33}')
        attncheck.replay("fault:head-dim-cap", "case.json", no_shrink=True)

    def test_own_folder():
        attncheck.fuzz("cpu", cases=50, report="own", **SMALL)
"""


def run_pytest(bench, *options):
    return bench.python("-m", "pytest", "-p", "pytest_attncheck", *options)


def test_under_xdist_each_call_has_its_own_report_with_the_seed_and_budget_asked_for(bench):
    options = ("--attncheck-report=all", "--attncheck-seed=77", "--attncheck-cases=3", "--junitxml=out.xml")
    run = run_pytest(bench, "-n2", *options, bench.write(TESTS, "test_mine.py", "import attncheck\n"))
    assert "1 failed, 4 passed" in run.text, run.text

    named = [
        Path(found.get("value")) for found in ElementTree.parse(bench.folder / "out.xml").iter("property")
    ]
    assert sorted(named) == sorted((bench.folder / "all").iterdir())
    reports = {folder: json.loads((folder / "report.json").read_text()) for folder in named}
    assert sorted(report["command"] for report in reports.values()) == [
        *["fuzz"] * 3,
        *["gate"] * 3,
        "replay",
    ]
    for folder, report in reports.items():
        if report["command"] == "replay":
            assert re.fullmatch(r"test_wrong-\w{8}", folder.name)
            assert str(folder) in run.text
        else:
            assert (int(report["seed"]), report["cases"]) == (77, 3)
    assert json.loads((bench.folder / "own" / "report.json").read_text())["cases"] == 3


def test_which_options_a_call_gets(bench):
    source = """
        from pytest_attncheck import options_for
        def test_it(request):
            given = {"cases": 5, "seed": 1}
            assert options_for("gate", given, 8) == given
            assert options_for("fuzz", given, 8) == {"cases": None, "time": "2s", "seed": 1}
            assert options_for("replay", {}, 8) == {}
            request.config.workerinput = {"workercount": 3}
            assert [options_for("replay", {}, cores)["jobs"] for cores in (2, 8)] == [1, 2]
            assert options_for("replay", {"jobs": 7}, 8) == {"jobs": 7}
            del request.config.workerinput
    """
    run = run_pytest(bench, "--attncheck-time=2s", bench.write(source, "test_mine.py", ""))
    assert run.code == 0, run.text


def test_other_tests_import_none_of_the_package(bench):
    source = """
        import sys
        def test_it():
            assert {"pytest_attncheck", "attncheck", "numpy"} & set(sys.modules) == {"pytest_attncheck"}
    """
    run = run_pytest(bench, "--attncheck-report=all", bench.write(source, "test_mine.py", ""))
    assert run.code == 0, run.text
    assert not (bench.folder / "all").exists()

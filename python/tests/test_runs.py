"""gate(), fuzz() and replay()."""

import shlex
import tempfile
import time
from pathlib import Path

import pytest
from plain_numpy import attend

import attncheck

SMALL = {"jobs": 1, "where": {"q_len": range(1, 9), "heads": [1, 2], "batch": 1, "head_dim": 8}}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("ATTNCHECK_PYTHON", raising=False)


@attncheck.attention(framework="numpy")
def right(q, k, v, *, causal):
    return attend(q, k, v, causal=causal)


def closure(sign):
    @attncheck.attention(framework="numpy")
    def signed(q, k, v):
        return attend(sign * q, k, v)

    return signed


def test_a_passing_gate_returns_its_report_and_leaves_nothing(tmp_path):
    report = attncheck.gate(right, cases=20, **SMALL)
    assert (report["command"], report["cases"]) == ("gate", 20)
    assert not list(tmp_path.iterdir())


def test_a_closure_is_judged_and_its_findings_command_works(bench):
    assert attncheck.fuzz(closure(1), cases=10, seed=1, **SMALL)["cases"] == 10
    with pytest.raises(AssertionError, match="wrong-values") as raised:
        attncheck.gate(closure(-1), cases=20, fail_fast=True, **SMALL)
    command = next(line for line in str(raised.value).splitlines() if "attncheck replay" in line)
    assert bench.execute(bench.executable, *shlex.split(command)[1:]).code == 1


def test_replay_takes_files_and_built_in_names(tmp_path):
    (tmp_path / "case.json").write_text('{"q_len": 3, "head_dim": 33}')
    assert attncheck.replay(right, tmp_path / "case.json")["cases"] == 1
    with pytest.raises(AssertionError, match="head_dim=33"):
        attncheck.replay("fault:head-dim-cap", tmp_path / "case.json")


def test_judging_nothing_is_no_pass():
    with pytest.raises(AssertionError, match="no case"):
        attncheck.gate(right, where={"dtype": "fp32"})


def test_bad_usage():
    with pytest.raises(TypeError, match="has no decorator"):
        attncheck.gate(attend)
    with pytest.raises(TypeError, match="did you mean 'cases'"):
        attncheck.gate(right, case=3)
    with pytest.raises(ValueError, match="head_dim"):
        attncheck.gate(right, where={"headdim": 8})


@pytest.mark.parametrize("unpicklable", [False, True])
def test_a_script_without_a_main_guard_judges_its_own_kernel(bench, unpicklable):
    script = bench.write(f"""
        import threading
        held = threading.Lock() if {unpicklable} else True
        @declare()
        def f(q, k, v):
            return held and attend(q, k, v)
        attncheck.fuzz(f, cases=5, jobs=1, where="q_len=3")
    """)
    run = bench.python(script)
    assert (run.code, run.text.count("5 cases judged")) == (0, 1), run.text


def test_pytest_shows_the_finding_and_none_of_our_frames(bench):
    test = bench.write(
        """
        @declare()
        def blind(q, k, v, *, causal):
            return attend(q, k, v)
        def test_it():
            attncheck.gate(blind, cases=50, jobs=1, fail_fast=True, where=["q_len=1..9", "head_dim=8"])
        """,
        "test_mine.py",
    )
    run = bench.python("-m", "pytest", "-p", "no:xdist", test)
    assert (run.code, "FAIL  wrong-values" in run.text, "_runs.py" in run.text) == (1, True, False), run.text


def test_a_crash_quotes_the_message_before_a_long_stack_trace(bench):
    source = """
        import os
        import attncheck
        import numpy
        @attncheck.attention("numpy")
        def f(q, k, v):
            os.write(2, b"Check failed: tile <= 128\\n" + b"    @     0x7f0000001000  launch()\\n" * 200)
            os.abort()
    """
    finding = bench.replay(bench.write(source, prelude=""), head_dim=1).finding
    assert "Its last output: Check failed: tile <= 128" in finding["diagnosis"]


def test_workers_share_the_import_of_numpy_but_not_its_random_numbers(bench):
    source = """
        import os, sys
        import attncheck
        import numpy.random
        print("ml_dtypes" in sys.modules, numpy.random.random(), file=open("starts", "a"), flush=True)
        @attncheck.attention("numpy")
        def f(q, k, v): os.abort()
    """
    assert bench.replay(bench.write(source, prelude=""), head_dim=1).finding["kind"] == "crash"
    starts = [line.split() for line in (bench.folder / "starts").read_text().splitlines()]
    draws = [draw for was_imported, draw in starts if was_imported == "True"]
    assert len(set(draws)) == len(draws) > 1


def test_a_run_ends_with_the_python_that_started_it(bench):
    source = """
        @declare()
        def f(q, k, v):
            print(os.getpid(), file=open("worker", "w"), flush=True)
            os.kill(int(os.environ["CALLER"]), 9)
            time.sleep(1000)
        os.environ["CALLER"] = str(os.getpid())
        attncheck.fuzz(f, jobs=1, timeout="1h", where="q_len=1")
    """
    bench.environment["TMPDIR"] = str(bench.folder)
    assert bench.python(bench.write(source)).code == -9
    worker, deadline = Path("/proc", (bench.folder / "worker").read_text().strip()), time.monotonic() + 60
    while worker.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_strict_makes_a_refusal_a_finding():
    picky = attncheck.attention("numpy", supports=lambda case: case.heads == 1)(right.function)
    with pytest.raises(AssertionError, match="refuses a case that it declares"):
        attncheck.gate(picky, cases=20, strict=True, no_shrink=True, **SMALL)

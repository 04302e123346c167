"""tune's choices and bookkeeping. No test here depends on how fast anything runs."""

import json
import math
import signal
from xml.etree import ElementTree

import pytest

QUICK = ("--rounds", 3, "--cases", 120, "--jobs", 1)


def tunable(attncheck, name):
    return f"{attncheck.path.parent / 'tunable.so'}:{name}"


@pytest.fixture
def tune(attncheck):
    """Times one small case, and gates at its head dim."""
    attncheck.case(q_len=32, head_dim=4, backward=True)
    return lambda name, *arguments: attncheck.reported(
        "tune", tunable(attncheck, name), "--case", "case.json", "--where", "head_dim=4", *QUICK, *arguments
    )


def dropped(report):
    return {config["name"]: config["reason"] for config in report["configs"] if config["dropped"]}


def test_failing_configurations_are_dropped_by_name_and_the_rest_compared(attncheck, tune):
    run = tune("mixed")
    assert run.code == 1
    reasons = dropped(run.report)
    assert list(reasons) == ["drops-the-tail", "refuses"]
    assert "fails the gate" in reasons["drops-the-tail"]
    assert "out of shared memory" in reasons["refuses"]
    assert "drops-the-tail was dropped" in run.out
    assert [(mean["name"], mean["pass"]) for mean in run.report["means"] if "speedup" in mean] == [
        (name, which) for which in ("forward", "backward") for name in ("small-tiles", "<b>&|\x1b[31m")
    ]

    [finding] = run.report["findings"]
    assert finding["case"]["config"] == 1
    assert "config=1" in finding["known_entry"]["where"]
    assert attncheck("replay", tunable(attncheck, "mixed"), run.folder / finding["file"]).code == 1
    assert json.loads((run.folder / "gates/1/report.json").read_text())["exit_code"] == 1

    cases = ElementTree.parse(run.folder / "junit.xml").iter("testcase")
    assert [[child.tag for child in case] for case in cases] == [[], ["failure"], [], ["skipped"], []]
    for text in (run.out, *((run.folder / name).read_text() for name in ("index.html", "summary.md"))):
        assert "\x1b" not in text
        assert "small-tiles" in text.replace("\\-", "-")
    assert "<b>&|" not in (run.folder / "index.html").read_text()


def test_the_sweep_is_fitted_to_the_kernel_and_means_follow_from_the_times(attncheck):
    where = ("--where", "batch=1", "--where", "q_len=512")
    run = attncheck.reported("tune", tunable(attncheck, "narrow"), *where, *QUICK)
    assert run.code == 0, run.out
    assert "so the cases have dtype=fp32" in run.out
    assert "so the cases have head_dim=4" in run.out
    assert "Not timed: 4 of the window cases, whose window the kernel does not declare" in run.out

    means = {mean["pattern"]: mean for mean in run.report["means"] if mean["name"] == "small-tiles"}
    assert {pattern: mean["compared"] for pattern, mean in means.items()} == {
        "full": 2,
        "causal": 2,
        "all": 4,
    }
    usual, other = (
        [timing for timing in run.report["timings"] if timing["kernel"] == name]
        for name in ("usual", "small-tiles")
    )
    speedups = [a["seconds"] / b["seconds"] for a, b in zip(usual, other, strict=True)]
    assert means["all"]["speedup"] == pytest.approx(math.prod(speedups) ** 0.25)
    assert means["all"]["worst_case"] == other[speedups.index(min(speedups))]["case"]


def test_a_configuration_that_fails_a_timed_case_loses_all_its_times(attncheck, tune):
    shape = {"batch": 2, "heads": 3, "q_len": 700, "head_dim": 4, "backward": True, "judged_rows": 16}
    attncheck.case("large.json", **shape, causal=True, window_left=8, alibi="standard")
    attncheck.case("next.json", **shape, causal=True, window_left=9)
    run = tune("fails-late", "--case", "large.json", "--case", "next.json")
    assert run.code == 1
    assert all("fails a timed case" in reason for reason in dropped(run.report).values())
    found = {finding["case"]["config"]: finding for finding in run.report["findings"]}
    assert {config: finding["kind"] for config, finding in found.items()} == {
        1: "crash",
        2: "wrong-values",
        3: "non-finite",
        4: "memory",
    }
    assert "out[1,2," in found[2]["diagnosis"]
    assert "out[0,1,333,0]" in found[3]["diagnosis"]
    assert {timing["kernel"] for timing in run.report["timings"]} == {"usual", "small-tiles"}

    replay = attncheck(
        "replay", tunable(attncheck, "fails-late"), run.folder / found[2]["file"], "--no-shrink"
    )
    assert found[2]["diagnosis"] in replay.out


def test_nothing_is_timed_if_the_default_fails(tune):
    run = tune("bad-default")
    assert (run.code, run.report["timings"]) == (1, [])
    assert "the default configuration, drops-the-tail, was dropped" in run.out


def test_where_selects_configurations(tune):
    run = tune("mixed", "--where", "config=2")
    assert run.code == 0
    assert [config["name"] for config in run.report["configs"]] == ["usual", "small-tiles"]
    assert tune("mixed", "--where", "config=3").code == 3


def test_a_configuration_that_was_not_judged_is_no_pass_though_the_others_are_compared(attncheck, tune):
    run = tune("mixed", "--where", "config=2,3")
    assert (run.code, list(dropped(run.report))) == (3, ["refuses"])
    assert any("speedup" in mean for mean in run.report["means"])

    run = tune("mixed", "--where", "config=2", "--regressions", attncheck.case("own.json", mesh=65))
    assert (run.code, "own.json was not judged" in run.out) == (3, True)
    assert not (run.folder / "gates/3/report.json").exists()


def test_an_interrupted_run_says_so(attncheck):
    attncheck.case(q_len=32, head_dim=4)
    arguments = ("--case", "case.json", "--cases", 2, "--where", "head_dim=4", "--rounds", 10000)
    with attncheck.start("tune", tunable(attncheck, "right"), *arguments, "--report", "report") as process:
        assert "usual" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 4
    assert json.loads((attncheck.folder / "report/report.json").read_text())["partial"]


@pytest.mark.parametrize(
    ("kernel", "arguments", "code", "message"),
    [
        ("cpu", (), 2, "declares no launch configuration for attention"),
        ("refuses-gradients", (), 2, "declares one launch configuration"),
        ("right", ("--where", "config=7"), 2, "one of 1 to 1"),
        ("right", ("--suite", "swept"), 2, 'did you mean "sweep"'),
        ("right", ("--suite", "dense", "--suite", "rope"), 2, "one at a time"),
        ("right", ("--where", "q_len=17"), 3, "--where selects none"),
        ("narrow", ("--where", "alibi=standard"), 3, "does not declare their alibi"),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_the_cause(attncheck, kernel, arguments, code, message):
    run = attncheck("tune", kernel if kernel == "cpu" else tunable(attncheck, kernel), *arguments)
    assert run.code == code
    assert message in run.err

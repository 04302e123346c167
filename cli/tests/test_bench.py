"""bench's bookkeeping. No test here depends on how fast anything runs."""

import json

import pytest


@pytest.fixture
def bench(attncheck):
    attncheck.case(q_len=16, head_dim=40, backward=True)
    return lambda *arguments: attncheck("bench", *arguments, "--case", "case.json", "--rounds", 3)


def test_a_wrong_kernel_gets_no_time(attncheck, bench):
    run = bench("cpu", "fault:head-dim-cap", "variant:scalar", "--save", "times.json")
    assert run.code == 1
    assert "WRONG, so not timed" in run.out
    assert "times the speed of cpu" in run.out
    saved = json.loads((attncheck.folder / "times.json").read_text())["timings"]
    assert [(timing["kernel"], timing["pass"]) for timing in saved] == [
        (kernel, name) for kernel in ("cpu", "variant:scalar") for name in ("forward", "backward")
    ]


@pytest.mark.parametrize(
    ("change", "code"),
    [({"seconds": 1e3}, 0), ({"seconds": 0, "spread": 1e3}, 0), ({"device": "another"}, 3)],
)
def test_a_baseline_that_shows_no_slowdown(attncheck, bench, change, code):
    assert bench("cpu", "--save", "times.json").code == 0
    path = attncheck.folder / "times.json"
    saved = json.loads(path.read_text())
    path.write_text(json.dumps({**saved, "timings": [{**timing, **change} for timing in saved["timings"]]}))
    assert bench("cpu", "--baseline", "times.json").code == code


def test_a_slowdown_fails(attncheck, bench):
    # A time far below zero lies beyond any noise.
    case = json.loads((attncheck.folder / "case.json").read_text())
    timing = {
        "kernel": "cpu",
        "device": "CPU",
        "case": case,
        "pass": "backward",
        "seconds": -1e3,
        "spread": 0,
    }
    (attncheck.folder / "times.json").write_text(json.dumps({"version": 1, "timings": [timing]}))
    run = bench("cpu", "--baseline", "times.json")
    assert run.code == 1
    assert "1 are slower" in run.out


def test_bad_input(attncheck, bench):
    assert bench("cpu", "--baseline", "case.json").code == 2
    assert 'did you mean "sweep"' in bench("cpu", "--suite", "swept").err
    assert bench("cpu", "--where", "q_len=17").code == 3
    assert "cannot be written to" in bench("cpu", "--save", "missing/times.json").err


def test_a_peer_is_timed_on_what_it_supports(attncheck, bench):
    attncheck.case("causal.json", q_len=16, head_dim=40, causal=True)
    peers = attncheck.misbehaving("refuses-causal"), f"{attncheck.path.parent}/tunable.so:refuses-gradients"
    run = bench("cpu", *peers, "--case", "causal.json", "--report", "report")
    assert run.code == 0
    assert "has no time on 1 case: no causal mask after all" in run.out
    assert [(mean["name"], mean["pass"], mean["cases"]) for mean in run.report["means"]] == [
        ("cpu", "forward", 2),
        (peers[0], "forward", 1),
        (peers[1], "forward", 2),
        ("cpu", "backward", 1),
        (peers[0], "backward", 1),
    ]
    assert "TFLOP/s" in (run.folder / "index.html").read_text()

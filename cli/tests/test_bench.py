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


@pytest.mark.soak
def test_the_serving_suite_times_its_longest_sequence(attncheck):
    run = attncheck.reported("bench", "cpu", "--suite", "serving", "--where", "kv_len=32768", "--rounds", 3)
    assert (run.code, len(run.report["timings"])) == (0, 2), run.out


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


def test_a_case_of_the_users_that_no_kernel_was_judged_on_is_named(attncheck, bench):
    run = bench("cpu", "--case", attncheck.case("wide.json", q_len=4, mesh=65))
    assert run.code == 3
    assert "mesh=65" in run.out.partition("TOO LITTLE WAS TIMED")[2]


def test_a_kernel_that_refuses_most_cases_does_not_pass(attncheck, bench):
    cases = [f"--case={attncheck.case(f'{n}.json', q_len=n, kv_len=7)}" for n in (1, 2)]
    run = bench("cpu", attncheck.misbehaving("refuse"), *cases)
    assert (run.code, "was timed on only 1 of 3 cases" in run.out) == (3, True), run.out


def test_a_baseline_must_match_each_kernel_and_keep_its_times(attncheck, bench):
    path = attncheck.folder / "times.json"
    assert bench("cpu", "--save", path).code == 0
    saved = json.loads(path.read_text())
    peer = f"{attncheck.path.parent}/tunable.so:refuses-gradients"

    def compared_with(*kernels):
        timings = [{**t, "kernel": kernel, "seconds": 1e3} for t in saved["timings"] for kernel in kernels]
        path.write_text(json.dumps({**saved, "timings": timings}))
        return bench("cpu", peer, "--baseline", path)

    run = compared_with("cpu")
    assert (run.code, f"no time of {peer}" in run.out) == (3, True)
    run = compared_with("cpu", peer)
    assert (run.code, "has no time any more" in run.out) == (3, True)


def test_a_run_with_a_wrong_kernel_does_not_replace_a_baseline(attncheck, bench):
    assert bench("cpu", "--save", "times.json").code == 0
    before = (attncheck.folder / "times.json").read_text()
    assert bench("fault:head-dim-cap", "--save", "times.json").code == 1
    assert (attncheck.folder / "times.json").read_text() == before

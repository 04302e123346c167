"""An entry that a finding prints excuses that bug, and no other."""

import json

import pytest

KERNEL = """
BUGS = os.environ["BUGS"].split()

def backward(do, q, k, v, out, lse):
    dq, dk, dv = gradients(do, q, k, v, out, lse, features={})
    if "dq-high" in BUGS:
        dq = dq * np.float32(1.05)
    if "dq-zero" in BUGS and q.shape[2] > 8:
        dq = dq * 0
    if "dk-nan" in BUGS and q.shape[2] > 8:
        dk = dk * np.nan
    return dq, dk, dv

@declare(dtypes=["fp32"], head_dims=[4, 8, 12, 16], backward=backward)
def kernel(q, k, v):
    if "raises" in BUGS and q.shape[2] % 2:
        raise ValueError(f"no tile for {q.shape[2]} rows")
    if "raises-too" in BUGS and q.shape[2] == 8:
        raise IndexError("past the table")
    out = attend(q, k, v)
    if f"zeros-at-{q.shape[3]}" in BUGS:
        out = out * 0
    if "negated" in BUGS:
        out = -out
    if "tripled" in BUGS:
        out = out * 3
    return out
"""


def run_with(bench, bugs, *options):
    bench.environment["BUGS"] = bugs
    return bench.judge(KERNEL, *options, cases=120)


def record(bench, bug, change=lambda entry: entry):
    entries = [change(entry) for entry in run_with(bench, bug).finding["known_entries"]]
    (bench.folder / "known.json").write_text(json.dumps({"version": 1, "known": entries}))
    return entries


@pytest.mark.parametrize(
    ("bug", "others"),
    [
        ("dq-high", ["dq-high dk-nan", "dq-high dq-zero"]),
        ("zeros-at-12", ["zeros-at-12 zeros-at-16"]),
        ("raises", ["raises raises-too"]),
    ],
)
def test_a_second_bug_is_still_a_finding(bench, bug, others):
    record(bench, bug)
    assert (
        sum(entry["failures"] for entry in run_with(bench, bug, "--known", "known.json").passed()["known"])
        > 0
    )
    for bugs in others:
        run = run_with(bench, bugs, "--known", "known.json", "--no-shrink")
        assert run.code == 1, run.text


def test_an_entry_lapses_when_its_example_fails_in_another_way(bench):
    record(bench, "negated")
    assert run_with(bench, "negated", "--known", "known.json").report["findings"] == []
    run = run_with(bench, "tripled", "--known", "known.json", "--no-shrink")
    assert run.code == 1
    assert "its example no longer fails as recorded" in run.text


def test_an_entry_without_limits_keeps_its_meaning_and_is_told_them(bench):
    record(bench, "dq-high", lambda entry: {key: entry[key] for key in ("where", "kind", "reason")})
    assert 'add "errors":{"dq":0.1}' in run_with(bench, "dq-high", "--known", "known.json").text
    run_with(bench, "dq-high dk-nan", "--known", "known.json").passed()


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"errors": {"dQ": 0.1}}, 'did you mean "dq"'),
        ({"errors": {"dq": "5%"}}, "the error of dq must be a number"),
        ({"errors": ["dq"]}, "errors must be an object"),
        ({"example": {"case": {}}}, "example: it must be an object like"),
    ],
)
def test_a_bad_limit_is_named(bench, members, cause):
    entry = {"where": [], "kind": "wrong-values", "reason": "r", **members}
    (bench.folder / "known.json").write_text(json.dumps({"known": [entry]}))
    run = bench.command("gate", "cpu", "--known", "known.json")
    assert (run.code, cause in run.text) == (2, True), run.text

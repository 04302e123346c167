"""Known findings let a gate pass, without hiding anything new."""

import json

import pytest

RUN = ("--seed", 1, "--cases", 400, "--where", "head_dim=1..16")


def write_known(attncheck, *entries):
    (attncheck.folder / "known.json").write_text(json.dumps({"version": 1, "known": entries}))


def test_the_printed_entries_cover_their_findings_and_no_others(attncheck):
    command = ("fuzz", attncheck.misbehaving("three-faults"), *RUN, *attncheck.small)
    first = attncheck.reported(*command)
    entries = [finding["known_entry"] for finding in first.report["findings"]]
    assert len(entries) == 3
    assert all(json.dumps(entry, separators=(",", ":")) in first.out for entry in entries)

    write_known(attncheck, *entries)
    run = attncheck.reported(*command, "--known", "known.json", "--fail-fast")
    assert run.code == 0, run.out
    assert all(entry["failures"] > 0 for entry in run.report["known"])

    write_known(attncheck, *(entry for entry in entries if entry["kind"] != "crash"))
    run = attncheck.reported(*command, "--known", "known.json")
    assert (run.code, [finding["kind"] for finding in run.report["findings"]]) == (1, ["crash"])


@pytest.mark.parametrize("fault", ["empty-row-unwritten", "window-implies-causal"])
def test_the_last_entries_cover_failures_that_the_shrunk_case_does_not_show(attncheck, fault):
    command = ("gate", f"fault:{fault}", "--cases", 200, "--where", "q_len=1..20", "--where", "kv_len=1..20")
    first = attncheck.reported(*command)
    entries = [entry for finding in first.report["findings"] for entry in finding["known_entries"]]
    assert all(json.dumps(entry, separators=(",", ":")) in first.out for entry in entries)
    assert all(len(entry["where"]) > 1 for entry in entries)

    write_known(attncheck, *entries)
    run = attncheck.reported(*command, "--known", "known.json")
    assert (run.code, run.report["failed"]) == (0, first.report["failed"]), run.out


def test_the_entries_of_a_capped_launch_excuse_no_narrow_head(attncheck):
    command = (
        "gate",
        "fault:head-dim-cap",
        "--cases",
        200,
        "--where",
        "q_len=1..20",
        "--where",
        "kv_len=1..20",
    )
    (finding,) = attncheck.reported(*command).report["findings"]
    write_known(attncheck, *finding["known_entries"])
    run = attncheck.reported(*command, "--known", "known.json")
    assert run.code == 0, run.out
    assert all(any("head_dim=33.." in text for text in entry["where"]) for entry in run.report["known"])


def test_the_summary_lists_first_the_entries_that_failed(attncheck):
    idle = [{"where": f"batch={size}", "kind": "hang", "reason": "idle"} for size in range(50, 60)]
    write_known(attncheck, *idle, {"where": "head_dim=33..", "kind": "wrong-values", "reason": "capped"})
    run = attncheck("replay", "fault:head-dim-cap", attncheck.case(head_dim=64), "--known", "known.json")
    assert "(capped): 1 failed" in run.out


def test_a_new_failure_is_not_shrunk_into_a_known_one(attncheck):
    write_known(attncheck, {"where": "head_dim=33..63", "kind": "wrong-values", "reason": "capped"})
    run = attncheck.reported(
        "replay", "fault:head-dim-cap", attncheck.case(head_dim=128), "--known", "known.json"
    )
    assert run.report["findings"][0]["case"]["head_dim"] == 64


def test_an_entry_that_no_longer_fails_is_flagged(attncheck):
    write_known(attncheck, {"where": ["head_dim=1.."], "kind": "hang", "reason": "mended long ago"})
    run = attncheck("replay", "cpu", attncheck.case(), "--known", "known.json")
    assert run.code == 0
    assert "no longer fails, on the 1 case here with head_dim=1.." in run.out


def test_a_run_of_known_failures_alone_does_not_pass(attncheck):
    write_known(attncheck, {"where": [], "kind": "wrong-values", "reason": "everything"})
    assert attncheck("replay", "fault:head-dim-cap", attncheck.case(), "--known", "known.json").code == 3


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (
            {"where": [], "kind": "crush", "reason": "r"},
            'known[0]: unknown kind "crush"; did you mean "crash"',
        ),
        ({"where": [], "kind": "crash"}, "reason must be given"),
        ({"kind": "crash", "reason": "r"}, "where must be a list"),
        ({"where": ["dim=1"], "kind": "crash", "reason": "r"}, 'unknown field "dim"'),
    ],
)
def test_a_bad_entry_is_named(attncheck, entry, cause):
    write_known(attncheck, entry)
    run = attncheck("gate", "cpu", "--known", "known.json")
    assert run.code == 2
    assert cause in run.err


def test_an_entry_that_was_pasted_alone_is_told_where_it_belongs(attncheck):
    (attncheck.folder / "known.json").write_text('{"where": [], "kind": "crash", "reason": "r"}')
    run = attncheck("gate", "cpu", "--known", "known.json")
    assert (run.code, 'put it into {"version": 1, "known": [...]}' in run.err) == (2, True), run.err

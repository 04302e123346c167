"""Each case file that a user gives is judged, or named in a run that does not pass."""

import pytest

GATE = ("gate", "--cases", 0, "--regressions")


def judge(attncheck, command, kernel, path, *options):
    where = ("--where", "q_len=1..9", "--where", "head_dim=4")
    return attncheck.reported(command[0], kernel, *command[1:], path, *where, *options)


@pytest.fixture
def cases(attncheck):
    folder = attncheck.folder / "cases"
    folder.mkdir()
    for length in (2, 3):
        attncheck.case(f"cases/{length}.json", dtype="fp32", q_len=length, head_dim=4)
    return folder


@pytest.mark.parametrize("command", [GATE, ("replay",)], ids=["gate", "replay"])
@pytest.mark.parametrize(
    ("kernel", "fields", "reason"),
    [
        ("misbehaving.so:refuse", {"mesh": 65}, "does not declare this mesh"),
        ("misbehaving.so:refuse", {"q_len": 10}, "--where leaves it out"),
        ("misbehaving.so:refuse", {"kv_len": 7}, "seven is unlucky"),
        ("misbehaving.so:refuse", {"after": [{"q_len": 2, "mesh": 65}]}, "mesh of a call in `after`"),
        ("misbehaving.so:refuse", {"values": "normal", "q_len": 9, "scale": 1e30}, "too wide"),
        ("tunable.so:narrow", {"backward": True}, "declare"),
        ("tunable.so:narrow", {"return_lse": True}, "declare"),
    ],
)
def test_a_file_that_is_not_judged_in_full_is_named(attncheck, cases, command, kernel, fields, reason):
    attncheck.case("cases/odd.json", **{"dtype": "fp32", "q_len": 2, "head_dim": 4, **fields})
    run = judge(attncheck, command, attncheck.path.parent / kernel, cases)
    (unjudged,) = run.report["unjudged_files"]
    assert (run.code, unjudged["file"], reason in unjudged["reason"]) == (3, str(cases / "odd.json"), True)
    assert all("odd.json" in text for text in (run.out, (run.folder / "junit.xml").read_text()))
    assert attncheck("merge", "report", "--report", "merged").code == 3


def test_the_built_in_cases_serve_only_a_kernel_that_declares_them(attncheck, cases):
    run = judge(attncheck, GATE, attncheck.path.parent / "tunable.so:narrow", cases)
    assert (run.code, run.report["unsupported"], run.report["cases"]) == (0, 0, run.report["planned"]), (
        run.out
    )


def test_the_files_that_time_did_not_reach_are_named(attncheck, cases):
    run = attncheck("replay", "cpu", cases, "--time", "1ms")
    assert (run.code, f"not judged (--time ran out): {cases / '2.json'}" in run.out) == (3, True), run.out


def test_a_folder_is_read_through_links_and_nothing_in_it_goes_unmentioned(attncheck, cases):
    (attncheck.folder / "elsewhere").mkdir()
    attncheck.case("elsewhere/UPPER.JSON", q_len=4, head_dim=4)
    attncheck.case("cases/report.json", q_len=5, head_dim=4)
    (cases / "list.jsonl").write_text('{"q_len": 6, "head_dim": 4}\n\n{"q_len": 7, "head_dim": 4}\n')
    (cases / "linked").symlink_to("../elsewhere")
    (cases / "circle").symlink_to(".")
    (cases / "case.txt").write_text("{}")
    (cases / "report.py").write_text("# A finding's script is expected beside its case.")
    run = judge(attncheck, ("replay",), "cpu", "cases")
    assert (run.code, run.report["cases"], run.report["passed_over"]) == (0, 6, ["cases/case.txt"])
    assert "cases/case.txt" in run.out

    (cases / "broken").symlink_to("../nowhere")
    run = attncheck("replay", "cpu", "cases")
    assert (run.code, "cases/broken: cannot be read" in run.err) == (2, True)

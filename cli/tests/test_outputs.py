"""No output replaces a file that attncheck did not write, or an input; and no error leaves a pass behind."""

import json
import shutil

import pytest

REPORT_FILES = ["report.json", "index.html", "summary.md", "junit.xml"]
BENCH = ("bench", "cpu", "--case", "case.json", "--rounds", 3)
WRITERS = {
    "gate": ("gate", "cpu", "--cases", 1),
    "absent kernel": ("gate", "./missing.so"),
    "replay": ("replay", "cpu", "case.json"),
    "merge": ("merge", "shard"),
    "bench": BENCH,
    "tune": ("tune", "cpu"),
    "score": ("score", "head-dim-cap", "--peer-cases", 0, "--variant-cases", 0),
}


@pytest.fixture(autouse=True)
def case(attncheck):
    return attncheck.case(q_len=4, head_dim=40)


def contents(folder):
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def assert_refused(attncheck, *arguments, naming):
    before = contents(attncheck.folder)
    run = attncheck(*arguments)
    assert (run.code, naming in run.err) == (2, True), run.err
    assert contents(attncheck.folder) == before


@pytest.mark.parametrize("command", WRITERS)
def test_a_report_replaces_no_file_of_another_program(attncheck, command):
    attncheck("replay", "cpu", "case.json", "--report", "shard")
    for name in (*REPORT_FILES, "findings"):
        folder = attncheck.folder / f"with-{name}"
        folder.mkdir()
        (folder / name).write_text('{"version": 1, "about": "## attncheck notes"}')
        assert_refused(attncheck, *WRITERS[command], "--report", folder, naming=f"{folder / name}")


def test_nor_a_link_nor_a_file_in_the_report_of_a_gate_of_tune(attncheck):
    folder = attncheck.reported(*WRITERS["replay"]).folder
    (folder / "gates/1").mkdir(parents=True)
    (folder / "gates/1/index.html").write_text("mine")
    assert_refused(attncheck, *WRITERS["tune"], "--report", "report", naming="gates/1/index.html")
    (folder / "index.html").rename(attncheck.folder / "kept.html")
    (folder / "index.html").symlink_to("../kept.html")
    assert_refused(attncheck, *WRITERS["replay"], "--report", "report", naming="index.html")


def test_each_commands_report_can_be_replaced_and_other_files_stay(attncheck):
    attncheck("replay", "cpu", "case.json", "--report", "shard")
    folder = attncheck.reported("replay", "fault:head-dim-cap", "case.json").folder
    (folder / ".drafts").mkdir()
    theirs = [folder / name for name in ("notes.txt", ".probe", ".drafts/mine", "findings/mine.json")]
    for path in theirs:
        path.write_text("mine")
    linked = attncheck.folder / "linked.json"
    linked.hardlink_to(folder / "report.json")
    for command in ("bench", "score", "absent kernel", "merge", "replay"):
        assert attncheck.reported(*WRITERS[command]).code != 2, command
    assert [path.read_text() for path in theirs] == ["mine"] * 4
    assert json.loads(linked.read_text())["exit_code"] == 1
    assert [path.name for path in (folder / "findings").iterdir()] == ["mine.json"]


def test_a_report_replaces_none_of_its_own_inputs(attncheck):
    folder = attncheck.reported("replay", "fault:head-dim-cap", "case.json").folder
    (attncheck.folder / "alias").symlink_to("report/findings")
    for arguments in (
        ("replay", "cpu", "report/findings"),
        ("gate", "./missing.so", "--regressions", "alias"),
    ):
        assert_refused(attncheck, *arguments, "--report", "report", naming="this command reads")
    assert attncheck.reported(*BENCH).code == 0
    assert_refused(
        attncheck, *BENCH, "--baseline", folder / "report.json", "--report", "report", naming="reads"
    )
    assert_refused(
        attncheck, *BENCH, "--save", folder / "junit.xml", "--report", "report", naming="the report"
    )


@pytest.mark.parametrize(
    "command", [("export", "case.json", "-o"), (*BENCH, "--save")], ids=["export", "save"]
)
def test_an_output_file_replaces_only_one_of_its_kind(attncheck, case, command):
    folder = attncheck.folder
    (folder / "notes").write_text("mine")
    (folder / "soft").symlink_to(case)
    (folder / "hard").hardlink_to(case)
    (folder / "dangling").symlink_to("nowhere")
    for name in ("case.json", "soft", "hard"):
        assert_refused(attncheck, *command, name, naming="reads that file")
    for name in ("notes", "dangling"):
        assert_refused(attncheck, *command, name, naming="did not write")

    (folder / "out").touch()
    (folder / "link").symlink_to("out")
    assert [attncheck(*command, name).code for name in ("link", "out", "/dev/stdout")] == [0, 0, 0]
    assert ((folder / "link").is_symlink(), (folder / "out").stat().st_size > 0) == (True, True)


def test_a_baseline_is_not_replaced_by_the_run_that_reads_it(attncheck):
    assert attncheck(*BENCH, "--save", "times.json").code == 0
    assert_refused(attncheck, *BENCH, "--baseline", "times.json", "--save", "times.json", naming="reads")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("gate", "cpu", "--tolerance", 1, "--report", "report"), 2),
        (("gaet", "cpu", "--report=report"), 2),
        (("gate", "cpuu", "--report", "report"), 2),
        (("replay", "cpu", "missing.json", "--report", "report"), 2),
        (("merge", "missing", "--report", "report"), 2),
        (("score", "no-such-fault", "--report", "report"), 2),
        (("bench", "./missing.so", "--report", "report"), 3),
        (("tune", "./missing.so", "--report", "report"), 3),
    ],
)
def test_an_error_leaves_no_pass_behind(attncheck, arguments, code):
    folder = attncheck.reported(*WRITERS["replay"]).folder
    assert attncheck(*arguments).code == code
    assert sorted(path.name for path in folder.iterdir()) == ["findings", "junit.xml", "summary.md"]
    assert "<error" in (folder / "junit.xml").read_text()
    assert "NOT FINISHED" in (folder / "summary.md").read_text()
    assert attncheck("merge", "report", "--report", "merged").code == 4
    assert attncheck.reported(*WRITERS["replay"]).code == 0


def test_an_error_spares_findings_inputs_and_other_files(attncheck):
    folder = attncheck.reported("replay", "fault:head-dim-cap", "case.json").folder
    assert_refused(attncheck, "gate", "cpuu", "--report", "report", naming="cpuu")
    shutil.rmtree(folder)
    attncheck.reported(*WRITERS["replay"])
    assert_refused(attncheck, "merge", "report", "--fast", "--report", "report", naming="--fast")
    (folder / "index.html").write_text("mine")
    assert attncheck.reported("gate", "cpuu").code == 2
    assert ((folder / "index.html").read_text(), (folder / "report.json").exists()) == ("mine", False)

"""merge gives what one run would have, and says what it lacks."""

import json
import shutil

import pytest

FAULT = "fault:head-dim-cap"


def shards(attncheck, *arguments, count=2, prefix="s"):
    folders = [f"{prefix}{shard}" for shard in range(1, count + 1)]
    for shard, folder in enumerate(folders, 1):
        attncheck(
            *arguments, *attncheck.small, "--jobs", 1, "--shard", f"{shard}/{count}", "--report", folder
        )
    return folders


def passing_shards(attncheck, seed=1, **options):
    return shards(attncheck, "fuzz", "cpu", "--seed", seed, "--cases", 9, **options)


def edit(attncheck, folder, change):
    path = attncheck.folder / folder / "report.json"
    report = json.loads(path.read_text())
    change(report)
    path.write_text(json.dumps(report))


def test_shards_add_up_to_the_whole_run(attncheck):
    arguments = ("fuzz", "cpu", "--seed", 3, "--cases", 40)
    whole = attncheck.reported(*arguments, *attncheck.small).report
    merged = attncheck.reported("merge", *shards(attncheck, *arguments, count=3))
    assert (merged.code, merged.report["partial"]) == (0, False)
    for field in ("cases", "passed", "digest", "error_over_bound", "error_histograms", "paths", "seed"):
        assert merged.report[field] == whole[field], field
    for table in ("features", "sizes", "families"):
        assert merged.report["coverage"][table] == whole["coverage"][table]


def test_one_cause_gives_one_finding_with_its_script(attncheck):
    folders = shards(attncheck, "fuzz", FAULT, "--seed", 1, "--cases", 20)
    for folder in folders:
        (case,) = (attncheck.folder / folder / "findings").glob("*.json")
        case.with_suffix(".py").write_text(folder)
        case.with_suffix(".safetensors").write_text(folder)
    run = attncheck.reported("merge", *folders)
    (finding,) = run.report["findings"]
    assert (run.code, finding["failures"]) == (1, run.report["failed"])
    script = run.folder / finding["script"]
    assert script.read_text() == script.with_suffix(".safetensors").read_text()
    page = (run.folder / "index.html").read_text()
    assert all(f'href="findings/{path.name}"' in page for path in script.parent.iterdir())
    assert all(finding["script"] in (run.folder / name).read_text() for name in ("summary.md", "junit.xml"))
    assert attncheck("replay", FAULT, "report/findings").code == 1

    attncheck.reported("merge", *passing_shards(attncheck))
    assert list((run.folder / "findings").iterdir()) == []
    assert len(list((run.folder / "earlier-findings" / "1").iterdir())) == 3


@pytest.mark.parametrize("finished", [False, True])
def test_a_finding_keeps_whether_its_shrinking_finished(attncheck, finished):
    folders = shards(attncheck, "fuzz", FAULT, "--seed", 1, "--cases", 20, count=1)
    edit(attncheck, folders[0], lambda report: report["findings"][0].update(fully_shrunk=finished))
    assert attncheck.reported("merge", *folders).report["findings"][0]["fully_shrunk"] is finished


def test_two_causes_stay_apart(attncheck):
    folders = shards(attncheck, "fuzz", FAULT, "--seed", 1, "--cases", 20)
    edit(attncheck, folders[0], lambda report: report["findings"][0].update(kind="crash"))
    run = attncheck.reported("merge", *folders)
    assert len(run.report["findings"]) == 2
    assert 'href="#finding-2"' in (run.folder / "index.html").read_text()


def test_a_missing_shard_does_not_pass_until_it_is_added(attncheck):
    first, second, third = passing_shards(attncheck, count=3)
    run = attncheck.reported("merge", first, third)
    assert (run.code, run.report["partial"]) == (3, True)
    assert "missing: shard 2/3" in run.out
    assert attncheck("merge", "report", second, "--report", "all").code == 0


def test_several_seeds(attncheck):
    one, two = passing_shards(attncheck), passing_shards(attncheck, seed=2, prefix="t")
    run = attncheck.reported("merge", *one, *two)
    assert (run.code, len(run.report["merged"])) == (0, 4)
    assert "seeds 1, 2" in run.out
    assert "missing from seed 2: shard 1/2" in attncheck.reported("merge", *one, two[1]).out
    # As when each shard draws its own seed.
    assert attncheck.reported("merge", one[0], two[1]).code == 0


def test_reports_that_do_not_belong_together_are_refused(attncheck):
    first, second = passing_shards(attncheck)
    shutil.copytree(attncheck.folder / first, attncheck.folder / "copy")
    attncheck("fuzz", "cpu", "--seed", 1, "--cases", 1, *attncheck.small, "--report", "whole")
    attncheck("fuzz", FAULT, "--cases", 0, "--report", "fault")
    attncheck("replay", "cpu", attncheck.case(), "--report", "replay")
    for other, cause in [
        ("copy", "both shard 1/2 of seed 1"),
        ("whole", "overlap"),
        ("fault", "another kernel"),
        ("replay", "another command"),
        ("nowhere", "no such folder"),
        (".", "report.json: cannot be read"),
    ]:
        run = attncheck.reported("merge", first, second, other)
        assert (run.code, cause in run.err, run.folder.exists()) == (2, True, False), run.err
    assert "one of the folders" in attncheck("merge", first, second, "--report", first).err


def test_a_shard_that_was_cut_short_or_could_not_start(attncheck):
    first, second = passing_shards(attncheck)
    edit(attncheck, second, lambda report: report.update(partial=True, interrupted=True, exit_code=4))
    run = attncheck.reported("merge", first, second)
    assert (run.code, f"(in {second})" in run.out) == (4, True)

    (attncheck.folder / second / "report.json").unlink()
    run = attncheck.reported("merge", first, second)
    assert (run.code, f"no report.json in {second}" in run.out) == (4, True)

    library = shutil.copy(attncheck.path.parent / "plugins" / "cpu.so", attncheck.folder)
    arguments = ("fuzz", library, "--seed", 1, "--cases", 9, *attncheck.small)
    assert attncheck(*arguments, "--shard", "1/2", "--report", first).code == 0
    (attncheck.folder / "cpu.so").unlink()
    assert attncheck(*arguments, "--shard", "2/2", "--report", second).code == 3
    run = attncheck.reported("merge", first, second)
    assert (run.code, f"{second} judged no case" in run.out) == (3, True)


def test_coverage_and_known_entries_are_judged_over_the_whole(attncheck):
    folders = shards(attncheck, "gate", "cpu", "--cases", 9)

    def set_state(folder, judged, unjudged, failures):
        def change(report):
            report["coverage"]["features"] = {"judged": judged, "unjudged": unjudged}
            report["known"] = [
                {"where": [], "kind": "crash", "reason": "r", "judged": 1, "failures": failures}
            ]
            report["exit_code"] = 3

        edit(attncheck, folder, change)

    set_state(folders[0], {"gqa": 1}, ["mask"], 0)
    set_state(folders[1], {"mask": 1}, ["gqa"], 1)
    run = attncheck.reported("merge", *folders)
    assert (run.code, "no longer fails" in run.out) == (0, False)
    set_state(folders[1], {"gqa": 1}, ["mask"], 0)
    run = attncheck.reported("merge", *folders)
    assert (run.code, "no longer fails" in run.out, "never judged: mask" in run.out) == (3, True, True)


@pytest.fixture
def old(attncheck):
    folder = attncheck.folder / "old"
    folder.mkdir()
    shutil.copy(attncheck.root / "reports/tests/readers/report/first-release.json", folder / "report.json")
    return folder


def test_a_report_of_the_first_release_is_read(attncheck, old):
    run = attncheck.reported("merge", old)
    before = json.loads((old / "report.json").read_text())
    assert run.code == 1
    for field in ("kernel", "seed", "cases", "passed", "failed", "coverage", "paths", "digest"):
        assert run.report[field] == before[field], field
    assert run.report["findings"][0]["diagnosis"] == before["findings"][0]["diagnosis"]
    assert "same cases" in attncheck.reported("merge", old, old).err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda report: report.update(version=2), "version is 2"),
        (lambda report: report.pop("findings"), "findings is missing"),
        (lambda report: report.update(passed=-1), "passed must be a whole number"),
        (lambda report: report.update(cases=10**6), "cases must be passed plus failed"),
        (lambda report: report.update(findings=[]), "exit_code is 1"),
        (lambda report: report["findings"][0]["case"].update(q_len=0), "findings[0].case is not valid"),
        (lambda report: report["findings"][0].update(script="../notes.py"), "script must be like"),
    ],
)
def test_nonsense_in_a_report_is_named(attncheck, old, change, cause):
    edit(attncheck, old, change)
    run = attncheck.reported("merge", "old")
    assert (run.code, "old/report.json" in run.err, cause in run.err) == (2, True, True), run.err


def test_gates_that_were_cut_short_do_not_pass_alone_or_merged(attncheck):
    folders = shards(attncheck, "gate", "cpu", "--cases", 10**9, "--time", "400ms")
    for folder in folders:
        assert json.loads((attncheck.folder / folder / "report.json").read_text())["exit_code"] == 3
    run = attncheck.reported("merge", *folders)
    assert (run.code, "--time ran out" in run.out, "1,000,000,000 planned" in run.out) == (3, True, True)


def as_first_released(report):
    for field in (
        "planned",
        "judged_share",
        "filtered",
        "fingerprints",
        "gaps",
        "unjudged_files",
        "passed_over",
        "unjudged_elements",
        "untested",
    ):
        del report[field]


@pytest.mark.parametrize(
    ("change", "code", "said"),
    [
        (lambda report: None, 0, "PASS"),
        (lambda report: report.update(partial=True, stopped_because="--time ran out"), 3, "--time ran out"),
        (lambda report: report.update(unsupported=900), 3, "most cases were not judged"),
        (lambda report: report["coverage"].update(undeclared=["gqa"]), 3, "differ in the declared features"),
    ],
)
def test_a_pass_in_an_older_report_is_decided_anew(attncheck, change, code, said):
    folders = passing_shards(attncheck)
    for folder in folders:
        edit(attncheck, folder, as_first_released)
    edit(attncheck, folders[1], change)
    run = attncheck.reported("merge", *folders)
    assert (run.code, said in run.out) == (code, True), run.out + run.err


@pytest.mark.parametrize(
    ("change", "what"),
    [({"attncheck": "9.9"}, "version of attncheck"), ({"versions": {"PyTorch": "3"}}, "version of PyTorch")],
)
def test_shards_of_different_versions_do_not_pass(attncheck, change, what):
    folders = passing_shards(attncheck)
    for folder in folders:
        edit(attncheck, folder, lambda report: report.update(versions={"PyTorch": "2"}))
    edit(attncheck, folders[1], lambda report: report.update(change))
    run = attncheck.reported("merge", *folders)
    assert (run.code, f"differ in the {what}" in run.out) == (3, True)
    assert attncheck("merge", "report", "--report", "again").code == 3


def test_shards_of_different_builds_or_case_files_do_not_pass(attncheck):
    library = attncheck.folder / "mine.so"
    shutil.copy(attncheck.path.parent / "plugins" / "cpu.so", library)
    cases = [attncheck.case(f"{n}.json", q_len=n) for n in (1, 2, 3)]
    assert attncheck("replay", "mine.so", *cases, "--shard", "1/2", "--report", "s1").code == 0
    library.write_bytes(library.read_bytes() + b"rebuilt")
    assert attncheck("replay", "mine.so", *cases[::2], "--shard", "2/2", "--report", "s2").code == 0
    run = attncheck.reported("merge", "s1", "s2")
    assert (run.code, "in the kernel file" in run.out, "in the case files" in run.out) == (3, True, True)

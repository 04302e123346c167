"""What a run leaves behind, also when it is cut short."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def workers_of(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(child) for children in tasks for child in children.read_text().split()]


def busy_workers_of(process):
    """Waits past the worker that only reads the declaration."""

    def lasting():
        before = workers_of(process)
        time.sleep(0.2)
        return before == workers_of(process) and before

    return wait_for(lasting)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_finding_is_saved_as_a_case_that_replays(attncheck):
    run = attncheck.reported("fuzz", "fault:head-dim-cap", "--seed", 1, "--cases", 20)
    (finding,) = run.report["findings"]
    assert (run.code, run.report["version"], run.report["seed"]) == (1, 1, 1)
    assert finding["case"]["head_dim"] == 33
    assert "head_dim > 32" in finding["diagnosis"]
    assert json.loads((run.folder / finding["file"]).read_text()) == finding["case"]
    assert attncheck("replay", "fault:head-dim-cap", "report").code == 1
    assert attncheck("replay", "cpu", "report/findings").code == 0


def test_a_new_run_sets_the_last_ones_findings_aside(attncheck):
    attncheck.reported("replay", "fault:head-dim-cap", attncheck.case())
    run = attncheck.reported("replay", "cpu", "case.json")
    assert list((run.folder / "findings").iterdir()) == []
    assert len(list((run.folder / "earlier-findings" / "1").iterdir())) == 1


@pytest.mark.parametrize("report", [(), ("--report", "my 'report' $(touch owned)")])
def test_the_printed_replay_command_runs_whatever_the_names_hold(attncheck, report):
    library = "it's `touch owned`\n\x1b[31m.so"
    shutil.copy(attncheck.path.parent / "misbehaving.so", attncheck.folder / library)
    run = attncheck("replay", f"{library}:error", attncheck.case(kv_len=7), *report)
    assert "\x1b" not in run.out
    (command,) = re.findall(r"^  (.*attncheck replay .*)$", run.out, re.MULTILINE)
    path = f"{attncheck.path.parent}:{os.environ['PATH']}"
    pasted = subprocess.run(["bash", "-c", command], cwd=attncheck.folder, env={"PATH": path}, check=False)
    assert pasted.returncode == 1
    assert not (attncheck.folder / "owned").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_a_partial_report_and_does_not_pass(attncheck, number):
    with attncheck.start("fuzz", "cpu", "--jobs", 1, "--report", "report") as process:
        busy_workers_of(process)
        second = attncheck.reported("fuzz", "cpu")
        process.send_signal(number)
        process.communicate()
    assert process.returncode == 4
    assert second.report["partial"]
    assert "<error" in (second.folder / "junit.xml").read_text()
    assert (second.code, "another run" in second.err) == (2, True)


def test_a_killed_run_keeps_its_findings_and_leaves_no_worker(attncheck):
    kernel = attncheck.misbehaving("segfault")
    with attncheck.start("fuzz", kernel, "--report", "report", *attncheck.small) as process:
        wait_for((attncheck.folder / "report" / "report.json").exists)
        process.kill()
    assert json.loads((attncheck.folder / "report" / "report.json").read_text())["partial"]
    assert attncheck("replay", kernel, "report/findings").code == 1

    with attncheck.start("replay", attncheck.misbehaving("hang"), attncheck.case(kv_len=7)) as process:
        workers = busy_workers_of(process)
        process.kill()
    wait_for(lambda: not any(map(is_running, workers)))


def test_a_worker_killed_from_outside_is_not_blamed_on_the_kernel(attncheck):
    with attncheck.start(
        "fuzz", "cpu", "--seed", 1, "--time", "2s", "--jobs", 1, *attncheck.small
    ) as process:
        for worker in busy_workers_of(process):
            os.kill(worker, signal.SIGKILL)
        out, _ = process.communicate()
    assert process.returncode == 0, out


def test_a_run_killed_before_any_finding_leaves_nothing_green(attncheck):
    earlier = attncheck.reported("replay", "cpu", attncheck.case())
    with attncheck.start("fuzz", "cpu", "--jobs", 1, "--report", "report") as process:
        wait_for(lambda: workers_of(process))
        process.kill()
    assert sorted(path.name for path in earlier.folder.iterdir()) == ["findings", "junit.xml", "summary.md"]
    assert "<error" in (earlier.folder / "junit.xml").read_text()
    assert attncheck.reported("replay", "cpu", "case.json").code == 0


# A limit on the size of files stands in for a full disk.
NO_ROOM = (100, 100)


def test_a_full_disk_is_said_before_the_run_and_the_last_report_stays(attncheck):
    earlier = attncheck.reported("replay", "fault:head-dim-cap", attncheck.case())
    before = sorted(earlier.folder.rglob("*"))
    done = subprocess.run(
        [attncheck.path, "gate", "cpu", "--report", earlier.folder],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, NO_ROOM),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "cannot be written to" in done.stderr, done.stdout) == (2, True, "")
    assert sorted(earlier.folder.rglob("*")) == before


@pytest.mark.parametrize(("kernel", "code"), [("cpu", 4), ("fault:head-dim-cap", 1)])
def test_a_disk_that_fills_during_the_run(attncheck, kernel, code):
    folder = attncheck.folder / "report"
    hold = attncheck.case(q_len=300, kv_len=300, calls=20)
    with attncheck.start("replay", kernel, hold, "--report", "report") as process:
        wait_for((folder / "junit.xml").exists)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, NO_ROOM)
        out, _ = process.communicate()
    assert (process.returncode, "the report could not be written" in out) == (code, True)
    assert ("| attncheck replay" in out) == (code == 1)
    assert "<error" in (folder / "junit.xml").read_text()
    assert not list(folder.rglob("*.part"))


def test_a_log_on_a_full_disk_leaves_the_report_and_the_exit_code(attncheck):
    arguments = ("replay", "fault:head-dim-cap", attncheck.case(), "--no-shrink", "--report", "report")
    with open("/dev/full", "w") as full:
        code = subprocess.call([attncheck.path, *arguments], cwd=attncheck.folder, stdout=full, stderr=full)
    report = json.loads((attncheck.folder / "report" / "report.json").read_text())
    assert (code, report["partial"], len(report["findings"])) == (1, False, 1)


def test_a_crash_that_only_follows_an_error_counts_as_that_error(attncheck):
    cases = [attncheck.case(kv_len=7)] * 3
    run = attncheck.reported(
        "replay", attncheck.misbehaving("error-then-segfault"), *cases, "--jobs", 1, "--no-shrink"
    )
    assert [finding["kind"] for finding in run.report["findings"]] == ["error"] * 3

"""Memory that runs out, and several GPUs."""

import resource
import subprocess

import pytest

MEGABYTE = 10**6
SKIPPED = "skipped for lack of memory"


def within(attncheck, megabytes, *arguments):
    """Runs the command with so much address space for each process."""
    limit = (megabytes * MEGABYTE,) * 2
    return subprocess.run(
        [attncheck.path, *map(str, arguments)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, limit),
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_kernel_that_leaks_gets_a_new_worker_before_memory_runs_out(attncheck):
    # Its 24 calls leak 1.6 GB, and it aborts when it gets no more.
    kernel, cases = attncheck.misbehaving("leak"), [attncheck.case(kv_len=7)] * 24
    run = within(attncheck, 900, "replay", kernel, *cases, "--jobs", 1, "--no-shrink")
    assert (run.returncode, "24 passed" in run.stdout) == (0, True), run.stdout


def test_wherever_memory_runs_out_the_kernel_is_not_blamed(attncheck):
    case = attncheck.case(q_len=8, kv_len=3000, heads=4, head_dim=128, backward=True)
    codes = {
        megabytes: within(attncheck, megabytes, "replay", "cpu", case, "--jobs", 4, "--no-shrink").returncode
        for megabytes in (*range(40, 300, 20), 4000)
    }
    assert {0, 3} <= set(codes.values()) <= {0, 3, 4}, codes


def test_a_failed_allocation_is_the_kernels_only_if_there_is_memory_to_spare(attncheck):
    arguments = ("replay", attncheck.misbehaving("no-memory"), attncheck.case(kv_len=7), "--jobs", 1)
    assert within(attncheck, 4000, *arguments, "--no-shrink").returncode == 1
    starved = within(attncheck, 250, *arguments)
    assert (starved.returncode, SKIPPED in starved.stdout) == (3, True), starved.stdout


def test_a_case_too_large_for_the_machine_is_skipped_on_its_estimate(attncheck):
    giant = attncheck.case("giant.json", q_len=131072, heads=128, head_dim=128, backward=True)
    run = within(attncheck, 4000, "replay", "cpu", giant, attncheck.case())
    assert (run.returncode, "1 passed" in run.stdout, SKIPPED in run.stdout) == (0, True, True)
    # Only the estimate, which comes before any allocation, gives a size.
    assert "it needs about" in run.stdout

    run = within(attncheck, 4000, "export", giant, "-o", attncheck.folder / "out")
    assert (run.returncode, "it needs about" in run.stderr) == (3, True)
    assert not list(attncheck.folder.glob("out*"))


@pytest.fixture
def on_mock_gpus(attncheck, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(attncheck.path.parent / "mock_driver"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    options = ("--seed", 1, "--cases", 60, "--jobs", 3, "--where", "mesh=1", *attncheck.small)
    return lambda: attncheck.reported("fuzz", attncheck.misbehaving("on-mock-gpu"), *options)


@pytest.mark.parametrize(
    ("allowed", "given"), [(None, {"0,1,2", "1,2,0", "2,0,1"}), ("2,0", {"2,0", "0,2"}), ("1", {"1"})]
)
def test_workers_spread_over_the_gpus_that_are_allowed(on_mock_gpus, monkeypatch, allowed, given):
    if allowed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    run = on_mock_gpus()
    assert (run.code, run.report["device"], set(run.report["paths"])) == (0, "Mock GPU", given), run.out


@pytest.mark.usefixtures("on_mock_gpus")
def test_a_long_run_does_not_keep_the_buffers_of_its_largest_case(attncheck, monkeypatch):
    log = attncheck.folder / "bytes-in-use"
    monkeypatch.setenv("MOCK_GPU_LOG", str(log))
    large = attncheck.case("large.json", q_len=1, kv_len=80000, head_dim=128, values="aligned")
    attncheck.case("tiny.json", q_len=1, kv_len=2, head_dim=1)
    cases = [large, *["tiny.json"] * 4200]
    run = attncheck.reported("replay", attncheck.misbehaving("on-mock-gpu"), *cases, "--jobs", 1)
    assert (run.code, run.report["passed"]) == (0, len(cases)), run.out
    in_use = list(map(int, log.read_text().split()))
    assert in_use[-1] < max(in_use) / 2


def test_a_full_gpu_is_not_blamed_on_the_kernel(on_mock_gpus, monkeypatch):
    monkeypatch.setenv("MOCK_GPU_BYTES", "1000")
    run = on_mock_gpus()
    assert (run.code, run.report["unsupported"], SKIPPED in run.out) == (3, 60, True)

"""Memory and descriptors that run out, and GPUs of several kinds."""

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
    codes = set()
    for megabytes in (*range(40, 300, 20), 4000):
        run = within(attncheck, megabytes, "replay", "cpu", case, "--jobs", 4, "--no-shrink")
        assert run.returncode in {0, 3, 4}, f"with {megabytes} MB:\n{run.stdout}{run.stderr}"
        codes.add(run.returncode)
    assert {0, 3} <= codes


def test_a_failed_allocation_is_the_kernels_only_if_there_is_memory_to_spare(attncheck):
    arguments = ("replay", attncheck.misbehaving("no-memory"), attncheck.case(kv_len=7), "--jobs", 1)
    assert within(attncheck, 4000, *arguments, "--no-shrink").returncode == 1
    starved = within(attncheck, 250, *arguments)
    assert (starved.returncode, SKIPPED in starved.stdout) == (3, True), starved.stdout


def test_a_case_too_large_for_the_machine_is_skipped_on_its_estimate(attncheck):
    giant = attncheck.case("giant.json", q_len=131072, heads=128, head_dim=128, backward=True)
    run = within(attncheck, 4000, "replay", "cpu", giant, attncheck.case())
    assert (run.returncode, "1 passed" in run.stdout, SKIPPED in run.stdout) == (3, True, True)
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
    return lambda name="on-mock-gpu", *more: attncheck.reported(
        "fuzz", attncheck.misbehaving(name), *options, *more
    )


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


def test_an_absurd_workspace_is_a_finding_and_a_large_one_on_a_small_machine_is_not(attncheck):
    def asking(name):
        return within(attncheck, 4000, "replay", attncheck.misbehaving(name), attncheck.case(), "--no-shrink")

    absurd, large = asking("absurd-workspace"), asking("large-workspace")
    assert (absurd.returncode, "far more than this case could need" in absurd.stdout) == (1, True)
    assert (large.returncode, SKIPPED in large.stdout) == (3, True)


@pytest.mark.parametrize(("soft", "hard", "code"), [(64, 64, 3), (64, 512, 0)])
def test_a_low_limit_on_open_files_is_raised_or_named(attncheck, soft, hard, code):
    run = subprocess.run(
        [attncheck.path, "replay", "cpu", attncheck.case()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (run.returncode, "ulimit -n" in run.stderr) == (code, code == 3), run.stderr


@pytest.mark.parametrize("visible", ["0", "0,1,2"])
def test_workers_and_shrinking_take_turns_on_exclusive_gpus(attncheck, on_mock_gpus, monkeypatch, visible):
    monkeypatch.setenv("MOCK_GPU_LOCKS", str(attncheck.folder))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    run = on_mock_gpus("mock-gpu-segfault", "--jobs", 6)
    (finding,) = run.report["findings"]
    tried = run.report["cases"] + run.report["inconclusive"]
    assert (run.code, run.report["partial"], tried) == (1, False, 60), run.out
    assert (finding["confirmed"], finding["case"]["q_len"], finding["case"]["head_dim"]) == (True, 1, 1)


def test_a_gpu_without_the_virtual_memory_calls_gets_guard_bands_for_fences(
    attncheck, on_mock_gpus, monkeypatch
):
    monkeypatch.setenv("MOCK_GPU_VIRTUAL", "1")
    assert on_mock_gpus("on-mock-gpu", "--where", "q_view=fenced,far").code == 0
    case = attncheck.case(q_len=4, head_dim=64, out_view="fenced")
    run = attncheck("replay", attncheck.misbehaving("mock-gpu-overrun"), case, "--no-shrink")
    assert (run.code, "wrote past the end of out" in run.out) == (1, True), run.out


def test_a_launch_on_stream_0_is_named(on_mock_gpus):
    (finding,) = on_mock_gpus("mock-gpu-stream-0", "--fail-fast").report["findings"]
    assert "CUDA's default stream" in finding["diagnosis"]

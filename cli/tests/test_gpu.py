"""The CUDA kernels. Without a GPU these are skipped."""

import shutil
import subprocess

import pytest

pytestmark = pytest.mark.usefixtures("gpu")

CUDA_FAULTS = [
    "head-dim-cap",
    "missing-barrier",
    "read-past-end",
    "offset-32-bit",
    "grid-limit",
    "wrong-stream",
]


def needs_hopper(attncheck):
    run = attncheck("fuzz", "cuda-hopper", "--cases", 0)
    if "refuses this machine" in run.err:
        pytest.skip(run.err.strip())


def test_the_gate_passes_with_many_cases_on_the_hopper_path(attncheck):
    needs_hopper(attncheck)
    run = attncheck.reported("gate", "cuda")
    assert run.code == 0, run.out
    assert run.report["passed"] >= 5000
    assert run.report["paths"]["cuda-hopper"]["forward"] >= 2000
    assert run.report["paths"]["cuda-hopper"]["forward_on_mesh"] >= 500


@pytest.mark.parametrize("kernel", ["cuda-portable", "cuda-hopper", "variant:cuda-simple"])
def test_each_kernel_passes_alone(attncheck, kernel):
    if kernel == "cuda-hopper":
        needs_hopper(attncheck)
    run = attncheck("gate", kernel, "--cases", 3000)
    assert run.code == 0, run.out


@pytest.mark.parametrize("folder", ["examples/ltx2", "fuzz/regressions"])
def test_saved_cases_pass(attncheck, folder):
    run = attncheck.reported("replay", "cuda", attncheck.root / folder)
    assert (run.code, run.report["passed"]) == (0, len(list((attncheck.root / folder).glob("*.json")))), (
        run.out
    )


@pytest.mark.parametrize("fault", CUDA_FAULTS)
def test_the_gate_catches(attncheck, fault):
    assert attncheck("gate", f"fault:cuda-{fault}", "--fail-fast", "--no-shrink").code == 1


def test_the_capped_launch_fails_its_regressions_and_shrinks_to_33(attncheck):
    cases = sorted((attncheck.root / "fuzz" / "regressions").glob("head-dim-cap*"))
    report = attncheck.reported("replay", "fault:cuda-head-dim-cap", *cases).report
    assert [finding["case"]["head_dim"] for finding in report["findings"]] == [33] * len(cases)


def memcheck(attncheck, kernel, cases):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    tool = ["compute-sanitizer", "--tool", "memcheck", "--target-processes", "all"]
    run = [
        attncheck.path,
        "fuzz",
        kernel,
        "--seed",
        "1",
        "--cases",
        str(cases),
        "--jobs",
        "8",
        "--timeout",
        "5m",
    ]
    options = ["--exact-allocations", "--fail-fast", "--no-shrink"]
    return subprocess.run([*tool, *run, *options], capture_output=True, text=True, timeout=1200, check=False)


def test_memcheck_is_clean(attncheck):
    done = memcheck(attncheck, "cuda", 400)
    assert done.returncode == 0, done.stdout
    assert "ERROR SUMMARY: 0 errors" in done.stdout


def test_memcheck_flags_a_planted_over_read(attncheck):
    assert "Invalid __global__ read" in memcheck(attncheck, "fault:cuda-read-past-end", 50).stdout

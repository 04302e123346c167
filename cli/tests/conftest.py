import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@dataclass
class Run:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())


class Command:
    """The attncheck executable, run in a scratch folder."""

    root = ROOT
    path = Path(os.environ.get("ATTNCHECK", ROOT / "build" / "attncheck")).resolve()
    # Small cases, for tests of what surrounds the judging.
    small = (
        "--where",
        "q_len=1..9",
        "--where",
        "kv_len=6..9",
        "--where",
        "heads=1..4",
        "--where",
        "batch=1,2",
    )

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *arguments, stdin=None):
        done = subprocess.run(
            [self.path, *map(str, arguments)],
            cwd=self.folder,
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=1200,
            check=False,
        )
        return Run(done.returncode, done.stdout, done.stderr, self.folder / "report")

    def reported(self, *arguments):
        return self(*arguments, "--report", "report")

    def start(self, *arguments):
        return subprocess.Popen(
            [self.path, *map(str, arguments)], cwd=self.folder, stdout=subprocess.PIPE, text=True
        )

    def misbehaving(self, name):
        return f"{self.path.parent / 'misbehaving.so'}:{name}"

    def case(self, name="case.json", **fields):
        path = self.folder / name
        path.write_text(json.dumps(fields))
        return path


def names_in(listing, prefix):
    lines = Command(ROOT)("list", listing).out.splitlines()
    names = [line.split()[0] for line in lines if line.startswith(prefix)]
    return [name for name in names if not name.startswith(prefix + "cuda-")]


def pytest_generate_tests(metafunc):
    if "cpu_fault" in metafunc.fixturenames:
        metafunc.parametrize("cpu_fault", names_in("faults", "fault:"))
    if "cpu_variant" in metafunc.fixturenames:
        metafunc.parametrize("cpu_variant", names_in("kernels", "variant:"))


@pytest.fixture
def attncheck(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="session")
def why_no_gpu():
    """None where the CUDA kernels can run."""
    run = Command(ROOT)("fuzz", "cuda", "--cases", 0)
    return run.err.strip() if "no GPU" in run.err or "no usable GPU" in run.err else None


@pytest.fixture
def gpu(why_no_gpu):
    if why_no_gpu:
        pytest.skip(why_no_gpu)

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
ROOT = TESTS.parents[1]
EXECUTABLE = Path(os.environ.get("ATTNCHECK", ROOT / "build" / "attncheck")).resolve()
PACKAGES = EXECUTABLE.parent / "python"
sys.path.insert(0, str(PACKAGES))

PRELUDE = """\
import functools, os, sys, time
import attncheck, numpy as np
from plain_numpy import attend, gradients, rotate
declare = functools.partial(attncheck.attention, "numpy")
"""
SMALL = {"batch": "1..3", "heads": "1..4", "q_len": "1..24", "head_dim": "1..16"}


@dataclass
class Run:
    code: int
    text: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def finding(self):
        assert self.code == 1, self.text
        assert len(self.report["findings"]) == 1, self.text
        return self.report["findings"][0]

    def passed(self):
        assert self.code == 0, self.text
        return self.report


class Workbench:
    """A scratch folder in which kernels are written and judged."""

    root = ROOT
    executable = EXECUTABLE

    def __init__(self, folder):
        self.folder = folder
        self.environment = {**os.environ, "ATTNCHECK_PYTHON": sys.executable, "PYTHONPATH": str(TESTS)}

    def write(self, source, name="kernel.py", prelude=PRELUDE):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(source))
        return path

    def execute(self, *command, **environment):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env={**self.environment, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=1500,
            check=False,
        )
        return Run(done.returncode, done.stdout, self.folder / "report")

    def python(self, *arguments):
        """Runs Python as a user who has installed the package."""
        return self.execute(sys.executable, *arguments, PYTHONPATH=f"{PACKAGES}{os.pathsep}{TESTS}")

    def command(self, *arguments):
        return self.execute(self.executable, *arguments, "--jobs", 1, "--report", "report")

    def fuzz(self, kernel, *options, cases=60, **where):
        """On small cases. A condition of None lifts one of those limits."""
        limits = {**SMALL, **where}.items()
        conditions = [f"--where={field}={values}" for field, values in limits if values is not None]
        return self.command("fuzz", kernel, "--seed", 1, "--cases", cases, *conditions, *options)

    def judge(self, source, *options, **settings):
        return self.fuzz(self.write(source), *options, **settings)

    def catch(self, source, **settings):
        """The first failure, as it was seen."""
        return self.judge(source, "--fail-fast", "--no-shrink", **{"cases": 400, **settings}).finding

    def explain(self, source, **settings):
        return self.judge(source, "--fail-fast", **{"cases": 400, **settings}).finding

    def replay(self, kernel, *options, **fields):
        (self.folder / "case.json").write_text(json.dumps(fields))
        return self.command("replay", kernel, "case.json", *options)

    def run_script_of(self, finding):
        """Where attncheck cannot be imported."""
        self.write("raise ImportError('a script must not need attncheck')", "barred/attncheck.py", "")
        path = f"{self.folder / 'barred'}{os.pathsep}{TESTS}"
        return self.execute(sys.executable, self.folder / "report" / finding["script"], PYTHONPATH=path)


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


@pytest.fixture(scope="session")
def has_gpu():
    run = subprocess.run([EXECUTABLE, "fuzz", "cuda", "--cases", "0"], capture_output=True, text=True)
    return run.returncode != 2 and "no GPU" not in run.stderr and "no usable GPU" not in run.stderr

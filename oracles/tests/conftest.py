import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from oracles.exports import Export, load


class Command:
    """The attncheck command, as the oracles' tests use it."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path = path
        self._scratch = scratch

    def _run(self, *arguments: object) -> str:
        run = subprocess.run([self.path, *map(str, arguments)], capture_output=True, text=True, timeout=300)
        assert run.returncode == 0, run.stderr
        return run.stdout

    def export(self, **case: object) -> Export:
        source, target = self._scratch / "case.json", self._scratch / "case.safetensors"
        source.write_text(json.dumps({"version": 1, **case}))
        self._run("export", source, "-o", target)
        return load(target)

    def generated(self, count: int, seed: int, **where: str) -> Iterator[Export]:
        conditions = [word for field, values in where.items() for word in ("--where", f"{field}={values}")]
        lines = self._run("generate", "cpu", "--cases", count, "--seed", seed, *conditions).splitlines()
        assert len(lines) == count
        return (self.export(**json.loads(line)) for line in lines)


@pytest.fixture(scope="session")
def attncheck(tmp_path_factory: pytest.TempPathFactory) -> Command:
    path = Path(os.environ.get("ATTNCHECK", Path(__file__).parents[2] / "build" / "attncheck")).resolve()
    assert path.is_file(), f"{path} is missing: run make, or set ATTNCHECK"
    return Command(path, tmp_path_factory.mktemp("exports"))

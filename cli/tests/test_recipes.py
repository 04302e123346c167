"""The workflows in examples/ci are valid, and their commands work."""

import os
import shutil
import subprocess

import pytest
import yaml


def run_step(attncheck, workflow, job, name, **environment):
    steps = yaml.safe_load((attncheck.root / "examples" / "ci" / workflow).read_text())["jobs"][job]["steps"]
    (command,) = [step["run"] for step in steps if step.get("name") == name]
    environment["PATH"] = f"{attncheck.path.parent}:{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-euc", command], cwd=attncheck.folder, env=environment, check=False
    ).returncode


def test_actionlint_accepts_the_workflows(attncheck):
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not installed")
    workflows = sorted((attncheck.root / "examples" / "ci").glob("*.yml"))
    assert len(workflows) == 2
    subprocess.run(["actionlint", *workflows], check=True)


def test_the_gate_workflow_judges_a_team_s_own_cases(attncheck):
    (attncheck.folder / "our cases").mkdir()
    attncheck.case("our cases/seven.json", kv_len=7)
    # The whole gate takes too long for a test, so a shell function shortens it.
    shorter = {"BASH_FUNC_attncheck%%": '() { command attncheck "$@" --cases 0 --where kv_len=7; }'}
    settings = {"KERNEL": attncheck.misbehaving("error"), "REGRESSIONS": "our cases", **shorter}
    assert run_step(attncheck, "gate.yml", "gate", "Gate", **settings) == 1
    assert run_step(attncheck, "gate.yml", "gate", "Show the summary", GITHUB_STEP_SUMMARY="shown") == 0
    assert "our cases/seven.json" in (attncheck.folder / "shown").read_text()


def test_the_nightly_workflow_passes_only_with_all_its_shards(attncheck):
    shorter = {"BASH_FUNC_attncheck%%": '() { command attncheck "$@" --cases 6 --where kv_len=7; }'}
    settings = {"KERNEL": "cpu", "SEED": "12345678901", "SHARDS": "2", "BUDGET": "30m", **shorter}
    for shard, merged in (("1", 3), ("2", 0)):
        assert run_step(attncheck, "nightly-fuzz.yml", "fuzz", "Fuzz", SHARD=shard, **settings) == 0
        assert run_step(attncheck, "nightly-fuzz.yml", "merge", "Merge") == merged

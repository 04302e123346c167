"""The pytest plug-in: a report folder for each test, and command-line options for the seed and the budget.

pytest loads it wherever attncheck is installed, so it lies outside the package and imports none of it.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import pytest

_LONGEST_NAME = 120

# The innermost is last: a test may itself call pytest.main().
_runs: list[_Run] = []


def _folder_name(test_id: str) -> str:
    """The digest keeps apart tests whose ids differ only in what a file name cannot hold."""
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", test_id.split("::", 1)[-1])[:_LONGEST_NAME].strip("-.")
    return f"{readable}-{hashlib.sha256(test_id.encode(errors='backslashreplace')).hexdigest()[:8]}"


class _Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.test: pytest.Item | None = None
        self.reports = 0  # of that test

    def next_report(self, test: pytest.Item, folder: str) -> Path:
        self.reports += 1
        name = _folder_name(test.nodeid) + (f"-{self.reports}" if self.reports > 1 else "")
        report = self.config.invocation_params.dir / os.path.expanduser(folder) / name
        test.user_properties.append(("attncheck_report", str(report)))
        return report

    def options_for(self, command: str, given: Mapping[str, Any], cores: int) -> dict[str, Any]:
        asked, options = self.config.option, dict(given)
        if command != "replay" and asked.attncheck_seed is not None:
            options["seed"] = asked.attncheck_seed
        # A gate that is cut short does not pass, so it takes no time limit.
        if command == "gate" and asked.attncheck_cases is not None:
            options["cases"] = asked.attncheck_cases
        if command == "fuzz" and (asked.attncheck_cases, asked.attncheck_time) != (None, None):
            options.update(cases=asked.attncheck_cases, time=asked.attncheck_time)
        if asked.attncheck_report and self.test and not options.get("report"):
            options["report"] = self.next_report(self.test, asked.attncheck_report)
        # With every core for each of xdist's processes, right kernels would run into the time-out.
        if options.get("jobs") is None and (xdist := getattr(self.config, "workerinput", None)):
            options["jobs"] = max(1, cores // xdist["workercount"])
        return options


def options_for(command: str, given: Mapping[str, Any], cores: int) -> Mapping[str, Any]:
    """What `attncheck.gate`, `fuzz` or `replay` runs with, when a test has given it these options."""
    return _runs[-1].options_for(command, given, cores) if _runs else given


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("attncheck", "attncheck.gate, fuzz and replay").addoption
    add("--attncheck-report", metavar="DIR", help="keep each test's report in a folder of its own under DIR")
    add("--attncheck-seed", metavar="N", type=int, help="the seed of every gate and fuzz")
    add("--attncheck-cases", metavar="N", type=int, help="how many cases every gate and fuzz generates")
    add("--attncheck-time", metavar="TIME", help="how long every fuzz runs: 90s, 10m")


def pytest_configure(config: pytest.Config) -> None:
    _runs.append(_Run(config))


def pytest_unconfigure(config: pytest.Config) -> None:
    _runs[:] = [run for run in _runs if run.config is not config]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    run = _runs[-1]
    run.test, run.reports = item, 0
    yield
    run.test = None

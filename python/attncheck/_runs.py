"""`gate`, `fuzz` and `replay`, for pytest and notebooks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attncheck import _core, _loading
from attncheck._arguments import as_list, conditions
from attncheck._executable import environment, executable
from attncheck._kernel import Kernel
from attncheck._spelling import unknown
from attncheck._tether import tethered

Report = dict[str, Any]
PathLike = str | os.PathLike[str]

_OPTIONS = (
    "seed",
    "cases",
    "time",
    "jobs",
    "shard",
    "timeout",
    "known",
    "report",
    "where",
    "model",
    "regressions",
    "declare",
)
_FLAGS = ("fail_fast", "no_shrink", "exact_allocations", "strict", "copy_source")
_EXIT_USAGE, _EXIT_ABORTED = 2, 4


def gate(kernel: Kernel | str, **options: Any) -> Report:
    """Judges the regression cases, then a fixed set of generated ones, and returns the report.

    The options are the command's: `cases=500`, `known="known.json"`, `where={"head_dim": [64, 128]}`.
    Raises AssertionError if there is a finding, or if too little was judged.
    """
    __tracebackhide__ = True
    return _run("gate", kernel, (), options)


def fuzz(kernel: Kernel | str, **options: Any) -> Report:
    """Like `gate`, with fresh cases until `time` or `cases` is spent."""
    __tracebackhide__ = True
    return _run("fuzz", kernel, (), options)


def replay(kernel: Kernel | str, *paths: PathLike, **options: Any) -> Report:
    """Like `gate`, with the cases in these files or folders."""
    __tracebackhide__ = True
    return _run("replay", kernel, [os.path.abspath(path) for path in paths], options)


def _arguments(options: Mapping[str, Any]) -> Iterable[str]:
    for name, value in options.items():
        if name not in _OPTIONS and name not in _FLAGS:
            raise TypeError(unknown("option", name, _OPTIONS + _FLAGS))
        if name == "where":
            value = conditions(value)
        if name in _FLAGS:
            yield from ["--" + name.replace("_", "-")] if value else []
        elif value is not None:
            yield from (f"--{name}={item}" for item in as_list(value))


def _address(kernel: Kernel | str, folder: Path) -> tuple[str, str]:
    """The kernel's name for the command, and a line on how it differs from a fresh import."""
    if isinstance(kernel, str | os.PathLike):
        return os.fspath(kernel), ""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{kernel!r} has no decorator: put @attncheck.attention(...) or .rope(...) above it")
    # Not at the top: a worker needs none of it.
    from attncheck._setup.handover import send

    address, changed = send(kernel, folder)
    return address, f"As set in this process: {', '.join(changed)}\n" if changed else ""


def _run(command: str, kernel: Kernel | str, paths: Sequence[str], options: Mapping[str, Any]) -> Report:
    __tracebackhide__ = True
    if _loading.importing:
        return {}
    if plug_in := sys.modules.get("pytest_attncheck"):
        options = plug_in.options_for(command, options, _core.usable_cores())
    folder = Path(tempfile.mkdtemp(prefix="attncheck-"))
    report = Path(options.get("report") or folder / "report")
    has_findings = False
    try:
        flags = list(_arguments({**options, "report": report}))
        address, note = _address(kernel, folder)
        done = subprocess.run(
            # As after Ctrl-C, the run leaves a report that says it is partial.
            tethered(executable(), command, address, *paths, *flags, ending=signal.SIGTERM),
            env=environment(with_search_path=True),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            check=False,
        )
        if done.returncode == 0:
            print(note + done.stdout, end="")
            result: Report = json.loads((report / "report.json").read_text())
            return result
        has_findings = done.returncode == 1
        message = "".join(done.stderr.partition("attncheck: ")[1:])
        kind = {_EXIT_USAGE: ValueError, _EXIT_ABORTED: RuntimeError}.get(done.returncode, AssertionError)
        raise kind(f"attncheck {command}\n{note}{done.stdout}{message}".rstrip())
    finally:
        # A finding's replay command needs these files.
        if not has_findings:
            shutil.rmtree(folder, ignore_errors=True)

"""`gate`, `fuzz` and `replay`, for pytest and notebooks."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attncheck import _loading
from attncheck._arguments import as_list
from attncheck._executable import environment, executable
from attncheck._kernel import Kernel
from attncheck._spelling import unknown

Report = dict[str, Any]
PathLike = str | os.PathLike[str]

_OPTIONS = ("seed", "cases", "time", "jobs", "shard", "timeout", "known", "report", "where", "regressions")
_FLAGS = ("fail_fast", "no_shrink", "exact_allocations")
_EXIT_USAGE, _EXIT_ABORTED = 2, 4
# Workers share the leading import of the framework.
_UNPICKLER = """\
import {framework}
import pathlib, pickle
{name} = pickle.loads(pathlib.Path(__file__).with_suffix(".pickle").read_bytes())
"""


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


def _value_text(value: object) -> str:
    if isinstance(value, range) and value.step == 1:
        return f"{value.start}..{value.stop - 1}"
    return ",".join(map(str, as_list(value)))


def _arguments(options: Mapping[str, Any]) -> Iterable[str]:
    for name, value in options.items():
        if name not in _OPTIONS and name not in _FLAGS:
            raise TypeError(unknown("option", name, _OPTIONS + _FLAGS))
        if name == "where" and isinstance(value, Mapping):
            value = [f"{field}={_value_text(values)}" for field, values in value.items()]
        if name in _FLAGS:
            yield from ["--" + name.replace("_", "-")] if value else []
        elif value is not None:
            yield from (f"--{name}={item}" for item in as_list(value))


def _file_address(kernel: Kernel) -> str | None:
    module = sys.modules.get(kernel.__module__)
    path = getattr(module, "__file__", None) or ""
    found = path.endswith(".py") and getattr(module, kernel.name, None) is kernel
    return f"{os.path.abspath(path)}:{kernel.name}" if found else None


def _address(kernel: Kernel | str, folder: Path) -> str:
    """Workers are fresh processes, so they import the kernel's file or else get it pickled."""
    import cloudpickle

    if isinstance(kernel, str | os.PathLike):
        return os.fspath(kernel)
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{kernel!r} has no decorator: put @attncheck.attention(...) or .rope(...) above it")
    in_file = _file_address(kernel)
    # Importing a script would run all of it again.
    if in_file and kernel.__module__ != "__main__":
        return in_file
    try:
        pickled = cloudpickle.dumps(kernel)
    except Exception as error:
        if in_file:
            return in_file
        raise TypeError(
            f"{kernel.name} cannot be pickled ({error}): define it at the top of a file"
        ) from None
    name = re.sub(r"\W", "_", kernel.name)
    (folder / "kernel.pickle").write_bytes(pickled)
    (folder / "kernel.py").write_text(_UNPICKLER.format(name=name, framework=kernel.declaration.framework))
    return f"{folder / 'kernel.py'}:{name}"


def _run(command: str, kernel: Kernel | str, paths: Sequence[str], options: Mapping[str, Any]) -> Report:
    __tracebackhide__ = True
    if _loading.importing:
        return {}
    folder = Path(tempfile.mkdtemp(prefix="attncheck-"))
    report = Path(options.get("report") or folder / "report")
    has_findings = False
    try:
        arguments = [command, _address(kernel, folder), *paths, *_arguments({**options, "report": report})]
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        done = subprocess.run(
            [executable(), *arguments],
            env={**environment(), "PYTHONPATH": search_path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            check=False,
        )
        if done.returncode == 0:
            print(done.stdout, end="")
            result: Report = json.loads((report / "report.json").read_text())
            return result
        has_findings = done.returncode == 1
        message = "".join(done.stderr.partition("attncheck: ")[1:])
        kind = {_EXIT_USAGE: ValueError, _EXIT_ABORTED: RuntimeError}.get(done.returncode, AssertionError)
        raise kind(f"attncheck {command}\n{done.stdout}{message}".rstrip())
    finally:
        # A finding's replay command needs these files.
        if not has_findings:
            shutil.rmtree(folder, ignore_errors=True)

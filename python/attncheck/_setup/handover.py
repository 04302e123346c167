"""Takes a kernel from the caller of `gate` to the workers, through a private folder."""

import contextlib
import os
import pickle
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attncheck import _loading, _worker
from attncheck._executable import environment
from attncheck._kernel import Kernel
from attncheck._problems import Problem, Reported
from attncheck._setup import pickling, switches
from attncheck._setup.comparison import CannotCarry, Comparison
from attncheck._setup.snapshot import Snapshot, Walk
from attncheck._tether import tethered

_LOAD_SECONDS = 300
_PARCEL, _DIFFERENCES = "kernel.pickle", "differences.pickle"
# Workers share the leading import of the framework.
_RECEIVER = """\
import {framework}
{extensions}\
import sys
sys.path += {search_path!r}
from attncheck._setup.handover import receive
{name} = receive(__file__)
"""


@dataclass
class _Parcel:
    source: tuple[str, str, str] | bytes  # a file, its module's name and the kernel's; or the pickled kernel
    snapshot: Snapshot
    switches: dict[str, bytes]

    def load(self) -> Any:
        if isinstance(self.source, bytes):
            return pickle.loads(self.source)
        path, module, name = self.source
        kernel = _loading.load_kernel(path, name)
        sys.modules.setdefault(module, sys.modules[_loading.import_name(Path(path))[1]])
        return kernel

    def compare(self, kernel: Kernel, *, changes: bool) -> dict[str, int | None]:
        differences = Comparison(self.snapshot, kernel, changes=changes).differences
        for framework, pickled in self.switches.items():
            if framework not in {kernel.declaration.framework, *sys.modules, *self.snapshot.names_used}:
                continue
            wanted = pickle.loads(pickled)
            for switch, value in switches.of(framework):
                if wanted.get(switch.name, value) == value:
                    continue
                differences[switch.name] = None
                if changes and switch.set is None:
                    raise CannotCarry(switch.name, f"it holds {wanted[switch.name]}")
                if changes and switch.set is not None:
                    switch.set(wanted[switch.name])
        return differences


def _source_of(kernel: Kernel) -> tuple[str, str, str] | bytes:
    module = sys.modules.get(kernel.__module__)
    path = getattr(module, "__file__", None) or ""
    in_file = path.endswith(".py") and getattr(module, kernel.name, None) is kernel
    place = (os.path.abspath(path), kernel.__module__, kernel.name)
    # Importing a script would run all of it again.
    if in_file and kernel.__module__ != "__main__":
        return place
    try:
        return pickling.dumps(kernel)
    except Exception as error:
        if in_file:
            return place
        raise TypeError(
            f"{kernel.name} cannot be pickled ({error}): define it at the top of a file"
        ) from None


def _differences_of_a_fresh_load(folder: Path) -> dict[str, int | None] | None:
    """None if the kernel does not load, which the workers will report."""
    command = tethered(sys.executable, Path(__file__).parents[1] / "_launch.py", "_setup.handover", folder)
    with contextlib.suppress(subprocess.TimeoutExpired):
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, env=environment(with_search_path=True), timeout=_LOAD_SECONDS, **quiet)
    return pickle.loads((folder / _DIFFERENCES).read_bytes()) if (folder / _DIFFERENCES).exists() else None


def send(kernel: Kernel, folder: Path) -> tuple[str, list[str]]:
    """Returns the kernel's name for the command, and the names of what a fresh import would not have."""
    walk = Walk(kernel)
    parcel = _Parcel(_source_of(kernel), walk.snapshot, switches.current())
    (folder / _PARCEL).write_bytes(pickle.dumps(parcel))
    differences = _differences_of_a_fresh_load(folder)
    if differences == {} and isinstance(parcel.source, tuple):
        return f"{parcel.source[0]}:{kernel.name}", []

    walk.pickle(index for index in (differences or {}).values() if index is not None)
    (folder / _PARCEL).write_bytes(pickle.dumps(parcel))
    name = re.sub(r"\W", "_", kernel.name)
    search_path = [os.path.abspath(entry) for entry in sys.path]
    receiver = folder / "attncheck_kernel_as_set_up.py"
    # Workers and scripts need ml_dtypes, which on import extends whatever NumPy's names then hold.
    changes_numpy = any(changed.startswith("numpy.") for changed in differences or ())
    text = _RECEIVER.format(
        name=name,
        framework=kernel.declaration.framework,
        extensions="import ml_dtypes\n" * changes_numpy,
        search_path=search_path,
    )
    receiver.write_text(text, encoding="utf-8")
    return f"{receiver}:{name}", sorted(differences or ())


def receive(receiver: str) -> Any:
    parcel: _Parcel = pickle.loads(Path(receiver).with_name(_PARCEL).read_bytes())
    kernel = parcel.load()
    try:
        parcel.compare(kernel, changes=True)
    except CannotCarry as refusal:
        advice = 'Set it up in the kernel\'s file, or pass "file.py:function" to judge it as that file has it'
        raise Reported(Problem("bad-input", f"{refusal}. {advice}")) from None
    return kernel


def main() -> None:
    """Loads the kernel as a worker would, and lists what differs."""
    folder = Path(sys.argv[2])
    _worker.prepare_environment()
    _loading.importing = True
    parcel: _Parcel = pickle.loads((folder / _PARCEL).read_bytes())
    (folder / _DIFFERENCES).write_bytes(pickle.dumps(parcel.compare(parcel.load(), changes=False)))
    os._exit(0)  # the kernel's threads need not end

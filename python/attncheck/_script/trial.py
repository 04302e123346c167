"""Runs a script as its user would, and tells the campaign if it failed as the finding did."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from attncheck import _core, _worker
from attncheck._script.pieces import FAILING_CALL
from attncheck._tether import tethered

_REACHED = "attncheck: the failing call"
_LOAD_SECONDS, _COMPILE_TIMEOUTS = 120, 10
_READ_BYTES = 1 << 20
_OF_A_CRASH = r"CUDA error|CUDA_ERROR|process \d+ terminated with (signal|exit code)"
# What a script prints for each kind of failure.
_COMPLAINTS = {
    "wrong-values": "elements are wrong",
    "non-finite": "elements are wrong",
    "nondeterministic": "changed between two calls",
    "memory": f"the kernel wrote to|the kernel overwrote|{_OF_A_CRASH}",
    "crash": _OF_A_CRASH,
}


def _run(script: Path, seconds_in_call: float) -> tuple[int | None, str]:
    """Its exit status, or None if the call did not return, and what it printed from that call on."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(tethered(sys.executable, "-u", script), stdout=log, stderr=log)

        def printed() -> str:
            size = os.fstat(log.fileno()).st_size
            start = os.pread(log.fileno(), _READ_BYTES, 0)
            end = os.pread(log.fileno(), _READ_BYTES, max(len(start), size - _READ_BYTES))
            return "".join((start + end).decode(errors="replace").partition(_REACHED)[1:])

        deadline = time.monotonic() + _LOAD_SECONDS
        while not printed() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        try:
            return process.wait(seconds_in_call if printed() else 0), printed()
        except subprocess.TimeoutExpired:
            process.kill()
            return None, printed()


def _fails_alike(kind: str, detail: str, status: int | None, printed: str) -> bool:
    if not printed or status == 0:
        return False
    if status is None or kind == "hang":
        return status is None and kind == "hang"
    if kind == "error":
        raised = re.search(r"raised (\w+)|returned another tensor", detail)
        complaint = (raised[1] or raised[0]) if raised else "Unsupported|NotImplementedError"
        return re.search(complaint, printed) is not None
    ended_abruptly = status < 0 or (kind == "crash" and re.search(rf"exit( status |\(){status}\b", detail))
    return bool((ended_abruptly and kind in ("crash", "memory")) or re.search(_COMPLAINTS[kind], printed))


def main() -> None:
    script, kind, detail, timeout = Path(sys.argv[2]), sys.argv[3], sys.argv[4], float(sys.argv[5])
    _core.prepare_process()
    _worker.share_the_machine()
    text = script.read_text(encoding="utf-8")
    before, _, after = text.rpartition(FAILING_CALL)
    script.write_text(f"{before}print({_REACHED!r})\n{after}", encoding="utf-8")
    outcome = _run(script, timeout if kind == "hang" else _LOAD_SECONDS + _COMPILE_TIMEOUTS * timeout)
    script.write_text(text, encoding="utf-8")
    if _fails_alike(kind, detail, *outcome):
        os.write(_core.channel_descriptor, b"reproduced\n")

"""Starts programs that end with this process. As a script, it takes PARENT SIGNAL PROGRAM ARGUMENT..."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def tethered(*command: object, ending: int = signal.SIGKILL) -> list[str]:
    """The command gets that signal when the thread that starts it ends, however it ends."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(int(ending)), *map(str, command)]


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(int(sys.argv[2])))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    if os.getppid() == int(sys.argv[1]):
        os.execv(sys.argv[3], sys.argv[3:])

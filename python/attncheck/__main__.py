"""The `attncheck` command, as pip installs it."""

import os
import signal
import sys

from attncheck._executable import environment, executable


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    os.execve(executable(), ["attncheck", *sys.argv[1:]], environment())


if __name__ == "__main__":
    main()

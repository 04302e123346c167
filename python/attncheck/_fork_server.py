"""Imports a kernel's libraries once, and forks a worker for each request."""

import contextlib
import gc
import importlib.machinery
import os
import select
import socket
import sys
from pathlib import Path
from typing import Any

from attncheck import _core, _loading, _worker

# Each is slow to import, and opens no GPU, which would not survive a fork.
_PRELOADED = ("numpy", "ml_dtypes", "torch", "triton", "jax")
# PyTorch imports it on the first call of a custom operator, which would cost each new worker seconds.
_LATE = "torch._dynamo"


def _next_library(source: str) -> str | None:
    """The first of them that the kernel's file imports and we lack, unless the file may have configured it.
    A child starts to load the file, and ends there."""
    if (child := os.fork()) == 0:
        environment, search_path = dict(os.environ), list(sys.path)

        def watch(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "import" and (library := arguments[0].partition(".")[0]) in missing:
                own_folder = sys.path[: len(sys.path) - len(search_path)]
                is_shadowed = importlib.machinery.PathFinder.find_spec(library, own_folder) is not None
                is_plain = os.environ == environment and sys.path[len(own_folder) :] == search_path
                os._exit(1 + _PRELOADED.index(library) if is_plain and not is_shadowed else 0)

        missing = {library for library in _PRELOADED if library not in sys.modules}
        sys.addaudithook(watch)
        with contextlib.suppress(BaseException):  # a worker meets any error again, and reports it
            _loading.load_kernel(source, "")
        os._exit(0)
    number = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return _PRELOADED[number - 1] if 0 < number <= len(_PRELOADED) else None


def _preload(source: str) -> None:
    with contextlib.suppress(Exception):
        while (library := _next_library(source)) and library not in sys.modules:
            importlib.import_module(library)
        if "numpy" in sys.modules and "torch" not in sys.modules:
            importlib.import_module("ml_dtypes")  # for the worker's own BF16 arrays


class _LateImportWatcher:
    """A finder that only tells the server of that import, unless the kernel has configured it."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._server, self._settings = os.getpid(), self._current_settings()

    @staticmethod
    def _current_settings() -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if "TORCH" in name or "TRITON" in name}

    def find_spec(self, name: str, *_: object) -> None:
        if name == _LATE and os.getpid() != self._server and self._current_settings() == self._settings:
            with contextlib.suppress(OSError):
                os.write(self._writer, b".")

    def has_seen_it(self) -> bool:
        return bool(select.select([self._reader], [], [], 0)[0])


def _has_opened_a_gpu() -> bool:
    return any(str(link.resolve()).startswith("/dev/nvidia") for link in Path("/proc/self/fd").iterdir())


def _become_worker(channel: int, output: int) -> None:
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    os.dup2(channel, _core.channel_descriptor)
    os.close(channel)
    os.close(output)
    if random := sys.modules.get("numpy.random"):
        random.seed()  # or every worker would draw the same numbers
    _worker.main()


def main() -> None:
    _worker.prepare_environment()
    _preload(sys.argv.pop())
    gc.freeze()  # a collection would copy every page
    campaign = socket.socket(fileno=os.dup(_core.channel_descriptor))
    sys.meta_path.insert(0, watcher := _LateImportWatcher())
    while descriptors := socket.recv_fds(campaign, 1, 2)[1]:
        if "torch" in sys.modules and _LATE not in sys.modules and watcher.has_seen_it():
            importlib.import_module(_LATE)
            gc.freeze()
            if _has_opened_a_gpu():
                return  # the campaign then starts each worker anew
        id_reader, id_writer = os.pipe()
        if (parent := os.fork()) == 0:
            campaign.close()
            if (worker := os.fork()) == 0:
                os.close(id_reader)
                os.close(id_writer)
                _become_worker(*descriptors)
            os.setpgid(worker, worker)
            os.write(id_writer, b"%d\n" % worker)
            os._exit(0)
        for descriptor in (*descriptors, id_writer):
            os.close(descriptor)
        # Once its parent has gone, the worker is the campaign's child.
        if os.waitpid(parent, 0)[1] != 0:
            return
        campaign.sendall(os.read(id_reader, 32))
        os.close(id_reader)

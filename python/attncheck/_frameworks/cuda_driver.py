"""The few driver calls that count the GPUs, and move a JAX array to and from the harness's memory."""

import ctypes
import functools

_STUB_LIBRARY = 34  # the CUDA Toolkit has one to link against


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_installed() -> bool:
    try:
        return bool(_driver().cuInit(0) != _STUB_LIBRARY)
    except OSError:
        return False


def gpu_count() -> int:
    count = ctypes.c_int(0)
    try:
        if _driver().cuInit(0) == 0:
            _driver().cuDeviceGetCount(ctypes.byref(count))
    except OSError:
        return 0
    return count.value


class Stream:
    def __init__(self, handle: int) -> None:
        self._handle = ctypes.c_void_p(handle)

    def wait(self) -> None:
        self._run("cuStreamSynchronize")

    def download(self, to: int, source: int, count: int) -> None:
        self._run("cuMemcpyDtoHAsync_v2", to, source, count)
        self.wait()

    def upload(self, to: int, source: int, count: int) -> None:
        self._run("cuMemcpyHtoDAsync_v2", to, source, count)
        self.wait()

    def _run(self, name: str, *arguments: int) -> None:
        status = getattr(_driver(), name)(*map(ctypes.c_size_t, arguments), self._handle)
        if status != 0:
            raise RuntimeError(f"CUDA error {status} in {name}")

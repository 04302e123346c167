"""Times the reference beside PyTorch's float64 attention on the CPU, in one run and on the same cores.

    python benchmarks/reference_speed.py build/libreference_timer.so [--threads N] [--rounds N]

Each row is the fastest of its rounds, which take turns. Ratios are the peer's time over ours. CPU seconds,
which other load disturbs less, are of all threads and include copying the inputs.
"""

from __future__ import annotations

import argparse
import ctypes
import math
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPE = (1, 16, 2048, 128)
NO_MASK = -1
WINDOW = 127

Timed = Callable[[], tuple[float, Tensor]]


def ours(library: ctypes.CDLL, qkv: list[Tensor], window: int, with_bounds: bool) -> tuple[float, Tensor]:
    out = torch.empty(SHAPE, dtype=torch.float64)
    seconds = library.time_reference(
        (ctypes.c_int64 * 4)(*SHAPE),
        *(ctypes.c_void_p(tensor.data_ptr()) for tensor in qkv),
        ctypes.c_int64(window),
        with_bounds,
        torch.get_num_threads(),
        ctypes.c_void_p(out.data_ptr()),
    )
    return seconds, out


def pytorch(backend: SDPBackend, qkv: list[Tensor]) -> tuple[float, Tensor]:
    q, k, v = (tensor.double() for tensor in qkv)
    scale = torch.tensor(SHAPE[3] ** -0.5, dtype=torch.float32).item()
    with sdpa_kernel(backend):
        started = time.perf_counter()
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)
        return time.perf_counter() - started, out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    library = ctypes.CDLL(str(arguments.library.resolve()))
    library.time_reference.restype = ctypes.c_double

    torch.manual_seed(0)
    qkv = [torch.randn(SHAPE).bfloat16().float() for _ in range(3)]
    unmasked: dict[str, Timed] = {
        "PyTorch, fused": partial(pytorch, SDPBackend.FLASH_ATTENTION, qkv),
        "PyTorch, math": partial(pytorch, SDPBackend.MATH, qkv),
        "values": partial(ours, library, qkv, NO_MASK, False),
        "values and bounds": partial(ours, library, qkv, NO_MASK, True),
    }
    masked: dict[str, Timed] = {
        "values and bounds, causal": partial(ours, library, qkv, SHAPE[2], True),
        f"values and bounds, window of {WINDOW + 1}": partial(ours, library, qkv, WINDOW, True),
    }
    peers = {"values": "PyTorch, fused", "values and bounds": "PyTorch, math"}
    peers |= dict.fromkeys(masked, "values and bounds")

    best: dict[str, float] = {}
    least_cpu: dict[str, float] = {}
    expected = unmasked["PyTorch, fused"]()[1]
    for _ in range(arguments.rounds):
        for name, timed in (unmasked | masked).items():
            started = time.process_time()
            seconds, out = timed()
            least_cpu[name] = min(time.process_time() - started, least_cpu.get(name, math.inf))
            if name in unmasked:
                torch.testing.assert_close(out, expected, rtol=0, atol=1e-13)
            best[name] = min(seconds, best.get(name, math.inf))

    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{SHAPE}, {arguments.threads} threads, {capability}, PyTorch {torch.__version__}\n")
    print("| Computation | Seconds | CPU seconds | Peer | Ratio |\n|---|--:|--:|---|--:|")
    for name, seconds in best.items():
        ratio = f"{best[peers[name]] / seconds:.2f}" if name in peers else ""
        print(f"| {name} | {seconds:.3f} | {least_cpu[name]:.3f} | {peers.get(name, '')} | {ratio} |")


if __name__ == "__main__":
    main()

"""Times the CUDA kernels beside PyTorch's, in one run, and prints Markdown tables.

    python benchmarks/against_pytorch.py build/plugins/cuda.so [--suite dense|patterns|rope]...

Every output is checked before it is timed. Ratios are the peer's time over ours, so above 1 is a win.
"""

from __future__ import annotations

import argparse
import random
import runpy
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from plugin import Plugin
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

Work = Callable[[], object]
Shape = tuple[int, int, int, int]

OURS = "ours"
ROUNDS = 21
LARGEST_ERROR = 1e-2  # over a head's norm. BF16 rounding gives about 3e-3; `attncheck gate` is the real test
DENSE_SHAPES: list[Shape] = [
    *(
        (16384 // length, 2048 // dim, length, dim)
        for dim in (64, 128, 256)
        for length in (1024, 4096, 16384)
    ),
    (1, 32, 6144, 128),
]


@dataclass
class Pattern:
    """A mask, and a change of score, as the plug-in header and as FlexAttention say them."""

    name: str
    fields: dict[str, Any] = field(default_factory=dict)
    visible: Callable[[Tensor, Tensor], Tensor] = lambda i, j: (i >= 0) & (j >= 0)
    slopes: Tensor | None = None

    def mask(self, length: int) -> Tensor:
        index = torch.arange(length, device="cuda")
        return self.visible(index[:, None], index[None, :])


FULL = Pattern("full")
CAUSAL = Pattern("causal", {"causal": 1}, lambda i, j: j <= i)


@dataclass
class Contender:
    forward: Work
    backward: Work
    results: Sequence[Tensor]  # O, dQ, dK, dV


def as_graph(work: Work, calls: int) -> torch.cuda.CUDAGraph:
    """Replaying a graph leaves out the host's time, which in PyTorch can outweigh the kernel's."""
    work()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        work()
    graph.capture_end()
    return graph


def median_seconds(works: dict[str, Work], calls: int = 2) -> dict[str, float]:
    """Turns come in random order, since each heats the card for the next. An untimed replay opens each."""
    samples: dict[str, list[float]] = {name: [] for name in works}
    turns = [(name, as_graph(work, calls)) for name, work in works.items()]
    for _ in range(ROUNDS):
        random.shuffle(turns)
        for name, graph in turns:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / 1e3 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print()
    print_row(cells)
    print_row("---" for _ in cells)


def our_attention(plugin: Plugin, inputs: Sequence[Tensor], pattern: Pattern) -> Contender:
    q, k, v, d_out = inputs
    results = {name: torch.full_like(q, torch.nan) for name in ("out", "dq", "dk", "dv")}
    lse = torch.empty(q.shape[:3], device="cuda")
    scale = q.shape[3] ** -0.5
    forward, backward = plugin.attention(
        q=q, k=k, v=v, d_out=d_out, lse=lse, scale=scale, **results, **pattern.fields
    )
    forward()
    backward()
    return Contender(forward, backward, list(results.values()))


def autograd_attention(attend: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Contender:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    out = attend(*leaves)
    backward = partial(torch.autograd.grad, out, leaves, inputs[3], retain_graph=True)
    return Contender(partial(attend, *leaves), backward, [out.detach(), *backward()])


def sdpa(backend: SDPBackend, pattern: Pattern, _length: int) -> Callable[..., Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=pattern is CAUSAL)

    return attend


def flex(pattern: Pattern, length: int) -> Callable[..., Any]:
    torch._functorch.config.donated_buffer = False  # or the backward pass could run only once
    blocks = flex_attention.create_block_mask(
        lambda _b, _h, i, j: pattern.visible(i, j), None, None, length, length
    )
    slopes = pattern.slopes
    alibi = None if slopes is None else lambda score, _b, h, i, j: score - slopes[h] * (i - j).abs()
    return partial(
        torch.compile(flex_attention.flex_attention, dynamic=False), score_mod=alibi, block_mask=blocks
    )


def check_last_head(contenders: dict[str, Contender], inputs: Sequence[Tensor], pattern: Pattern) -> None:
    def in_float32(q: Tensor, k: Tensor, v: Tensor) -> Any:
        scores = q @ k.T * q.shape[1] ** -0.5
        if pattern.slopes is not None:
            index = torch.arange(len(q), device="cuda")
            scores = scores - pattern.slopes[-1] * (index[:, None] - index).abs()
        return scores.masked_fill(~pattern.mask(len(q)), -torch.inf).softmax(1) @ v

    expected = autograd_attention(in_float32, [tensor[-1, -1].float() for tensor in inputs]).results
    for name, contender in contenders.items():
        for label, result, exact in zip(("O", "dQ", "dK", "dV"), contender.results, expected, strict=True):
            error = float((result[-1, -1] - exact).norm() / exact.norm())
            if not (error <= LARGEST_ERROR and result.isfinite().all()):
                raise SystemExit(
                    f"{name}: {label} is wrong at {tuple(result.shape)}, {pattern.name}: {error:.2g}"
                )


def attention_table(
    plugin: Plugin,
    cases: Iterable[tuple[Shape, Pattern]],
    peers: dict[str, Callable[[Pattern, int], Callable[..., Tensor]]],
) -> None:
    """TFLOP/s forward / backward, and the ratios to the first peer."""
    rival = next(iter(peers))
    print_header(["B, H, S, D", "Mask", OURS, *peers, f"ratio to {rival}"])
    ratios = []
    for shape, pattern in cases:
        batch, heads, length, dim = shape
        inputs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(4)]
        contenders = {OURS: our_attention(plugin, inputs, pattern)}
        contenders |= {
            name: autograd_attention(peer(pattern, length), inputs) for name, peer in peers.items()
        }
        check_last_head(contenders, inputs, pattern)
        forward = median_seconds({name: each.forward for name, each in contenders.items()})
        backward = median_seconds({name: each.backward for name, each in contenders.items()})
        teraflop = 4 * batch * heads * int(pattern.mask(length).sum()) * dim / 1e12
        rates = (
            f"{teraflop / forward[name]:.0f} / {2.5 * teraflop / backward[name]:.0f}" for name in contenders
        )
        torch.cuda.empty_cache()  # each graph had a memory pool of its own
        ratios.append((forward[rival] / forward[OURS], backward[rival] / backward[OURS]))
        print_row([str(shape)[1:-1], pattern.name, *rates, "{:.2f} / {:.2f}".format(*ratios[-1])])
    means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    print_row(["geometric mean", "", "", *("" for _ in peers), "**{:.2f} / {:.2f}**".format(*means)])


def dense_suite(plugin: Plugin) -> None:
    cases = [(shape, pattern) for shape in DENSE_SHAPES for pattern in (FULL, CAUSAL)]
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    attention_table(plugin, cases, {name: partial(sdpa, backend) for name, backend in backends.items()})


def pattern_cases() -> list[tuple[Shape, Pattern]]:
    shape = batch, heads, length, _ = (4, 16, 4096, 128)
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    ids = (torch.arange(length, device="cuda") // 700).int().repeat(batch, 1)
    patterns = [
        Pattern(
            "causal window of 512", {"causal": 1, "window_left": 512}, lambda i, j: (j <= i) & (i - j <= 512)
        ),
        Pattern("prefix of 1,024", {"causal": 1, "prefix": 1024}, lambda i, j: (j <= i) | (j < 1024)),
        Pattern("causal ALiBi", {"causal": 1, "alibi_slopes": slopes}, CAUSAL.visible, slopes),
        Pattern(
            "segments of 700", {"q_segments": ids, "kv_segments": ids}, lambda i, j: ids[0, i] == ids[0, j]
        ),
    ]
    return [(shape, pattern) for pattern in patterns]


def ordered_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Float64 holds the sine product exactly, and so stands in for a fused multiply-add."""
    a, b = x.chunk(2, dim=-1)
    halves = [(u.float() * cos).bfloat16().double() + w.double() * sin for u, w in ((a, -b), (b, a))]
    return torch.cat(halves, dim=-1).float().bfloat16()


def rope_row(
    plugin: Plugin, shape: Shape, table_type: torch.dtype, peer: Callable[..., Tensor] | None
) -> None:
    batch, tokens, heads, dim = shape
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    out = torch.empty_like(x)
    angles = torch.randn(batch, tokens, heads, dim // 2, device="cuda")
    cos, sin = (table.to(table_type).transpose(1, 2) for table in (angles.cos(), angles.sin()))
    moved = torch.randint(256, (x.nbytes + cos.nbytes,), dtype=torch.uint8, device="cuda")
    works: dict[str, Work] = {
        OURS: plugin.rope(x=x.transpose(1, 2), out=out.transpose(1, 2), cos=cos, sin=sin),
        "copy": partial(torch.empty_like(moved).copy_, moved),
    }
    works[OURS]()
    expected = [ordered_rope(x.transpose(1, 2), cos, sin).transpose(1, 2)]
    if peer is not None:
        works["peer"] = partial(peer, x.flatten(2), cos, sin)
        expected.append(peer(x.flatten(2), cos, sin).view(shape))
    if not all(torch.equal(out, other) for other in expected):
        raise SystemExit(f"RoPE differs at {shape} with {table_type} tables")
    seconds = median_seconds(works, calls=40)
    cells = (f"{time * 1e6:.2f}" for time in seconds.values())
    ratios = (f"{time / seconds[OURS]:.2f}" for name, time in seconds.items() if name != OURS)
    print_row([str(shape)[1:-1], str(table_type).removeprefix("torch."), *cells, *ratios])


def rope_suite(plugin: Plugin, peer_name: str | None) -> None:
    peer = None
    if peer_name is not None:
        path, _, function = peer_name.rpartition(":")
        peer = runpy.run_path(path)[function]
    others = ["copy"] if peer is None else ["copy", "peer"]
    print_header(
        ["B, T, H, D", "Tables", *(f"{n}, us" for n in (OURS, *others)), *(f"ratio to {n}" for n in others)]
    )
    for shape in ((1, 126, 32, 64), (1, 6144, 32, 128), (2, 24576, 32, 128)):
        for table_type in (torch.bfloat16, torch.float32):
            rope_row(plugin, shape, table_type, peer)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", type=Path, help="a plug-in, whose first kernel is timed")
    parser.add_argument(
        "--suite", action="append", choices=["dense", "patterns", "rope"], help="default: all"
    )
    parser.add_argument("--rope-peer", metavar="FILE.py:FUNCTION", help="another f(x, cos, sin) to time")
    options = parser.parse_args()
    plugin = Plugin(options.library)
    suites: dict[str, Work] = {
        "dense": lambda: dense_suite(plugin),
        "patterns": lambda: attention_table(plugin, pattern_cases(), {"FlexAttention": flex}),
        "rope": lambda: rope_suite(plugin, options.rope_peer),
    }
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
    random.seed(0)
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        for name in options.suite or suites:
            suites[name]()


if __name__ == "__main__":
    main()

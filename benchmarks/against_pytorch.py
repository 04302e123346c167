"""Times the CUDA kernels beside PyTorch's, in one run, and prints Markdown tables.

    python benchmarks/against_pytorch.py build/plugins/cuda.so [--suite NAME]...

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
from gpu_timing import Work, flushed_seconds, sustained_seconds
from markdown_tables import print_header, print_row
from plugin import Plugin
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

Shape = tuple[int, int, int, int]

OURS = "ours"
LARGEST_ERROR = 1e-2  # over a head's norm. BF16 rounding gives about 3e-3; `attncheck gate` is the real test
DENSE_SHAPES: list[Shape] = [
    *(
        (16384 // length, 2048 // dim, length, dim)
        for dim in (64, 128, 256)
        for length in (1024, 4096, 16384)
    ),
    (1, 32, 6144, 128),
]
HEAD_DIM_SHAPES: list[Shape] = [
    (16384 // length, 16, length, dim) for dim in (80, 96, 192) for length in (1024, 4096)
]
DECODE_HEADS, DECODE_KV_HEADS = 32, 8
DECODE_SHAPES: list[list[Shape]] = [  # batch, keys, tokens, head dim; each list has its own mean
    [(1, 32768, 1, 128), (16, 8192, 1, 128), (128, 2048, 1, 128), (256, 256, 1, 128)],
    [
        (1, 2048, 1, 128),
        (7, 5000, 1, 128),
        (16, 8192, 4, 128),
        (48, 3000, 8, 128),
        (64, 2048, 1, 64),
        (64, 2048, 1, 256),
    ],
]
CUDNN = {"cuDNN": SDPBackend.CUDNN_ATTENTION}
FLASH = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION}
INVARIANT_KERNEL = "cuda-hopper-invariant"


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
        forward = sustained_seconds({name: each.forward for name, each in contenders.items()})
        backward = sustained_seconds({name: each.backward for name, each in contenders.items()})
        teraflop = 4 * batch * heads * int(pattern.mask(length).sum()) * dim / 1e12
        rates = (
            f"{teraflop / forward[name]:.0f} / {2.5 * teraflop / backward[name]:.0f}" for name in contenders
        )
        torch.cuda.empty_cache()  # each graph had a memory pool of its own
        ratios.append((forward[rival] / forward[OURS], backward[rival] / backward[OURS]))
        print_row([str(shape)[1:-1], pattern.name, *rates, "{:.2f} / {:.2f}".format(*ratios[-1])])
    means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    print_row(["geometric mean", "", "", *("" for _ in peers), "**{:.2f} / {:.2f}**".format(*means)])


def dense_suite(plugin: Plugin, shapes: Sequence[Shape], backends: dict[str, SDPBackend]) -> None:
    cases = [(shape, pattern) for shape in shapes for pattern in (FULL, CAUSAL)]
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


def decode_row(plugins: dict[str, Plugin], shape: Shape) -> list[float]:
    """Prints a row, and returns each plug-in's ratio."""
    batch, keys, tokens, dim = shape
    q = torch.randn(batch, DECODE_HEADS, tokens, dim, dtype=torch.bfloat16, device="cuda")
    cache = torch.randn(2, batch, DECODE_KV_HEADS, keys, dim, dtype=torch.bfloat16, device="cuda")
    k, v = cache
    packed = q.view(batch, DECODE_KV_HEADS, -1, dim)

    def ours(plugin: Plugin) -> Callable[[], Tensor]:
        out = torch.full_like(q, torch.nan)
        forward, _ = plugin.attention(q=q, k=k, v=v, out=out, scale=dim**-0.5)

        def work() -> Tensor:
            forward()
            return out

        return work

    def cudnn(queries: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(queries, k, v, enable_gqa=True)

    works = {name: ours(plugin) for name, plugin in plugins.items()}
    works |= {"cuDNN": partial(cudnn, q), "cuDNN, packed": partial(cudnn, packed)}
    exact = (packed.float() @ k.float().mT * dim**-0.5).softmax(3) @ v.float()
    for name, work in works.items():
        error = float(((work().reshape(exact.shape) - exact).norm(dim=3) / exact.norm(dim=3)).max())
        if not error <= LARGEST_ERROR:
            raise SystemExit(f"{name}: O is wrong at {shape}: {error:.2g}")
    seconds = flushed_seconds({**works, "read": cache.view(torch.float32).sum})
    ratios = [min(seconds["cuDNN"], seconds["cuDNN, packed"]) / seconds[name] for name in plugins]
    times = (f"{time * 1e6:.1f}" for time in seconds.values())
    rate = f"{cache.nbytes / seconds[OURS] / 1e12:.2f}"
    print_row([str(shape)[1:-1], *times, rate, " / ".join(f"{ratio:.2f}" for ratio in ratios)])
    return ratios


def decode_suite(plugins: dict[str, Plugin]) -> None:
    """Microseconds. cuDNN also gets each group of heads packed as one; its better time counts."""
    columns = [*plugins, "cuDNN", "cuDNN, packed", "a plain read", "ours, TB/s"]
    print_header(["B, keys, tokens, D", *columns, "ratios to cuDNN"])
    for shapes in DECODE_SHAPES:
        ratios = [decode_row(plugins, shape) for shape in shapes]
        means = " / ".join(f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        print_row(["geometric mean", *("" for _ in columns), f"**{means}**"])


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
    seconds = sustained_seconds(works, calls=40)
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


def rope_qk_row(plugin: Plugin, tokens: int, angles_from: str) -> None:
    """Llama 3 8B's heads, as slices of one QKV tensor. The copy moves as many bytes as the kernel must."""
    heads, kv_heads, dim, theta = 32, 8, 128, 5e5
    qkv = torch.randn(1, tokens, heads + 2 * kv_heads, dim, dtype=torch.bfloat16, device="cuda")
    given = qkv.transpose(1, 2)[:, : heads + kv_heads]
    out = torch.empty_like(given)
    positions = torch.arange(tokens, device="cuda")[None]
    angles = positions[..., None] * theta ** (-torch.arange(0, dim, 2, device="cuda").double() / dim)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    tensors = dict(
        zip(("q", "k", "q_out", "k_out"), (*given.split(heads, 1), *out.split(heads, 1)), strict=True)
    )
    source = {"cos": cos, "sin": sin} if angles_from == "tables" else {"theta": theta}
    # What is only read counts half, since a copy also writes each byte.
    only_read = positions.nbytes + (cos.nbytes + sin.nbytes) * (angles_from == "tables")
    moved = torch.randint(256, (out.nbytes + only_read // 2,), dtype=torch.uint8, device="cuda")
    works: dict[str, Work] = {
        OURS: plugin.rope_qk(**tensors, **source, positions=positions),
        "copy": partial(torch.empty_like(moved).copy_, moved),
    }
    works[OURS]()
    expected = ordered_rope(given, cos, sin).float()
    if not (out - expected).norm() <= LARGEST_ERROR * expected.norm():
        raise SystemExit(f"RoPE of Q and K is wrong at {tokens} tokens, from {angles_from}")
    seconds = sustained_seconds(works, calls=40)
    times = (f"{time * 1e6:.2f}" for time in seconds.values())
    print_row([f"{tokens:,}", angles_from, *times, f"{seconds['copy'] / seconds[OURS]:.2f}"])


def rope_qk_suite(plugin: Plugin) -> None:
    print_header(["Tokens", "Angles", "ours, us", "copy, us", "ratio to copy"])
    for tokens in (2048, 8192, 32768):
        for angles_from in ("tables", "theta"):
            rope_qk_row(plugin, tokens, angles_from)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", type=Path, help="a plug-in, whose first kernel is timed")
    parser.add_argument(
        "--suite",
        action="append",
        choices=["dense", "head-dims", "patterns", "decode", "rope", "rope-qk"],
        help="default: all",
    )
    parser.add_argument("--rope-peer", metavar="FILE.py:FUNCTION", help="another f(x, cos, sin) to time")
    options = parser.parse_args()
    plugin = Plugin(options.library)
    suites: dict[str, Work] = {
        "dense": lambda: dense_suite(plugin, DENSE_SHAPES, CUDNN | FLASH),
        "head-dims": lambda: dense_suite(plugin, HEAD_DIM_SHAPES, CUDNN),
        "patterns": lambda: attention_table(plugin, pattern_cases(), {"FlexAttention": flex}),
        "decode": lambda: decode_suite(
            {OURS: plugin, "invariant": Plugin(options.library, INVARIANT_KERNEL)}
        ),
        "rope": lambda: rope_suite(plugin, options.rope_peer),
        "rope-qk": lambda: rope_qk_suite(Plugin(options.library, "cuda-rope-qk")),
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

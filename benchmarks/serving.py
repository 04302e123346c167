"""Times the CUDA kernels' serving calls beside their peers, in one run, and prints Markdown tables.

    python benchmarks/serving.py build/plugins/cuda.so [--suite NAME]...

It imports FlashInfer, and for prefill vLLM's Triton kernel. Every output is checked before it is timed.
Ratios are the peer's time over ours, so above 1 is a win.
"""

from __future__ import annotations

import argparse
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import serving_peers as peers
import torch
from gpu_timing import Work, flushed_seconds, sustained_seconds
from markdown_tables import print_header, print_row
from plugin import Plugin
from serving_batch import Attend, Batch

Lengths = tuple[list[int], list[int]]  # of each sequence's queries and keys
Timer = Callable[[dict[str, Work]], dict[str, float]]


def alike(sequences: int, queries: int, keys: int) -> Lengths:
    return [queries] * sequences, [keys] * sequences


def uneven(sequences: int, longest: int, power: float) -> list[int]:
    """A few long sequences among many short ones."""
    lengths = [int(longest / rank**power) for rank in range(1, sequences + 1)]
    return random.Random(0).sample(lengths, sequences)


DECODE_BATCHES: dict[str, Lengths] = {
    "1 x 32,768": alike(1, 1, 32768),
    "16 x 8,192": alike(16, 1, 8192),
    "128 x 2,048": alike(128, 1, 2048),
    "256 x 256": alike(256, 1, 256),
    "64 uneven, of 127 to 65,000": ([1] * 64, uneven(64, 65000, 1.5)),
    "32 x 4,096, drafts of 4": alike(32, 4, 4096),
}
PREFILL_BATCHES: dict[str, Lengths] = {
    "16 x 1,024": alike(16, 1024, 1024),
    "4 x 4,096": alike(4, 4096, 4096),
    "1 x 16,384": alike(1, 16384, 16384),
    "8 chunks of 512, over 8,192": alike(8, 512, 8192),
    "24 uneven, of 250 to 6,000": (uneven(24, 6000, 1), uneven(24, 6000, 1)),
    "2 x 2,048 and 64 decodes over 2,048": ([2048] * 2 + [1] * 64, [2048] * 66),
}


def best_seconds(
    batch: Batch, contenders: Mapping[str, Sequence[Attend]], timer: Timer, **others: Work
) -> dict[str, float]:
    """A contender with several kernels gets the time of its fastest."""
    works: dict[str, Work] = {}
    for name, kernels in contenders.items():
        for n, attend in enumerate(kernels):
            batch.check(name, attend())
            works[f"{name} {n}"] = attend
    seconds = timer(works | others)
    torch.cuda.empty_cache()  # each graph had a memory pool of its own
    best = {
        name: min(seconds[f"{name} {n}"] for n in range(len(kernels))) for name, kernels in contenders.items()
    }
    return best | {name: seconds[name] for name in others}


def print_means(blanks: int, rows: Sequence[Sequence[float | None]]) -> None:
    means = (statistics.geometric_mean(filter(None, column)) for column in zip(*rows, strict=True))
    print_row(["geometric mean", *[""] * blanks, *(f"**{mean:.2f}**" for mean in means)])


def decode_table(ours: Plugin, invariant: Plugin, fp8: bool, page_size: int) -> None:
    """Microseconds, with the cache flushed."""
    columns = ["ours", "invariant", "FlashInfer", "a plain read", "ours, TB/s"]
    print_header(
        [
            "Sequences x keys",
            *columns,
            "ratio to FlashInfer",
            "ratio to the read",
            "invariant's ratio to ours",
        ]
    )
    ratios = []
    for name, lengths in DECODE_BATCHES.items():
        batch = Batch(*lengths, fp8, page_size)
        contenders = {
            "ours": [batch.on_plugin(ours)],
            "invariant": [batch.on_plugin(invariant)],
            "FlashInfer": peers.flashinfer_paged(batch),
        }
        seconds = best_seconds(batch, contenders, flushed_seconds, read=batch.pools.view(torch.float32).sum)
        own = seconds["ours"]
        ratios.append([seconds["FlashInfer"] / own, seconds["read"] / own, own / seconds["invariant"]])
        times = (f"{time * 1e6:.1f}" for time in seconds.values())
        print_row(
            [name, *times, *(f"{figure:.2f}" for figure in (batch.pools.nbytes / own / 1e12, *ratios[-1]))]
        )
    print_means(len(columns), ratios)


def prefill_table(ours: Plugin, storage: str, page_size: int) -> None:
    """TFLOP/s, sustained. Only batches of equal lengths have a dense form."""
    other = "vLLM" if storage == "paged" else "varlen_attn"
    rivals = ["ours, dense", "FlashInfer", other]
    print_header(
        [f"Sequences x tokens, {storage}", "ours", *rivals, *(f"ratio to {rival}" for rival in rivals)]
    )
    ratios = []
    for name, lengths in PREFILL_BATCHES.items():
        batch = Batch(*lengths, page_size=page_size)
        contenders = {"ours": [batch.on_plugin(ours, storage)]}
        if len(set(zip(*lengths, strict=True))) == 1:
            contenders["ours, dense"] = [batch.on_plugin(ours, "dense")]
        if storage == "paged":
            contenders |= {"FlashInfer": peers.flashinfer_paged(batch), other: [peers.vllm_paged(batch)]}
        else:
            contenders |= {"FlashInfer": [peers.flashinfer_packed(batch)], other: [peers.torch_packed(batch)]}
        seconds = best_seconds(batch, contenders, sustained_seconds)
        ratios.append([seconds[rival] / seconds["ours"] if rival in seconds else None for rival in rivals])
        rates = (
            f"{batch.teraflop() / seconds[each]:.0f}" if each in seconds else "" for each in ("ours", *rivals)
        )
        print_row([name, *rates, *(f"{ratio:.2f}" if ratio else "" for ratio in ratios[-1])])
    print_means(1 + len(rivals), ratios)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", type=Path, help="the plug-in of the CUDA kernels")
    parser.add_argument(
        "--suite", action="append", choices=["decode", "decode-fp8", "packed", "paged"], help="default: all"
    )
    parser.add_argument("--page-size", type=int, default=16)
    options = parser.parse_args()
    ours, invariant = (Plugin(options.library, name) for name in ("cuda", "cuda-hopper-invariant"))
    suites: dict[str, Work] = {
        "decode": lambda: decode_table(ours, invariant, False, options.page_size),
        "decode-fp8": lambda: decode_table(ours, invariant, True, options.page_size),
        "packed": lambda: prefill_table(ours, "packed", options.page_size),
        "paged": lambda: prefill_table(ours, "paged", options.page_size),
    }
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    random.seed(0)
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        for name in options.suite or suites:
            suites[name]()


if __name__ == "__main__":
    main()

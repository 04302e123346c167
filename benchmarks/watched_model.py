"""Watches a language model on real text: its false alarms, the cost, and what comes of a wrong layer.

    pip install transformers
    PYTHONPATH=build/python taskset -c 0 python benchmarks/watched_model.py [right] [cost] [wrong] [memory]

The text is Python's own manual. `wrong` puts each kernel of wrong_kernels.py into one layer, and replays the
call that is saved. It exits 1 if a right layer fails, or a wrong one is not named.
"""

import argparse
import importlib
import json
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import wrong_kernels
from torch import Tensor

import attncheck

transformers = importlib.import_module("transformers")
TEXT = "".join(pydoc_data.topics.topics.values())
TYPES = {"BF16": torch.bfloat16, "FP32": torch.float32}
PROMPT, NEW_TOKENS, WRONG_LAYER = 200, 8, 17


def right(model: Any, tokens: Tensor, label: str) -> bool:
    passed = True
    for implementation in ("sdpa", "eager"):
        model.set_attn_implementation(implementation)
        with attncheck.watch(quiet=True) as calls:
            model.generate(tokens[:, :PROMPT], max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
        worst = max(call.error_over_bound for call in calls)
        count = sum(call.passed is True for call in calls)
        print(f"{label} {implementation}: {count} of {len(calls)} passed, at up to {worst:.2f} of the bound")
        print(*(f"  {line}" for line in calls.notes) if calls.passed else [calls], sep="\n")
        passed = passed and calls.passed
    return passed


def seconds(run: Callable[[], object]) -> tuple[float, float]:
    cpu, wall = time.process_time(), time.perf_counter()
    run()
    return time.process_time() - cpu, time.perf_counter() - wall


def cost(model: Any, tokens: Tensor, label: str, repeats: int) -> bool:
    model.set_attn_implementation("sdpa")
    calls = attncheck.watch(quiet=True)

    def watched() -> None:
        with calls:
            model(tokens)

    model(tokens[:, :16])
    rounds = [(*seconds(lambda: model(tokens)), *seconds(watched)) for _ in range(repeats)]
    cpu, wall, watched_cpu, watched_wall = map(min, zip(*rounds, strict=True))
    print(
        f"{label}, {tokens.shape[1]} tokens, {min(call.judged_share for call in calls):.0%} of the rows: "
        f"{watched_cpu / cpu:.1f} times the pass's {cpu:.2f} s of CPU time, "
        f"and {watched_wall / wall:.1f} times its {wall:.2f} s of wall time"
    )
    return calls.passed


def wrong(model: Any, tokens: Tensor, name: str, folder: Path) -> bool:
    usual = transformers.AttentionInterface()["sdpa"]

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        if module.layer_idx != WRONG_LAYER:
            return usual(module, q, k, v, mask, **options)
        return getattr(wrong_kernels, name)(q, k, v, scale=options["scaling"], causal=True).transpose(
            1, 2
        ), None

    transformers.AttentionInterface.register(name, attend)
    model.set_attn_implementation(name)
    with attncheck.watch(save=folder, quiet=True) as calls:
        model.model(tokens[:, :PROMPT])
    print(f"\n{name}: {[call.name for call in calls.failed]} of {len(calls)} layers")
    for call in calls.failed:
        print(
            f"  {call.error_over_bound:.3g} times the bound. From the call alone: {call.cause or 'no cause'}"
        )
        command = [
            "replay",
            f"{wrong_kernels.__file__}:{name}",
            call.file,
            "--jobs=1",
            "--report",
            folder / "r",
        ]
        subprocess.run(
            [sys.executable, "-m", "attncheck", *map(str, command)], capture_output=True, check=False
        )
        for finding in json.loads((folder / "r" / "report.json").read_text())["findings"]:
            sizes = " ".join(
                f"{size}={finding['case'][size]}" for size in ("heads", "q_len", "kv_len", "head_dim")
            )
            print(f"  Shrunk to {sizes}: {finding['cause'] or 'no cause'}")
            print(f"  A generated case: {'yes' if 'generated_case' in finding else 'no'}")
    return [call.name for call in calls.failed] == [f"layers.{WRONG_LAYER}.self_attn"]


def megabytes(entry: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{entry}:")[2].split()[0]) / 1024


def memory(batch: int, q_len: int, kv_len: int) -> bool:
    """All keys have one value, so the right result is known without the work of computing it."""
    q, k = torch.randn(batch, 32, q_len, 128).bfloat16(), torch.randn(batch, 8, kv_len, 128).bfloat16()
    v, out = torch.ones_like(k), torch.ones_like(q)
    kernel = attncheck.attention(gqa=True, cross=True)(lambda q, k, v: out)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = megabytes("VmRSS"), time.process_time()
    with attncheck.watch(quiet=True) as calls:
        kernel(q, k, v)
    copies = (q.nbytes + k.nbytes + v.nbytes) / 2**20
    print(
        f"batch={batch} q_len={q_len} kv_len={kv_len}: {megabytes('VmHWM') - before - copies:.0f} MB beside "
        f"{copies:.0f} MB of copies, {time.process_time() - start:.1f} s, "
        f"{calls[0].judged_share:.2%} of the rows"
    )
    return calls.passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["right", "cost", "wrong", "memory"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--kernels", nargs="+", default=wrong_kernels.NAMES)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(TEXT[:10_000], return_tensors="pt", truncation=True, max_length=512).input_ids
    sizes = (
        [(1, 512, 512), (1, 4096, 4096), (1, 16384, 16384), (1, 1, 131072)]
        if "memory" in arguments.parts
        else []
    )
    results = [memory(*size) for size in sizes]
    for label in arguments.types if arguments.parts != ["memory"] else ():
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=TYPES[label])
        if "right" in arguments.parts:
            results.append(right(model, tokens, label))
        if "cost" in arguments.parts:
            results.append(cost(model, tokens, label, arguments.repeats))
        for name in arguments.kernels if "wrong" in arguments.parts and label == "BF16" else ():
            with tempfile.TemporaryDirectory() as folder:
                results.append(wrong(model, tokens, name, Path(folder)))
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())

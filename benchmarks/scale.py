"""Measures the time and memory of large cases, and a run's throughput and mix. Prints Markdown tables.

    python benchmarks/scale.py build/attncheck cuda video long throughput [--cases N] [--jobs N]

Memory is the largest sum of the resident memory of the command and its workers, read ten times a second.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Case = dict[str, Any]

ATTENTION: Case = {"dtype": "bf16", "heads": 32, "head_dim": 128, "backward": True, "return_lse": True}
SHARES: dict[str, Callable[[Case], bool]] = {
    "more than 512 keys": lambda case: case.get("kv_len", 0) > 512,
    "more than 2,048 keys": lambda case: case.get("kv_len", 0) > 2048,
    "backward": lambda case: case.get("backward", False),
    "a size past 2^15": lambda case: any(
        case.get(size, 0) >= 1 << 15 for size in ("batch", "heads", "q_len", "kv_len")
    ),
    "offsets past 2^32": lambda case: "far" in case.values(),
}


@dataclass
class Measured:
    seconds: float
    cpu_seconds: float
    gigabytes: list[float]
    report: dict[str, Any]
    output: str


def resident_gigabytes(pid: int) -> float:
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        tasks = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for task in tasks for child in task.read_text().split()]
    except OSError:  # it has just ended
        return 0
    return pages * os.sysconf("SC_PAGESIZE") / 1e9 + sum(map(resident_gigabytes, children))


def measure(command: list[str]) -> Measured:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        gigabytes = []
        started = time.perf_counter()
        before = os.times()
        with subprocess.Popen([*command, "--report", folder], stdout=output, stderr=output) as process:
            while process.poll() is None:
                gigabytes.append(resident_gigabytes(process.pid))
                time.sleep(0.1)
        seconds = time.perf_counter() - started
        after = os.times()
        output.seek(0)
        if process.returncode != 0:
            raise SystemExit(f"{' '.join(command)} did not pass:\n{output.read()}")
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        report = json.loads((Path(folder) / "report.json").read_text())
        return Measured(seconds, cpu, gigabytes, report, output.read())


def large_case(arguments: argparse.Namespace, tokens: int) -> None:
    # Among very many keys, normal values average out to less than the bound.
    values = "two-levels" if tokens > 65536 else "normal"
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({**ATTENTION, "q_len": tokens, "values": values, "seed": 1}, file)
        file.flush()
        run = measure([arguments.attncheck, "replay", arguments.kernel, file.name, "--jobs", arguments.jobs])
    rows = next((line.strip() for line in run.output.splitlines() if "sample" in line), "every row")
    print(f"| {tokens:,} | {run.seconds:.1f} | {run.cpu_seconds:.0f} | {max(run.gigabytes):.1f} | {rows} |")


def print_memory(gigabytes: list[float]) -> None:
    print("\n| Fifth of the run | Median GB | Peak GB |\n|--:|--:|--:|")
    for fifth in range(5):
        samples = gigabytes[len(gigabytes) * fifth // 5 : math.ceil(len(gigabytes) * (fifth + 1) / 5)]
        print(f"| {fifth + 1} | {statistics.median(samples):.2f} | {max(samples):.2f} |")


def print_mix(generate: list[str]) -> None:
    lines = subprocess.run(generate, capture_output=True, check=True).stdout.splitlines()
    counts = Counter(name for case in map(json.loads, lines) for name, has in SHARES.items() if has(case))
    print("\n| Cases with | Share |\n|---|--:|")
    for name in SHARES:
        print(f"| {name} | {counts[name] / len(lines):.1%} |")


def throughput(arguments: argparse.Namespace) -> None:
    selection = [arguments.kernel, "--seed", "1", "--cases", arguments.cases]
    run = measure([arguments.attncheck, "fuzz", *selection, "--jobs", arguments.jobs])
    judged = run.report["cases"]
    print(f"\n{judged:,} cases judged in {run.seconds:.1f} s with {arguments.jobs} jobs:", end=" ")
    print(f"{judged / run.seconds:.0f} a second, {judged / run.cpu_seconds:.0f} a CPU second.")
    print(f"None failed, and {run.report['inconclusive']:,} more were inconclusive.")
    print_memory(run.gigabytes)
    print_mix([arguments.attncheck, "generate", *selection])


def main() -> None:
    parts = ["video", "long", "throughput"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("attncheck")
    parser.add_argument("kernel")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--cases", default="20000")
    parser.add_argument("--jobs", default=str(len(os.sched_getaffinity(0))))
    arguments = parser.parse_args()

    lengths = [6144] * ("video" in arguments.parts) + [13107, 131072] * ("long" in arguments.parts)
    if lengths:
        print("| Tokens | Seconds | CPU seconds | GB | Judged |\n|--:|--:|--:|--:|---|")
    for tokens in lengths:
        large_case(arguments, tokens)
    if "throughput" in arguments.parts:
        throughput(arguments)


if __name__ == "__main__":
    main()

"""Runs clang-tidy, in parallel, on each of the project's C++ files that a configured build compiles."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
# The compile commands are GCC's, and clang-tidy's wheel has no omp.h.
EXTRA_FLAGS = ["-Wno-unknown-warning-option", "-Wno-error", "-fno-openmp"]


def own_sources(build: Path) -> list[Path]:
    commands = json.loads((build / "compile_commands.json").read_text())
    files = {Path(command["file"]).resolve() for command in commands}
    return sorted(file for file in files if file.suffix == ".cpp" and not file.is_relative_to(build))


def is_clean(build: Path, source: Path) -> bool:
    flags = [f"--extra-arg={flag}" for flag in EXTRA_FLAGS]
    run = subprocess.run(
        [str(CLANG_TIDY), "--quiet", "-p", str(build), *flags, str(source)], capture_output=True, text=True
    )
    if run.returncode != 0:
        print(run.stdout + run.stderr, flush=True)
    return run.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: all")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()

    build = options.build.resolve()
    sources = options.files or own_sources(build)
    with ThreadPoolExecutor(options.jobs) as pool:
        clean = sum(pool.map(partial(is_clean, build), sources))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return 0 if sources and clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs clang-tidy, in parallel, on each of the project's C++ files that a configured build compiles."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
PRELUDE = ROOT / "cmake" / "prelude.hpp"
# The compile commands are GCC's, and clang-tidy's wheel has no omp.h.
EXTRA_FLAGS = ["-Wno-unknown-warning-option", "-Wno-error", "-fno-openmp"]


def own_sources(build: Path) -> list[Path]:
    commands = json.loads((build / "compile_commands.json").read_text())
    files = {Path(command["file"]).resolve() for command in commands}
    own = {
        file
        for file in files
        if file.is_relative_to(ROOT) and file.suffix == ".cpp" and "site-packages" not in file.parts
    }
    generated = {file for file in files if file.is_relative_to(build)}
    # These include a folder's files (cmake/Unity.cmake), whose findings the header filter lets through.
    joined = {file for file in generated if file.is_relative_to(build / "joined")}
    return sorted(joined) + sorted(own - generated)


def parsing_the_prelude_once(folder: Path) -> list[str]:
    """clang-tidy cannot write a precompiled header, but it builds and keeps a module by itself."""
    (folder / "module.modulemap").write_text(f'module prelude [system] {{ header "{PRELUDE}" export * }}')
    (folder / "import.hpp").write_text(f'#include "{PRELUDE}"')
    return [
        "-fmodules",
        "-Wno-deprecated-declarations",  # a module's warnings about libstdc++ itself are not suppressed
        "-fno-implicit-module-maps",
        f"-fmodule-map-file={folder / 'module.modulemap'}",
        f"-fmodules-cache-path={folder}",
        f"-include{folder / 'import.hpp'}",
    ]


def is_clean(build: Path, extra_flags: list[str], source: Path) -> bool:
    flags = [f"--extra-arg={flag}" for flag in extra_flags]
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
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        flags = EXTRA_FLAGS + parsing_the_prelude_once(Path(folder))
        clean = sum(pool.map(partial(is_clean, build, flags), sources))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return 0 if sources and clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())

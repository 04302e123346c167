"""The script that the attncheck executable runs: `python _launch.py MODULE ARGUMENT...` calls MODULE.main().

It loads the package that it lies in, which comes from the same build as the executable.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).absolute().parent


def has_extension() -> bool:
    return any((PACKAGE / f"_core{suffix}").exists() for suffix in importlib.machinery.EXTENSION_SUFFIXES)


def import_own_package() -> None:
    specification = importlib.util.spec_from_file_location("attncheck", PACKAGE / "__init__.py")
    assert specification is not None
    assert specification.loader is not None
    sys.modules["attncheck"] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(sys.modules["attncheck"])


def switch_to_the_builds_python() -> None:
    record = PACKAGE / "_built_for.txt"
    built_for = record.read_text().strip() if record.exists() else ""
    if "ATTNCHECK_PYTHON" not in os.environ and os.path.exists(built_for):
        os.execve(built_for, [built_for, "-u", *sys.argv], {**os.environ, "ATTNCHECK_PYTHON": built_for})


def main() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    has_needs = all(importlib.util.find_spec(name) for name in ("numpy", "ml_dtypes"))
    if has_extension() and has_needs:
        import_own_package()
    else:
        installed = importlib.util.find_spec("attncheck")
        if installed is None or installed.origin is None:
            switch_to_the_builds_python()
            sys.exit(
                f"{sys.executable} lacks the attncheck package: run `pip install .` in its source folder,"
                " or name another Python in ATTNCHECK_PYTHON."
            )
    importlib.import_module(f"attncheck.{sys.argv[1]}").main()


if __name__ == "__main__":
    main()

"""The attncheck executable that belongs to this package."""

import os
import sys
from pathlib import Path

_PACKAGE = Path(__file__).parent


def executable() -> Path:
    in_wheel = _PACKAGE / "bin" / "attncheck"
    return in_wheel if in_wheel.exists() else _PACKAGE.parents[1] / "attncheck"


def environment(with_search_path: bool = False) -> dict[str, str]:
    """Makes its workers use this Python."""
    search_path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} if with_search_path else {}
    return {"ATTNCHECK_PYTHON": sys.executable, **os.environ, **search_path}

"""The lines with which a script imports a kernel, so that it holds none of its source."""

import os
import sys
from pathlib import Path

from attncheck._kernel import Kernel
from attncheck._loading import import_name, is_installed
from attncheck._script import pieces
from attncheck._script.source import Source


def _with_relative(folder: Path) -> list[str]:
    """The relative path also holds in another checkout."""
    relative = [os.path.relpath(folder)] if folder.is_relative_to(Path.cwd()) else []
    return [str(folder), *relative]


def import_of(kernel: Kernel, path: Path) -> Source:
    root, module = import_name(path)
    name = next(name for name, value in vars(sys.modules[module]).items() if value is kernel)
    entries = [
        Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
    ]
    others = [text for entry in entries if not is_installed(entry) for text in _with_relative(entry)]
    text = pieces.IMPORTING.format(
        first=_with_relative(root),
        last=others,
        without_attncheck=pieces.WITHOUT_ATTNCHECK,
        module=module,
        name=name,
    )
    backward = ["_kernel.declaration.backward"] * callable(kernel.declaration.backward)
    return Source(text, ["_kernel.function", *backward], "_kernel.declaration.configs")

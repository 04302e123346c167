"""Imports what an adapter calls, and says what it needs if the installed library lacks that."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def needing(library: str) -> Iterator[None]:
    """Around an adapter's imports. `library` names the releases that it was written for."""
    try:
        yield
    except ImportError as error:
        raise type(error)(f"this adapter needs {library}: {error}") from None


def imported(library: str, module: str, name: str, *parameters: str) -> Any:
    """`library` names the releases that the adapter was written for. `name` must take the `parameters`."""
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(f"this adapter needs {library}, for {module}.{name}: {error}") from None
    if missing := [wanted for wanted in parameters if wanted not in inspect.signature(found).parameters]:
        raise ImportError(f"this adapter needs {library}: the installed {name} lacks {', '.join(missing)}")
    return found


def triton_device() -> str:
    """With TRITON_INTERPRET=1, Triton runs its kernels on the CPU."""
    return "cpu" if imported("Triton 3.4 or later", "triton", "knobs").runtime.interpret else "cuda"

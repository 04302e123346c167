"""Names a call by the layer that makes it."""

import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

# While a checkpointed layer is computed again, its model is not among the callers.
_names: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


def forget_names() -> None:
    _names.clear()


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _calling_modules() -> list[Any]:
    """The innermost first."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    owners = (frame.f_locals.get("self") for frame in _callers() if frame.f_code.co_name == "forward")
    return [owner for owner in owners if isinstance(owner, torch.nn.Module) and owner.__hash__ is not None]


def name_of_caller() -> str:
    """As `named_modules` of the outermost module has it; outside any module, the file and the line."""
    modules = _calling_modules()
    if modules and modules[0] not in _names:
        for name, module in modules[-1].named_modules():
            if module.__hash__ is not None:
                _names.setdefault(module, name or type(module).__name__)
    for module in modules:
        if module in _names:
            return _names[module]
    for frame in _callers():
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("attncheck", "torch"):
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return "unknown"
